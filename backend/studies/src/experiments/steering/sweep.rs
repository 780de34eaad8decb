//! The effect of a push against its strength and its loop, beside random and shuffled controls.

use engine::Outcome;
use shared::{
    request::{Edit, Read, Reading, Request, Spans, Tap},
    results::steering::{Crossing, Sweep, SweepPoint},
    site::{Loop, Point, Site},
    stats::{self, Estimate},
    study::SteeringSettings,
    vector,
};

use super::Subject;
use crate::{
    Result,
    experiments::{Lab, fork::Clean, vectors::Direction},
};

/// The share of a unit's work that the points are, and that the crossings are.
const SHARES: [f64; 2] = [0.8, 0.05];

/// The texts that every point pushes again.
struct Texts<'a> {
    subject: &'a Subject<'a>,
    prompts: Vec<Clean>,
    neutral: Clean,
    last: Loop,
}

pub(super) fn run(
    lab: &mut Lab,
    subject: &Subject,
    settings: &SteeringSettings,
    neutral: &[u32],
) -> Result<Sweep> {
    let (model, rows_before) = (lab.engine.geometry.clone(), lab.engine.tally.core_rows);
    let last = model.last_loop();
    let prompts = subject.concept.test_prompts.iter().map(|tokens| {
        (tokens.clone(), model.each_loop().map(|after| words(subject, tokens, after)).collect())
    });
    let neutral = (neutral.to_vec(), losses(neutral, last));
    let mut prompts = Clean::run(lab, &[subject.depth], [neutral].into_iter().chain(prompts))?;
    let texts = Texts { subject, neutral: prompts.remove(0), prompts, last };

    let clean = texts.prompts.iter().map(|prompt| &prompt.outcome);
    let baseline = |after: Loop| texts.estimate(&texts.shares(clean.clone(), after.index()));
    let mut sweep = Sweep {
        prompts: texts.prompts.len(),
        baseline_p: Some(baseline(last)),
        baseline_at_exit: model.each_loop().map(baseline).collect(),
        baseline_nll: Some(nll(&texts.neutral.outcome)),
        ..subject.blank()
    };

    let calibrated = settings.alphas.iter().map(|&alpha| (alpha, false));
    let strengths = calibrated.chain(settings.raw_alphas.iter().map(|&alpha| (alpha, true)));
    let injections = model.each_loop().map(Some).chain((model.loops > 1).then_some(None));
    let places: Vec<_> =
        injections.flat_map(|inject| strengths.clone().map(move |each| (inject, each))).collect();
    let positions = texts.prompts.iter().chain([&texts.neutral]).map(|text| text.tokens.len());
    let (mut unshared, mut nets) = (positions.sum::<usize>(), Vec::new());
    for &(inject, strength) in &places {
        let requests = texts.requests(inject, strength, settings.random);
        unshared += requests.iter().map(|request| request.tokens.len()).sum::<usize>();
        let outcomes = lab.run(requests, SHARES[0] / places.len() as f64)?;
        let (point, net) = texts.point(inject, strength, settings.random, &outcomes);
        sweep.points.push(point);
        nets.push(net);
    }
    sweep.core_rows = (lab.engine.tally.core_rows - rows_before).round() as usize;
    sweep.unshared_rows = unshared * model.loops;

    let Some(span) = sweep.usual_span() else { return Ok(sweep) };
    let effect = |inject: Option<Loop>| {
        let [low, high] = span.map(|alpha| {
            let place = places.iter().position(|place| *place == (inject, (alpha, false)));
            place.map_or(Some(vec![0.0; sweep.prompts]), |place| nets[place].clone())
        });
        let changes: Vec<_> = high?.iter().zip(low?).map(|(high, low)| high - low).collect();
        Some((inject, texts.estimate(&changes)))
    };
    sweep.effects = sweep.injections().into_iter().filter_map(effect).collect();
    sweep.crossings = texts.crossings(lab, span)?;
    Ok(sweep)
}

