//! In which loop the model knows the answer: the reasoning is cut, a cue is added, and whole
//! answers are scored after each loop.

use engine::checkpoint::Tokenizer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    positions::Positions,
    request::Request,
    results::{
        dynamics::{self, AnswerLens, AnswerShift, Cut},
        evals::{Sequence, Standing, Task},
    },
    stats::{Estimate, grouped_mean},
    study::AnswerLensSettings,
};

use super::{continuation, spread};
use crate::{
    Result,
    error::require,
    experiments::{Context, Experiment, Lab},
    grade::number,
    positions,
    push::Push,
};

const THOUGHT: [&str; 2] = ["<think>", "</think>"];
/// Room that is kept in the context for the cue and an answer, in tokens.
const ENDING: usize = 64;

/// A unit is a question.
pub struct Answers {
    questions: Vec<Question>,
    cuts: Vec<f64>,
    cue: String,
    edits: Vec<Edit>,
    model: Geometry,
    source: Stage,
    longest: usize,
    seed: u64,
}

#[derive(Serialize)]
struct Question {
    seq_id: usize,
    gold: f64,
    other: f64,
}

#[derive(Serialize)]
struct Edit {
    name: String,
    positions: Positions,
    /// The user's, and then the random ones.
    pushes: Vec<Push>,
}

/// One question at one cut. The first three are per loop.
#[derive(Serialize, Deserialize)]
struct Scores {
    gold: Vec<f64>,
    other: Vec<f64>,
    own: Vec<f64>,
    /// By edit and push: the gold answer after the last loop.
    edited: Vec<Vec<f64>>,
}

impl Answers {
    pub fn new(settings: &AnswerLensSettings, context: &Context) -> Result<Self> {
        let AnswerLensSettings { sequences, cuts, cue, edits } = settings.clone();
        require!(
            sequences > 0
                && !cuts.is_empty()
                && cuts.iter().all(|cut| (0.0..=1.0).contains(cut))
                && !cue.trim().is_empty(),
            "[answer_lens] needs a sequence, a cue, and cuts from 0 to 1"
        );
        require!(
            context.checkpoint.tokenizer.encode(&cue)?.len() <= ENDING / 2,
            "[answer_lens] takes a cue of at most {} tokens",
            ENDING / 2
        );
        let gold = |seq_id: usize| match &context.outlines[seq_id].question.task {
            Some(Task::Math { gold }) => Some((seq_id, number::gold(gold).ok()?)),
            _ => None,
        };
        let all: Vec<_> = (0..context.outlines.len()).filter_map(gold).collect();
        let question = |index: usize| {
            let (seq_id, gold) = all[index];
            let &(_, other) = all[index..].iter().chain(&all).find(|(_, other)| *other != gold)?;
            Some(Question { seq_id, gold, other })
        };
        let questions: Vec<_> = spread(&Vec::from_iter(0..all.len()), sequences)
            .into_iter()
            .filter_map(question)
            .collect();
        require!(
            !questions.is_empty(),
            "[answer_lens] needs replies to questions with at least two different numbers as answers"
        );

        let (model, seed) = (context.model.clone(), context.study.seed);
        let edit = |(index, edit)| {
            let (name, pushes) = Push::with_controls(edit, index, &model, seed)?;
            let outline = &context.outlines[questions[0].seq_id];
            let spans = positions::to_edit(
                &edit.positions,
                &outline.tokens,
                outline.prompt,
                &context.checkpoint.tokenizer,
            )?;
            // A pattern may match only in a reply, or in the cue.
            if !matches!(edit.positions, Positions::Before(_)) {
                positions::require_any(
                    &spans,
                    outline.longest() + ENDING,
                    &edit.positions,
                    &outline.question.id,
                )?;
            }
            Ok(Edit { name, positions: edit.positions.clone(), pushes })
        };
        let edits = edits.iter().enumerate().map(edit).collect::<Result<_>>()?;
        let longest = questions
            .iter()
            .map(|question| context.outlines[question.seq_id].longest() + ENDING)
            .max()
            .unwrap_or(1);
        Ok(Self {
            questions,
            cuts,
            cue,
            edits,
            longest: longest.min(model.context),
            model,
            source: context.source,
            seed,
        })
    }

    /// How many of the reply's tokens come before it closes its reasoning or states its answer.
    fn reasoning(&self, reply: &Sequence, tokenizer: &Tokenizer) -> usize {
        let (text, cue) = (reply.text.to_ascii_lowercase(), self.cue.trim().to_ascii_lowercase());
        let end = text.find(THOUGHT[1]).or(text.find(&cue)).unwrap_or(text.len());
        let mut bytes = 0;
        let is_before = |id: &&u32| {
            bytes += tokenizer.bytes(**id).len();
            bytes <= end
        };
        let room = self.model.context.saturating_sub(reply.prompt_ids.len() + ENDING);
        reply.ids.iter().take_while(is_before).count().min(room)
    }

