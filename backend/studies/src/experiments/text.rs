//! Text that is read as it stands: prompts, or another run's token ids.

use std::path::Path;

use engine::Checkpoint;
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::Request,
    results::evals::{GIVEN, Question, Sequence},
    study::{ChatSettings, TextSettings},
};

use super::{Experiment, Outline};
use crate::{Error, Result, experiments::Lab, files::bank, folder::RunFolder};

/// The sequences that the settings name. Each is checked against the model.
pub fn read(
    text: &TextSettings,
    chat: &ChatSettings,
    checkpoint: &Checkpoint,
    model: &Geometry,
) -> Result<Vec<Sequence>> {
    let questions = match text {
        TextSettings::Prompt(text) => {
            vec![Question { id: "0".into(), question: text.clone(), ..Question::default() }]
        }
        TextSettings::Prompts(path) => bank::prompts(path)?,
        TextSettings::From(path) => {
            let run = RunFolder::open(Path::new(path))?;
            if run.manifest.imported_from.is_some() {
                return Err(Error::file(
                    path,
                    "imported replies have no token ids. `looplens check --against` replays its activations",
                ));
            }
            if run.manifest.model.vocabulary != checkpoint.tokenizer.fingerprint() {
                return Err(Error::file(
                    path,
                    "its token ids belong to another vocabulary than this model's",
                ));
            }
            let sequences = run
                .sequences()?
                .ok_or_else(|| Error::file(path, "it has no text or replies yet"))?;
            return sequences
                .iter()
                .try_for_each(|sequence| check(sequence, model))
                .map(|()| sequences);
        }
    };
    (0..)
        .zip(questions)
        .map(|(seq_id, question)| pose(seq_id, question, chat, checkpoint, model))
        .collect()
}

/// A question as a sequence with no reply.
pub(super) fn pose(
    seq_id: usize,
    question: Question,
    chat: &ChatSettings,
    checkpoint: &Checkpoint,
    model: &Geometry,
) -> Result<Sequence> {
    let (prompt_ids, prefill) =
        (checkpoint.prompt(&question.question, chat)?, chat.prefill.as_deref().unwrap_or_default());
    let prompt = checkpoint.tokenizer.decode(&prompt_ids);
    let opens_reasoning =
        prompt.strip_suffix(prefill).is_some_and(|prompt| prompt.trim_end().ends_with("<think>"));
    let opening = format!("{}{prefill}", if opens_reasoning { "<think>\n" } else { "" });
    let sequence = Sequence {
        seq_id,
        question_id: seq_id,
        loops: model.loops,
        question,
        prompt_ids,
        opening,
        ..Sequence::default()
    };
    check(&sequence, model).map(|()| sequence)
}

fn check(sequence: &Sequence, model: &Geometry) -> Result<()> {
    let checked =
        engine::validate(model, &Request { tokens: sequence.tokens(), ..Request::default() });
    checked
        .map(drop)
        .map_err(|error| Error::Invalid(format!("prompt {}: {error}", sequence.question.id)))
}

pub(super) struct Given(pub Vec<Sequence>);

impl Experiment for Given {
    fn stage(&self) -> Stage {
        Stage::Text
    }

    fn settings(&self) -> Value {
        json!(self.0)
    }

    fn units(&self) -> usize {
        self.0.len()
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|sequence| json!(sequence).to_string().len() as u64).sum()
    }

    fn outlines(&self) -> Vec<Outline> {
        self.0.iter().map(|sequence| Outline::of(sequence, 0)).collect()
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        units.iter().try_for_each(|&unit| lab.desk.parts.write_json(unit, &self.0[unit]))
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        lab.desk.join_lines(GIVEN)
    }
}
