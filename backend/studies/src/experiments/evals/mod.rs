//! The model answers banks of questions, and each reply is graded as it ends.

mod score;

use std::{sync::mpsc, thread};

use engine::Checkpoint;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    request::{Request, Sampling, Spans},
    results::evals::{EvalSummary, REPLIES, SUMMARY, Sequence, Task},
    study::{ChatSettings, EvalSettings, ModelSettings, PythonSettings, Store, Study, Tier},
};

use super::{Experiment, Outline, text};
use crate::{
    Error, Result,
    error::require,
    experiments::Lab,
    files::bank::Library,
    folder::{Desk, Parts},
    grade::{self, Python},
    positions,
    push::Push,
};

const MAX_SAMPLES: usize = 4096;

/// A unit is one reply. Units go by condition, then sample, then question.
pub struct Evals {
    settings: EvalSettings,
    /// Each question, with how it is to be answered.
    questions: Vec<(Sequence, Sampling)>,
    /// The model as it is comes first.
    conditions: Vec<Condition>,
    python: Option<Python>,
    seed: u64,
}

#[derive(Serialize)]
struct Condition {
    loops: usize,
    edit: Option<Edited>,
}

#[derive(Serialize)]
struct Edited {
    name: String,
    /// Which random direction it is, if it is not the user's own.
    control: Option<usize>,
    push: Push,
    /// Per question.
    positions: Vec<Spans>,
}

impl Evals {
    pub fn new(
        settings: &EvalSettings,
        study: &Study,
        checkpoint: &Checkpoint,
        model: &Geometry,
        library: &mut Library,
    ) -> Result<Self> {
        require!(!settings.banks.is_empty(), "[evals] needs at least one [[evals.banks]] table");
        require!(
            (1..=MAX_SAMPLES).contains(&settings.samples),
            "samples must be from 1 to {MAX_SAMPLES}"
        );
        require!(
            settings.samples == 1 || settings.temperature > 0.0,
            "several samples need a temperature above 0"
        );
        let mut loops = vec![model.loops];
        for &count in &settings.loops {
            checkpoint.geometry(&ModelSettings { loops: Some(count), ..study.model.clone() })?;
            loops.extend(Some(count).filter(|count| !loops.contains(count)));
        }

        let mut questions = Vec::new();
        for (index, bank) in settings.banks.iter().enumerate() {
            require!(
                settings.banks[..index].iter().all(|other| other.name != bank.name),
                "two banks are named `{}`",
                bank.name
            );
            let system =
                study.chat.system.clone().or(bank.system.clone().filter(|_| !study.chat.raw));
            let chat = ChatSettings { system, ..study.chat.clone() };
            for question in library.read(bank, study.seed)? {
                let sequence = Sequence {
                    bank: index,
                    ..text::pose(questions.len(), question, &chat, checkpoint, model)?
                };
                let room = model.context - sequence.prompt_ids.len();
                require!(
                    room > 0,
                    "prompt {} fills the model's context, and leaves no room to reply",
                    sequence.question.id
                );
                let (stop, max_tokens) =
                    (checkpoint.stop_tokens.clone(), bank.max_tokens.min(room));
                let &EvalSettings { temperature, top_p, .. } = settings;
                questions.push((
                    sequence,
                    Sampling {
                        temperature,
                        top_p,
                        max_tokens,
                        stop,
                        seed: study.seed,
                        ..Sampling::default()
                    },
                ));
            }
        }
        let mut conditions: Vec<_> =
            loops.into_iter().map(|loops| Condition { loops, edit: None }).collect();
        for (index, edit) in settings.edits.iter().enumerate() {
            let (name, pushes) = Push::with_controls(edit, index, model, study.seed)?;
            require!(
                conditions.iter().all(|c| c.edit.as_ref().is_none_or(|other| other.name != name)),
                "two edits are named `{name}`"
            );
            let spans =
                |(Sequence { prompt_ids: ids, question, .. }, sampling): &(Sequence, Sampling)| {
                    let spans =
                        positions::to_edit(&edit.positions, ids, ids.len(), &checkpoint.tokenizer)?;
                    positions::require_any(
                        &spans,
                        ids.len() + sampling.max_tokens - 1,
                        &edit.positions,
                        &question.id,
                    )
                    .map(|()| spans)
                };
            let positions = questions.iter().map(spans).collect::<Result<Vec<_>>>()?;
            for (index, push) in pushes.into_iter().enumerate() {
                let control = index.checked_sub(1);
                conditions.push(Condition {
                    loops: model.loops,
                    edit: Some(Edited {
                        name: name.clone(),
                        control,
                        push,
                        positions: positions.clone(),
                    }),
                });
            }
        }
        let has_code = questions
            .iter()
            .any(|(sequence, _)| matches!(sequence.question.task, Some(Task::Code { .. })));
        let python = has_code.then(|| Python::find(&settings.python)).transpose()?;
        let evals =
            Self { settings: settings.clone(), questions, conditions, python, seed: study.seed };
        (0..evals.questions.len())
            .try_for_each(|unit| engine::validate(model, &evals.request(unit)).map(drop))?;
        Ok(evals)
    }