    fn score(&self, lab: &mut Lab, question: &Question, reply: &Sequence) -> Result<Vec<Scores>> {
        let tokenizer = &lab.checkpoint.tokenizer;
        let reasoning = self.reasoning(reply, tokenizer);
        // The last number of a reply that was cut off is not its answer.
        let grade = reply.grade.as_ref().filter(|_| reply.standing() != Standing::CutOff);
        let own = grade.and_then(|grade| grade.answer);
        let mut requests = Vec::new();
        for cut in &self.cuts {
            let kept = &reply.ids[..(cut * reasoning as f64).round() as usize];
            let text = format!("{}{}", reply.opening, tokenizer.decode(kept));
            let is_open = text.rfind(THOUGHT[0]) > text.rfind(THOUGHT[1]);
            let cue = format!("{}{}", if is_open { "\n</think>" } else { "" }, self.cue);
            let ask = |answer: f64, only| -> Result<Request> {
                // The answer is encoded in place, as it may share a token with the cue's end.
                let (bare, whole) = (
                    tokenizer.encode(&cue)?,
                    tokenizer.encode(&format!("{} {answer}", cue.trim_end()))?,
                );
                let (cue, answer) =
                    whole.split_at(bare.iter().zip(&whole).take_while(|(a, b)| a == b).count());
                let (tokens, taps) =
                    continuation::ask(&[&reply.prompt_ids, kept, cue].concat(), answer, only);
                Ok(Request { tokens, taps, ..Request::default() })
            };
            for answer in [question.gold, question.other].into_iter().chain(own) {
                requests.push(ask(answer, None)?);
            }
            for edit in &self.edits {
                let plain = ask(question.gold, Some(self.model.last_loop()))?;
                let spans = positions::to_edit(
                    &edit.positions,
                    &plain.tokens,
                    reply.prompt_ids.len(),
                    tokenizer,
                )?;
                requests.extend(edit.pushes.iter().map(|push| Request {
                    edits: vec![push.edit(spans.clone())],
                    ..plain.clone()
                }));
            }
        }

        let outcomes = lab.run(requests, 1.0)?;
        let mut scores = outcomes.iter().map(continuation::log_probabilities);
        let mut next = |count: usize| Vec::from_iter(scores.by_ref().take(count).flatten());
        let of_cut = |_| Scores {
            gold: next(1),
            other: next(1),
            own: next(own.iter().len()),
            edited: self.edits.iter().map(|edit| next(edit.pushes.len())).collect(),
        };
        Ok(self.cuts.iter().map(of_cut).collect())
    }

    fn summarise(&self, share: f64, questions: Vec<&Scores>) -> Cut {
        let over = |value: &dyn Fn(&Scores) -> Option<f64>| {
            grouped_mean(questions.iter().map(|scores| value(scores)), self.seed)
        };
        let by_loop = |value: fn(&Scores, usize) -> Option<f64>| {
            (0..self.model.loops).filter_map(|index| over(&|scores| value(scores, index))).collect()
        };
        let shift = |(index, edit): (usize, &Edit)| {
            let change = |push: usize| {
                over(&|scores| Some(scores.edited[index][push] - scores.gold.last()?))
            };
            let random = (1..edit.pushes.len()).filter_map(change).map(|change| change.value);
            Some(AnswerShift {
                edit: edit.name.clone(),
                change: change(0)?,
                random: Estimate::band(random.collect()),
            })
        };
        Cut {
            share,
            gold: by_loop(|scores, index| Some(scores.gold[index])),
            own: by_loop(|scores, index| scores.own.get(index).copied()),
            other: by_loop(|scores, index| Some(scores.other[index])),
            margin: by_loop(|scores, index| Some(scores.gold[index] - scores.other[index])),
            edits: self.edits.iter().enumerate().filter_map(shift).collect(),
        }
    }
}

impl Experiment for Answers {
    fn stage(&self) -> Stage {
        Stage::AnswerLens
    }

    fn input(&self) -> Option<Stage> {
        Some(self.source)
    }

    fn settings(&self) -> Value {
        json!([self.questions, self.cuts, self.cue, self.edits, self.seed])
    }

    fn units(&self) -> usize {
        self.questions.len()
    }

    fn bytes(&self) -> u64 {
        (self.questions.len() * self.cuts.len() * self.model.loops) as u64 * 512
    }

    fn largest_request(&self) -> Option<Request> {
        let (tokens, taps) = continuation::ask(&vec![0; self.longest - 1], &[0], None);
        Some(Request { tokens, taps, ..Request::default() })
    }

    fn work(&self, lab: &mut Lab, units: &[usize]) -> Result<()> {
        let replies = lab
            .desk
            .sequences(&Vec::from_iter(units.iter().map(|&unit| self.questions[unit].seq_id)))?;
        units.iter().zip(&replies).try_for_each(|(&unit, reply)| {
            let scores = self.score(lab, &self.questions[unit], reply)?;
            lab.desk.parts.write_json(unit, &scores)
        })
    }

    fn join(&self, lab: &mut Lab) -> Result<()> {
        let parts: Vec<Vec<Scores>> = lab.desk.read_parts()?;
        let cut = |(index, &share): (usize, &f64)| {
            self.summarise(share, parts.iter().map(|cuts| &cuts[index]).collect())
        };
        let result = AnswerLens {
            questions: parts.len(),
            answered: parts.iter().filter(|cuts| !cuts[0].own.is_empty()).count(),
            cuts: self.cuts.iter().enumerate().map(cut).collect(),
        };
        for Cut { share, margin, .. } in &result.cuts {
            lab.desk.figure(
                format!("cut {share}: gold answer's margin"),
                margin.last().map(|margin| margin.value),
            );
        }
        lab.desk.write_json(&dynamics::path(Stage::AnswerLens), &result)
    }
}
