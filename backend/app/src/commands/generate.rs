use anyhow::{Result, ensure};
use clap::Args;
use engine::{
    Engine,
    checkpoint::{TextStream, Tokenizer},
};
use serde_json::json;
use shared::{
    positions::Positions,
    request::{Request, Sampling, Stop},
    results::evals::Sequence,
    site::Site,
    study::{PushSettings, Scale},
};
use studies::{positions, push::Push};

use crate::{
    options::{self, Input, Opened},
    progress::in_order,
    terminal,
};

#[derive(Args)]
pub struct Generate {
    /// 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0, allow_negative_numbers = true)]
    temperature: f32,
    /// Sample among the fewest tokens that hold this much probability
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    #[arg(long, value_name = "N", default_value_t = 256)]
    max_tokens: usize,
    /// Also stop at this token, given by its text or its id
    #[arg(long, value_name = "TOKEN")]
    stop_token: Vec<String>,
    /// Let Ouro's head read the first loop by which this much of the exit gate's probability has left. Every loop still runs
    #[arg(long, value_name = "Q")]
    exit_threshold: Option<f32>,
    #[command(flatten)]
    steering: Steering,
    #[command(flatten)]
    input: Input,
}

#[derive(Args)]
#[command(next_help_heading = "Steering")]
struct Steering {
    /// A direction to push in. One from a run brings its own site and scale
    #[arg(long, value_name = "VECTOR.npy")]
    steer: Option<String>,
    /// Where to push, such as resid.12 or resid.12@4
    #[arg(long, value_name = "SITE", requires = "steer")]
    at: Option<Site>,
    #[arg(
        long,
        value_name = "A",
        default_value_t = 1.0,
        allow_negative_numbers = true,
        requires = "steer"
    )]
    alpha: f32,
    /// The push's length is alpha times this: a number, or each token's own norm [default: the vector's length]
    #[arg(long, value_name = "token|NORM", requires = "steer")]
    scale: Option<Scale>,
    /// Remove the direction instead
    #[arg(long, requires = "steer", conflicts_with_all = ["alpha", "scale"])]
    project_out: bool,
    /// Push only at prompt, reply, last-prompt, A..B or before:REGEX, which looks in the prompt
    #[arg(long, default_value_t, requires = "steer")]
    positions: Positions,
}

impl Steering {
    fn settings(&self) -> Option<PushSettings> {
        let &Self { at, alpha, scale, project_out, .. } = self;
        Some(PushSettings {
            vector: self.steer.clone()?,
            at,
            alpha,
            scale,
            project_out,
            ..PushSettings::default()
        })
    }
}

impl Generate {
    pub fn run(self, json: bool) -> Result<()> {
        let Opened { settings, checkpoint, geometry, sequences } = self.input.open()?;
        let tokenizer = &checkpoint.tokenizer;
        let push = self
            .steering
            .settings()
            .map(|settings| Push::read(&settings, &geometry))
            .transpose()?;
        let mut stop = checkpoint.stop_tokens.clone();
        for token in &self.stop_token {
            let ids = token.parse().map_or_else(|_| tokenizer.encode(token), |id| Ok(vec![id]))?;
            ensure!(ids.len() == 1, "the stop token `{token}` is {} tokens, not one", ids.len());
            stop.extend(ids);
        }
        let Self { temperature, top_p, max_tokens, exit_threshold, .. } = self;
        let sampling = Sampling {
            temperature,
            top_p,
            max_tokens,
            stop,
            seed: self.input.model.seed.unwrap_or(0),
            unit: 0,
            exit_threshold,
        };
        let request = |sequence: &Sequence| -> Result<Request> {
            let tokens = sequence.prompt_ids.clone();
            let positions =
                positions::to_edit(&self.steering.positions, &tokens, tokens.len(), tokenizer)?;
            let sampling = Some(Sampling { unit: sequence.seq_id as u64, ..sampling.clone() });
            let mut request = Request { tokens, sampling, ..Request::default() };
            positions::require_any(
                &positions,
                request.most_positions(),
                &self.steering.positions,
                &sequence.question.id,
            )?;
            request.edits.extend(push.as_ref().map(|push| push.edit(positions)));
            engine::validate(&geometry, &request)?;
            Ok(request)
        };
        let requests = sequences.iter().map(request).collect::<Result<Vec<_>>>()?;

        let mut engine = options::load(&checkpoint, &settings)?;
        requests.iter().try_for_each(|request| engine.check(request))?;
        if requests.len() == 1 && !json {
            return stream(&mut engine, requests, tokenizer);
        }
        in_order(&mut engine, requests, |index, outcome| {
            let (id, text) = (&sequences[index].question.id, tokenizer.decode(outcome.words()));
            match json {
                true => terminal::json(
                    &json!({"id": id, "ids": outcome.tokens, "text": text, "stop": outcome.stop}),
                ),
                false => terminal::line(terminal::harmless(&format!("[{id}] {text}\n"))),
            }
        })
    }
}

/// Prints one reply as it is written.
fn stream(engine: &mut Engine, request: Vec<Request>, tokenizer: &Tokenizer) -> Result<()> {
    let mut text = TextStream::default();
    engine.stream(request, |update| {
        let word = update.word();
        terminal::print(&terminal::harmless(&text.push(tokenizer, word, update.is_last)))?;
        if update.is_last {
            terminal::line("")?;
        }
        if update.stop == Some(Stop::Length) {
            eprintln!("The reply was cut off at its token limit");
        }
        Ok(())
    })
}