    /// A unit's sequence, before it has a reply.
    fn unanswered(&self, unit: usize) -> Sequence {
        let Condition { loops, edit } = self.condition(unit);
        Sequence {
            seq_id: unit,
            sample: unit / self.questions.len() % self.settings.samples,
            loops: *loops,
            edit: edit.as_ref().map(|edit| edit.name.clone()),
            control: edit.as_ref().and_then(|edit| edit.control),
            ..self.questions[unit % self.questions.len()].0.clone()
        }
    }

    fn condition(&self, unit: usize) -> &Condition {
        &self.conditions[unit / (self.questions.len() * self.settings.samples)]
    }

    fn request(&self, unit: usize) -> Request {
        let Sequence { question_id, sample, loops, prompt_ids, .. } = self.unanswered(unit);
        // Conditions share their noise, so that their replies differ only where the models do.
        let sampling = Sampling {
            unit: (sample as u64) << 32 | question_id as u64,
            ..self.questions[question_id].1.clone()
        };
        let edits = self
            .condition(unit)
            .edit
            .iter()
            .map(|edit| edit.push.edit(edit.positions[question_id].clone()))
            .collect();
        Request {
            tokens: prompt_ids,
            loops: Some(loops),
            edits,
            sampling: Some(sampling),
            ..Request::default()
        }
    }

    fn grade_and_store(&self, mut reply: Sequence, parts: &Parts) -> Result<()> {
        let graded = reply
            .question
            .task
            .as_ref()
            .map(|task| grade::grade(&reply.response(), task, self.python.as_ref()));
        reply.grade = graded.transpose()?;
        parts.write_json(reply.seq_id, &reply)
    }
}

impl Experiment for Evals {
    fn stage(&self) -> Stage {
        Stage::Evals
    }

    fn settings(&self) -> Value {
        let names = Vec::from_iter(self.settings.banks.iter().map(|bank| &bank.name));
        let python = &self.settings.python;
        let limits =
            self.python.as_ref().map(|_| (python.sandbox, python.seconds, python.memory_mib));
        let mut settings = vec![
            json!(names),
            json!(self.questions),
            json!(self.conditions),
            json!(self.settings.samples),
            json!(limits),
        ];
        // The usual interpreter adds nothing, so that the keys of stored runs hold.
        if self.python.is_some() && python.program != PythonSettings::default().program {
            settings.push(json!(python.program));
        }
        settings.into()
    }

    fn units(&self) -> usize {
        self.questions.len() * self.settings.samples * self.conditions.len()
    }

    fn bytes(&self) -> u64 {
        // A token takes about 16 bytes, as an id and as text. A part fills at least a block of the disk.
        let of_reply = |outline: &Outline| {
            4096 + json!(outline.question).to_string().len() + 16 * outline.longest()
        };
        let of_first_replies: usize = self.outlines().iter().map(of_reply).sum();
        (of_first_replies * self.settings.samples * self.conditions.len()) as u64
    }

    fn largest_request(&self) -> Option<Request> {
        let outlines = self.outlines();
        let longest = (0..outlines.len()).max_by_key(|&unit| outlines[unit].longest())?;
        Some(Request {
            loops: self.conditions.iter().map(|condition| condition.loops).max(),
            ..self.request(longest)
        })
    }

