//! One module per experiment. Each is a list of requests, and a reduction of what comes back.

pub(crate) mod activations;
pub(crate) mod detection;
mod dynamics;
pub(crate) mod evals;
mod fork;
mod lab;
pub mod lens;
pub(crate) mod probes;
pub(crate) mod steering;
pub mod text;
pub(crate) mod vectors;

use engine::Checkpoint;
use serde_json::Value;
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::Request,
    results::evals::{Question, Sequence},
    study::Study,
};

use crate::{Error, Result, error::require, files::bank::Library};

pub(crate) use lab::Lab;

pub(crate) trait Experiment {
    fn stage(&self) -> Stage;

    /// The stage whose results this one reads.
    fn input(&self) -> Option<Stage> {
        None
    }

    /// All else that its results depend on, besides the model.
    fn settings(&self) -> Value;

    fn units(&self) -> usize;

    /// Whether a unit needs nothing but the same unit of its input, so that a shard can do it before
    /// the input is joined.
    fn follows_its_input(&self) -> bool {
        false
    }

    /// The most that its files may take.
    fn bytes(&self) -> u64;

    /// The request that is hardest to fit, so that one that never will is refused at the start.
    fn largest_request(&self) -> Option<Request> {
        None
    }

    /// The names and versions of other programs that it runs.
    fn versions(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// The sequences that it makes for later stages.
    fn outlines(&self) -> Vec<Outline> {
        Vec::new()
    }

    /// Writes a part for each of these units.
    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()>;

    /// Makes the stage's files from its parts.
    fn join(&self, lab: &mut Lab) -> Result<()>;
}

/// What is known of a sequence before the model runs.
pub(crate) struct Outline {
    pub tokens: Vec<u32>,
    /// How many of the tokens are the prompt.
    pub prompt: usize,
    /// The most tokens that may yet be generated.
    pub unwritten: usize,
    pub question: Question,
    pub bank: usize,
}

impl Outline {
    pub fn of(sequence: &Sequence, unwritten: usize) -> Self {
        Self {
            tokens: sequence.tokens(),
            prompt: sequence.prompt_ids.len(),
            unwritten,
            question: sequence.question.clone(),
            bank: sequence.bank,
        }
    }

    pub fn longest(&self) -> usize {
        self.tokens.len() + self.unwritten
    }
}

/// What an experiment is planned from.
pub(crate) struct Context<'a> {
    pub study: &'a Study,
    pub checkpoint: &'a Checkpoint,
    pub model: &'a Geometry,
    /// The stage that makes the sequences.
    pub source: Stage,
    pub outlines: Vec<Outline>,
}

/// A study's experiments, in order. The first makes the sequences that the others read.
pub(crate) fn of(
    study: &Study,
    checkpoint: &Checkpoint,
    model: &Geometry,
    library: &mut Library,
) -> Result<Vec<Box<dyn Experiment>>> {
    let reads_text = study.activations.is_some()
        || study.lens.is_some()
        || study.convergence.is_some()
        || study.exit_gate.is_some()
        || study.attention.is_some()
        || study.answer_lens.is_some();
    let mut experiments: Vec<Box<dyn Experiment>> = match (&study.text, &study.evals) {
        (Some(text), None) => {
            vec![Box::new(text::Given(text::read(text, &study.chat, checkpoint, model)?))]
        }
        (None, Some(evals)) => {
            vec![Box::new(evals::Evals::new(evals, study, checkpoint, model, library)?)]
        }
        (None, None) if !reads_text && (study.steering.is_some() || !study.patching.is_empty()) => {
            Vec::new()
        }
        _ => {
            return Err(Error::Invalid(
                "a study needs either an [evals] or a [text] table, unless it only steers or patches".into(),
            ));
        }
    };
    let (source, outlines) = experiments
        .first()
        .map_or((Stage::Text, Vec::new()), |first| (first.stage(), first.outlines()));
    let context = Context { study, checkpoint, model, source, outlines };
    require!(
        study.detection.is_none() || study.steering.is_some(),
        "[detection] needs a [steering] table"
    );
    require!(
        study.probes.is_none() || study.activations.is_some(),
        "[probes] needs an [activations] table"
    );
    let mut recorded = Vec::new();
    if let Some(settings) = &study.activations {
        let activations = activations::Activations::new(settings, &context)?;
        let probes = study
            .probes
            .as_ref()
            .map(|settings| probes::Probes::new(settings, &activations.sites, &context));
        recorded.clone_from(&activations.sites);
        experiments.push(Box::new(activations));
        experiments.extend(probes.transpose()?.flatten().map(|probes| Box::new(probes) as _));
    }
    if let Some(settings) = &study.lens {
        experiments.push(Box::new(lens::Lens::new(settings, &context)?));
    }
    if let Some(settings) = &study.steering {
        let vectors = vectors::Vectors::new(settings, &context)?;
        experiments.push(Box::new(vectors.clone()));
        experiments.push(Box::new(steering::Steering::new(settings, &vectors, &context)?));
        if let Some(settings) = &study.detection {
            experiments
                .push(Box::new(detection::SelfDetection::new(settings, &vectors, &context)?));
        }
    }
    experiments.extend(dynamics::of(&context, &recorded)?);
    Ok(experiments)
}