impl Texts<'_> {
    /// Each prompt under the concept's vector, the shuffled one and each random one. Then the
    /// neutral text, under the concept's and the first random one.
    fn requests(
        &self,
        inject: Option<Loop>,
        (alpha, is_raw): (f64, bool),
        random: usize,
    ) -> Vec<Request> {
        let along = |direction: &dyn Fn(&Direction) -> Vec<f32>| -> Vec<Edit> {
            let loops = self.subject.directions.iter();
            let pushed = loops.filter(|d| inject.is_none_or(|only| d.site.only == Some(only)));
            let push = |d: &Direction| {
                let scale = if is_raw { vector::norm(&d.vector) } else { d.norm };
                d.push_of_length(&direction(d), alpha as f32 * scale)
            };
            pushed.map(push).collect()
        };
        let (own, shuffled) = (along(&|d| d.vector.clone()), along(&|d| d.shuffled.clone()));
        let random: Vec<_> =
            (0..random).map(|index| along(&|d| self.subject.random(index, d))).collect();

        let exit = inject.filter(|&only| only != self.last);
        let mut requests =
            Vec::from_iter(self.forks(&own, exit).chain(self.forks(&shuffled, None)));
        requests.extend(random.iter().flat_map(|edits| self.forks(edits, exit)));
        let damage = |edits: &Vec<Edit>| {
            self.neutral.fork(edits.clone(), losses(&self.neutral.tokens, self.last))
        };
        requests.extend([&own].into_iter().chain(random.first()).map(damage));
        requests
    }

    /// From the outcomes of [`Self::requests`]. Also each prompt's share, net of random directions.
    fn point(
        &self,
        inject: Option<Loop>,
        (alpha, is_raw): (f64, bool),
        random: usize,
        outcomes: &[Outcome],
    ) -> (SweepPoint, Option<Vec<f64>>) {
        let (prompts, damaged) = outcomes.split_at((2 + random) * self.prompts.len());
        let pushes: Vec<_> = prompts.chunks(self.prompts.len()).collect();
        let of_random =
            |tap| Vec::from_iter(pushes[2..].iter().map(|&push| self.shares(push, tap)));
        let means =
            |pushes: &[Vec<f64>]| pushes.iter().filter_map(|push| stats::mean(push)).collect();
        let (own, random) = (self.shares(pushes[0], 0), of_random(0));
        let exit_tap = inject.map(|only| usize::from(only != self.last));
        let point = SweepPoint {
            inject,
            alpha,
            is_raw,
            p: self.estimate(&own),
            p_at_exit: exit_tap.map(|tap| self.estimate(&self.shares(pushes[0], tap))),
            nll: damaged.first().map(nll),
            random: means(&random),
            shuffled: stats::mean(&self.shares(pushes[1], 0)),
            random_at_exit: exit_tap.map(|tap| means(&of_random(tap))).unwrap_or_default(),
            random_nll: damaged.get(1).map(nll),
        };
        let net = |(prompt, own): (usize, &f64)| {
            Some(own - stats::mean(&Vec::from_iter(random.iter().map(|push| push[prompt])))?)
        };
        (point, own.iter().enumerate().map(net).collect())
    }

    /// Each loop's vector in each other loop, at that loop's mean norm.
    fn crossings(&self, lab: &mut Lab, span: [f64; 2]) -> Result<Vec<Crossing>> {
        let (directions, mut places) = (&self.subject.directions, Vec::new());
        for from in 0..directions.len() {
            for inject in (0..directions.len()).filter(|&inject| inject != from) {
                let alphas = span.into_iter().filter(|&alpha| alpha != 0.0);
                places.extend(alphas.map(|alpha| (from, inject, alpha)));
            }
        }
        let forks = |&(from, inject, alpha): &(usize, usize, f64)| {
            let push = directions[inject].push(&directions[from].vector, alpha);
            Vec::from_iter(self.forks(&[push], None))
        };
        let outcomes = lab.run(places.iter().flat_map(forks), SHARES[1])?;
        let crossing = |(&(from, inject, alpha), outcomes)| Crossing {
            from: Loop::from_index(from),
            inject: Loop::from_index(inject),
            alpha,
            is_raw: false,
            p: self.estimate(&self.shares(outcomes, 0)),
        };
        Ok(places.iter().zip(outcomes.chunks(self.prompts.len())).map(crossing).collect())
    }

    /// Each prompt under some edits. Its taps read the output, and then any earlier exit.
    fn forks(&self, edits: &[Edit], exit: Option<Loop>) -> impl Iterator<Item = Request> {
        self.prompts.iter().map(move |prompt| {
            let exits = [self.last].into_iter().chain(exit);
            prompt.fork(
                edits.into(),
                exits.map(|after| words(self.subject, &prompt.tokens, after)).collect(),
            )
        })
    }

    /// For each prompt, the first list's share of the probability on both lists.
    fn shares<'a>(&self, prompts: impl IntoIterator<Item = &'a Outcome>, tap: usize) -> Vec<f64> {
        let count = self.subject.concept.readout[0].len();
        prompts.into_iter().map(|prompt| first_list_share(&prompt.readings[tap], count)).collect()
    }

    fn estimate(&self, by_prompt: &[f64]) -> Estimate {
        let prompts = by_prompt.iter().map(|&value| [value]);
        stats::grouped_mean(prompts, self.subject.seed).unwrap_or(Estimate::exact(0.0))
    }
}

/// The logits of both lists' words after a prompt, on leaving after a loop.
fn words(subject: &Subject, prompt: &[u32], after: Loop) -> Tap {
    Tap {
        site: Site { point: Point::Logits, only: Some(after) },
        positions: Spans::starting_at(prompt.len() - 1),
        read: Read::Logits(subject.concept.readout.concat()),
    }
}

fn losses(text: &[u32], last: Loop) -> Vec<Tap> {
    vec![Tap {
        site: Site { point: Point::Logits, only: Some(last) },
        positions: (0..text.len() - 1).into(),
        read: Read::Readout { top: 1 },
    }]
}

/// From the logits of both lists' words, of which the first `count` are the first list's.
fn first_list_share(reading: &Reading, count: usize) -> f64 {
    let max = reading.numbers().iter().copied().fold(f32::MIN, f32::max);
    let mass =
        |logits: &[f32]| logits.iter().map(|logit| f64::from(logit - max).exp()).sum::<f64>();
    mass(&reading.numbers()[..count]) / mass(reading.numbers())
}

fn nll(outcome: &Outcome) -> f64 {
    let losses = outcome
        .readings
        .iter()
        .filter_map(|reading| reading.readout()?.actual)
        .map(|actual| -f64::from(actual.log_prob));
    losses.sum::<f64>() / outcome.readings.len() as f64
}
