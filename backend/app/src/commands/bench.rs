use std::time::Instant;

use anyhow::Result;
use clap::{Args, value_parser};
use engine::{Checkpoint, Engine, Launches, Tally, checkpoint::Config};
use serde::Serialize;
use shared::{
    request::{Change, Edit, Read, Request, Sampling, Spans, Tap},
    site::Part,
    study::Dtype,
};

use crate::{
    options::ModelOptions,
    progress,
    terminal::{self, row},
};

#[derive(Args)]
pub struct Bench {
    /// How many sequences decode together
    #[arg(long, value_delimiter = ',', default_value = "1,8,32", value_parser = value_parser!(u32).range(1..=96))]
    batches: Vec<u32>,
    /// Tokens in each sequence's cache when its decoding starts
    #[arg(long, value_name = "N", default_value_t = 16)]
    prompt_tokens: usize,
    /// Tokens decoded per sequence
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = value_parser!(u32).range(4..))]
    tokens: u32,
    /// The length of the prompt whose reading is timed, or 0 for none
    #[arg(long, value_name = "N", default_value_t = 256)]
    prefill: usize,
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    repeats: u32,
    /// Skip the 2 GiB read that measures memory bandwidth
    #[arg(long)]
    no_bandwidth: bool,
    /// Steer each sequence with a vector of its own, in every loop
    #[arg(long)]
    edits: bool,
    /// Record every residual while decoding
    #[arg(long)]
    record: bool,
    /// Run each token through all its loops before the next starts
    #[arg(long)]
    no_wavefront: bool,
    /// Read only the config, and make the weights up
    #[arg(long)]
    random_weights: bool,
    /// Let each of Ouro's sublayers add only this share of the residual's size, so that its loops agree
    #[arg(long, value_name = "X", requires = "random_weights")]
    loop_change: Option<f32>,
    #[command(flatten)]
    model: ModelOptions,
}

/// Rates are per second, with one entry per repeat.
#[derive(Serialize)]
struct Results {
    device: String,
    dtype: Dtype,
    bandwidth: Option<f64>,
    weight_bytes_per_token: usize,
    cache_bytes: usize,
    decode: Vec<Decode>,
    prefill: Vec<f64>,
}

#[derive(Serialize)]
struct Decode {
    batch: u32,
    tokens_per_second: Vec<f64>,
    /// On a GPU, over the last repeat, prompts included.
    launches: Launches,
    /// Reads of the core's weights for each token of a sequence, over all repeats.
    steps_per_token: f64,
    /// For each loop but the last, how often the wavefront's guess was right.
    agreement: Vec<f64>,
}

impl Bench {
    pub fn run(self, json: bool) -> Result<()> {
        let settings = self.model.alone(None)?;
        let mut engine = match self.random_weights {
            true => Engine::with_random_weights(
                &Config::open(&settings, progress::downloads())?,
                &settings,
                self.loop_change,
            )?,
            false => Engine::load(&Checkpoint::open(&settings, progress::downloads())?, &settings)?,
        };
        eprintln!("{}: {}", settings.id, engine.describe());
        if self.no_wavefront {
            engine.set_wavefront_rows(1);
        }
        let is_cpu = engine.device.starts_with("cpu");
        let bandwidth = (is_cpu && !self.no_bandwidth).then(engine::read_bandwidth);
        // A GPU compiles its kernels and captures its graphs in a first run, which is left out.
        let warm_ups = u32::from(!is_cpu);
        let mut decode = Vec::new();
        for &batch in &self.batches {
            engine.tally = Tally::default();
            let runs =
                (0..warm_ups + self.repeats).map(|_| self.decode(&mut engine, batch as usize));
            let (rates, launches): (Vec<_>, Vec<_>) = runs.collect::<Result<_>>()?;
            let Tally { decoding_steps, guessed, agreed, .. } = &engine.tally;
            decode.push(Decode {
                batch,
                steps_per_token: *decoding_steps as f64
                    / f64::from(self.tokens)
                    / rates.len() as f64,
                agreement: agreed.iter().map(|&agreed| agreed as f64 / *guessed as f64).collect(),
                tokens_per_second: rates[warm_ups as usize..].into(),
                launches: launches[launches.len() - 1],
            });
        }
        let prefill = (0..warm_ups + self.repeats)
            .filter(|_| self.prefill > 0)
            .map(|_| prefill_rate(&mut engine, self.prefill));
        let prefill =
            prefill.collect::<Result<Vec<_>>>()?.into_iter().skip(warm_ups as usize).collect();
        let (weight_bytes_per_token, cache_bytes) =
            (engine.footprint.weights_per_token, engine.peak_cache());
        let results = Results {
            device: engine.device,
            dtype: engine.dtype,
            bandwidth,
            weight_bytes_per_token,
            cache_bytes,
            decode,
            prefill,
        };
        Ok(if json { terminal::json(&results) } else { results.print() }?)
    }

