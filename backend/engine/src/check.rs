//! Compares a device with the CPU, site by site.

use serde::Serialize;
use shared::{
    geometry::Geometry,
    request::{Change, Edit, Read, Reading, Request, Sampling, Spans, Tap, Value},
    site::{Part, Point, Site},
    study::Dtype,
};
use strum::IntoEnumIterator;

use crate::{Engine, Result, cpu, noise, plan::Draw};

/// More than one page, and enough rows for the wide matmul.
pub(crate) const PROMPT: usize = 35;
/// More than attention takes in one round.
pub(crate) const LONG_PROMPT: usize = 260;

#[derive(Debug, Serialize)]
pub struct Comparison {
    /// In the order of the forward pass.
    pub differences: Vec<Difference>,
    /// The most that rounding explains at this precision.
    pub tolerance: f64,
    pub draws: usize,
    /// Tokens that differ from what the CPU draws from the same logits.
    pub wrong_draws: usize,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub what: String,
    /// The largest, over positions and loops, of ‖device - CPU‖ / ‖CPU‖.
    pub relative: f64,
}

impl Comparison {
    /// The first thing that is wrong.
    pub fn fault(&self) -> Option<String> {
        let too_far =
            self.differences.iter().find(|d| d.relative.is_nan() || d.relative > self.tolerance);
        let too_far = too_far.map(|Difference { what, relative }| {
            format!("{what} is off by {relative:.1e}, where {:.0e} is allowed", self.tolerance)
        });
        too_far.or((self.wrong_draws > 0)
            .then(|| format!("{} of {} sampled tokens are wrong", self.wrong_draws, self.draws)))
    }
}

/// The device reads prompts and samples replies, in shrinking batches and under every kind of
/// edit. The CPU then reads the same tokens.
pub fn compare(device: &mut Engine, cpu: &mut Engine) -> Result<Comparison> {
    compare_on(device, cpu, PROMPT)
}

pub(crate) fn compare_on(
    device: &mut Engine,
    cpu: &mut Engine,
    longest: usize,
) -> Result<Comparison> {
    let model = device.geometry.clone();
    let taps = taps(&model);
    let requests: Vec<_> = [(longest, 9), (3, 6), (9, 4), (1, 3), (2, 2)]
        .into_iter()
        .enumerate()
        .map(|(unit, (prompt, reply))| {
            let (temperature, top_p) = [(1.0, 0.8), (0.0, 1.0), (0.7, 1.0)][unit % 3];
            let sampling =
                Sampling { temperature, top_p, unit: unit as u64, ..Sampling::greedy(reply) };
            let tokens =
                (0..prompt).map(|i| ((7 + 131 * unit + 9973 * i) % model.vocab) as u32).collect();
            Request {
                tokens,

                edits: vec![edit(&model, unit)],
                taps: taps.clone(),
                sampling: Some(sampling),
                ..Request::default()
            }
        })
        .collect();
    let ours = device.run(requests.clone())?;
    let replay = |(request, reply): (&Request, &crate::Outcome)| Request {
        tokens: [&request.tokens[..], &reply.tokens].concat(),
        sampling: None,
        ..request.clone()
    };
    let theirs = cpu.run(requests.iter().zip(&ours).map(replay))?;

    let name = |tap: &Tap| match tap.read {
        Read::Values => tap.site.to_string(),
        Read::Norm => format!("the norm of {}", tap.site),
        Read::Project(_) => format!("a projection of {}", tap.site),
        Read::Logits(_) => "some entries of logits".into(),
        Read::Readout { .. } => format!("the readout of {}", tap.site),
    };
    let mut comparison = Comparison {
        differences: taps.iter().map(|tap| Difference { what: name(tap), relative: 0.0 }).collect(),
        tolerance: match device.dtype {
            Dtype::F32 => 1e-3,
            Dtype::Bf16 => 0.2,
            Dtype::F16 | Dtype::Auto => 0.05,
        },
        draws: 0,
        wrong_draws: 0,
    };
    for ((request, ours), theirs) in requests.iter().zip(&ours).zip(&theirs) {
        for (a, b) in ours.readings.iter().zip(&theirs.readings) {
            let worst = &mut comparison.differences[a.tap].relative;
            *worst = std::cmp::max_by(*worst, distance(a, b), f64::total_cmp);
        }
        let is_output =
            |r: &&Reading| r.tap == taps.len() - 1 && r.position + 1 >= request.tokens.len();
        for ((logits, &token), sampling) in ours
            .readings
            .iter()
            .filter(is_output)
            .zip(&ours.tokens)
            .zip(request.sampling.iter().cycle())
        {
            let draw = Draw {
                row: 0,
                temperature: sampling.temperature,
                top_p: sampling.top_p,
                key: noise::key(sampling, logits.position),
                to: 0,
            };
            comparison.draws += 1;
            comparison.wrong_draws +=
                usize::from(cpu::sample(logits.numbers(), &draw) != Some(token));
        }
    }
    Ok(comparison)
}