    fn versions(&self) -> Vec<(String, String)> {
        self.python.iter().map(|python| ("python".into(), python.version.clone())).collect()
    }

    fn outlines(&self) -> Vec<Outline> {
        self.questions
            .iter()
            .map(|(sequence, sampling)| Outline::of(sequence, sampling.max_tokens))
            .collect()
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        for (index, bank) in self.settings.banks.iter().enumerate() {
            if self
                .questions
                .iter()
                .any(|(sequence, _)| sequence.bank == index && sequence.question.task.is_none())
            {
                lab.desk.note(&format!(
                    "The bank `{}` has no `answer` or `tests`, so its replies are not graded",
                    bank.name
                ));
            }
        }
        self.python
            .iter()
            .filter_map(Python::obstacle)
            .for_each(|obstacle| lab.desk.note(&obstacle));
        let (tokenizer, parts, (to_grader, code_replies)) =
            (&lab.checkpoint.tokenizer, lab.desk.parts.clone(), mpsc::channel());
        thread::scope(|scope| {
            // Code may run for seconds, on threads of its own so that the engine never waits.
            let grader = scope.spawn(|| {
                let pool = rayon::ThreadPoolBuilder::new()
                    .build()
                    .map_err(|error| Error::Invalid(error.to_string()))?;
                pool.install(|| {
                    code_replies
                        .into_iter()
                        .par_bridge()
                        .try_for_each(|reply| self.grade_and_store(reply, &parts))
                })
            });
            let generated =
                lab.each(units.iter().map(|&unit| self.request(unit)), |parts, index, outcome| {
                    let text = tokenizer.decode(outcome.words());
                    let reply = Sequence {
                        text,
                        stop: outcome.stop,
                        ids: outcome.tokens,
                        ..self.unanswered(units[index])
                    };
                    match reply.question.task {
                        Some(Task::Code { .. }) => to_grader
                            .send(reply)
                            .map_err(|_| Error::Invalid("the grader stopped".into())),
                        _ => self.grade_and_store(reply, parts),
                    }
                });
            drop(to_grader);
            grader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(generated)
        })
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let mark = |unit| lab.desk.parts.read_json::<Sequence>(unit).map(score::Mark::from);
        let replies = (0..self.units()).map(mark).collect::<Result<Vec<_>>>()?;
        let (mut scores, mut changes) = (Vec::new(), Vec::new());
        let rounds: Vec<_> = replies.chunks(self.questions.len() * self.settings.samples).collect();
        for (round, condition) in rounds.iter().zip(&self.conditions) {
            for (index, bank) in self.settings.banks.iter().enumerate() {
                match &condition.edit {
                    None => {
                        let own: Vec<_> =
                            round.iter().filter(|reply| reply.bank == index).collect();
                        let cap = own
                            .iter()
                            .map(|reply| self.questions[reply.question_id].1.max_tokens)
                            .max()
                            .unwrap_or(0);
                        scores.push(score::score(&bank.name, condition.loops, cap, &own));
                    }
                    Some(Edited { control: None, name, .. }) => changes.extend(score::changes(
                        (index, &bank.name),
                        name,
                        &rounds,
                        self.seed,
                    )),
                    Some(_) => {}
                }
            }
        }
        let tokens = replies[..self.questions.len()]
            .iter()
            .map(|reply| (reply.prompt_tokens + reply.tokens) as u64)
            .sum();
        let tiers =
            Tier::ALL.map(|tier| tier.budget(&lab.engine.geometry, tokens, Store::F16)).into();
        lab.desk.join_lines(REPLIES)?;
        let seconds = lab.desk.seconds();
        store(&mut lab.desk, &EvalSummary { scores, changes, seconds, tiers })
    }
}

pub fn store(desk: &mut Desk, summary: &EvalSummary) -> Result<()> {
    for score in summary.scores.iter().filter(|score| score.loops == summary.scores[0].loops) {
        desk.figure(
            format!("{}: accuracy", score.bank),
            score.accuracy.map(|accuracy| accuracy.value),
        );
    }
    desk.write_json(SUMMARY, summary)
}