    /// Tokens per second while the whole batch decodes: from when the last sequence has its first
    /// token until the first has its last.
    fn decode(&self, engine: &mut Engine, batch: usize) -> Result<(f64, Launches)> {
        // Early sequences decode while later ones are still being read, so they get that head start.
        let head_start = (batch - 1) * self.prompt_tokens / 256;
        let reply = self.tokens as usize + 1 + head_start;
        let recorded = (0..=engine.geometry.layers).filter(|_| self.record).map(|layer| Tap {
            site: Part::Resid.at(layer).into(),
            positions: Spans::all(),
            read: Read::Values,
        });
        let requests: Vec<_> = (0..batch)
            .map(|index| Request {
                edits: Vec::from_iter(self.edits.then(|| edit(engine, index))),
                taps: recorded.clone().collect(),
                ..request(engine, index, self.prompt_tokens, reply)
            })
            .collect();
        let (before, mut started, mut times) = (engine.launches(), 0, Vec::new());
        let mut counts = vec![0; batch];
        engine.stream(requests, |update| {
            counts[update.id] += usize::from(update.token.is_some());
            started += usize::from(update.token.is_some() && counts[update.id] == 1);
            times.extend((started == batch && update.id == 0).then(Instant::now));
            anyhow::Ok(())
        })?;
        let [first, .., last] = times[..] else {
            anyhow::bail!("the cache cannot hold {batch} such sequences at once")
        };
        let after = engine.launches();
        let launches = Launches {
            kernels: after.kernels - before.kernels,
            passes: after.passes - before.passes,
            replays: after.replays - before.replays,
        };
        Ok((((times.len() - 1) * batch) as f64 / (last - first).as_secs_f64(), launches))
    }
}

fn request(engine: &Engine, index: usize, prompt: usize, reply: usize) -> Request {
    let tokens =
        (0..prompt).map(|i| ((index * 131 + i * 17) % engine.geometry.vocab) as u32).collect();
    Request { tokens, sampling: Some(Sampling::greedy(reply)), ..Request::default() }
}

fn edit(engine: &Engine, index: usize) -> Edit {
    let (core, hidden) = (&engine.geometry.core, engine.geometry.hidden);
    let push = (0..hidden).map(|i| 0.01 * ((i * (index + 1)) as f32).sin()).collect();
    Edit {
        site: Part::Resid.at(core.start.midpoint(core.end)).into(),
        positions: Spans::all(),
        change: Change::Add(push),
    }
}

fn prefill_rate(engine: &mut Engine, tokens: usize) -> Result<f64> {
    let start = Instant::now();
    engine.run([request(engine, 0, tokens, 1)])?;
    Ok(tokens as f64 / start.elapsed().as_secs_f64())
}

impl Results {
    fn print(&self) -> std::io::Result<()> {
        let decode = self
            .decode
            .iter()
            .map(|d| (format!("decoding {}", d.batch), d.tokens_per_second.clone()));
        let mut rows = vec![row!["work", "tokens/s", "range"]];
        for (work, mut rates) in decode.chain([("prefill".into(), self.prefill.clone())]) {
            rates.sort_by(f64::total_cmp);
            if let Some((low, high)) = rates.first().zip(rates.last()) {
                rows.push(row![
                    work,
                    format!("{:.1}", rates[rates.len() / 2]),
                    format!("{low:.1}–{high:.1}")
                ]);
            }
        }
        if let Some(bandwidth) = self.bandwidth {
            let limit = bandwidth / self.weight_bytes_per_token as f64;
            rows.push(row![
                "limit for 1",
                format!("{limit:.1}"),
                format!("memory reads at {:.1} GB/s", bandwidth / 1e9)
            ]);
        }
        terminal::table(&rows)
    }
}