/// Every site of the core's first layer, every reduction, and last of all the model's logits.
fn taps(model: &Geometry) -> Vec<Tap> {
    let last = Part::Resid.at(model.core.end);
    let whole = Part::iter().map(|part| part.at(model.core.start)).chain([
        last,
        Point::LoopOut,
        Point::ExitGate,
    ]);
    let reads = whole.map(|point| (point.into(), Read::Values)).chain([
        (last.into(), Read::Norm),
        (Part::Resid.at(model.core.start).into(), Read::Project(direction(model.hidden))),
        (last.into(), Read::Readout { top: 2 }),
        (
            Point::Logits.into(),
            Read::Logits((0..model.vocab as u32).step_by(model.vocab.div_ceil(16)).collect()),
        ),
        (Point::Logits.into(), Read::Readout { top: 2 }),
        (Site { point: Point::Logits, only: Some(model.last_loop()) }, Read::Values),
    ]);
    reads
        .filter(|(site, _)| model.check(*site).is_ok())
        .map(|(site, read)| Tap { site, positions: Spans::all(), read })
        .collect()
}

fn edit(model: &Geometry, kind: usize) -> Edit {
    let v = direction(model.hidden);
    let changes = [
        Change::Add(v.clone()),
        Change::AddScaled(v.clone()),
        Change::ProjectOut(v.clone()),
        Change::Replace(v),
        Change::Zero,
    ];
    Edit {
        site: Part::MlpOut.at(model.core.start).into(),
        positions: Spans::starting_at(1),
        change: changes[kind].clone(),
    }
}

fn direction(width: usize) -> Vec<f32> {
    (0..width).map(|i| (i as f32).sin() / (width as f32).sqrt()).collect()
}

fn distance(device: &Reading, cpu: &Reading) -> f64 {
    let flat = |reading: &Reading| match &reading.value {
        // One number may be near zero by chance, so it is measured against 1 as well.
        Value::Numbers(numbers) if numbers.len() == 1 => vec![numbers[0], 1.0],
        Value::Numbers(numbers) => numbers.clone(),
        Value::Readout(readout) => {
            let actual = readout
                .actual
                .map_or([0.0; 2], |actual| [actual.log_prob, (actual.rank as f32).ln() / 100.0]);
            readout
                .top
                .iter()
                .map(|&(_, logit)| logit)
                .chain([readout.log_sum, readout.kl])
                .chain(actual)
                .collect()
        }
    };
    let (a, b) = (flat(device), flat(cpu));
    let squares =
        |values: &mut dyn Iterator<Item = f32>| values.map(|x| f64::from(x).powi(2)).sum::<f64>();
    (squares(&mut a.iter().zip(&b).map(|(a, b)| a - b)) / (squares(&mut b.iter().copied()) + 1e-12))
        .sqrt()
}
