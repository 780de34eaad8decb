//! The sequences that a study reads (its replies, or text that it was given) and their grades.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::Display;

use crate::{request::Stop, stats::Estimate, tiers::TierBudget};

/// A line per [`Sequence`], from `[evals]`.
pub const REPLIES: &str = "evals/replies.jsonl";
/// A line per [`Sequence`], from `[text]`.
pub const GIVEN: &str = "text/sequences.jsonl";
pub const SUMMARY: &str = "evals/summary.json";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Question {
    /// Its name in its bank.
    pub id: String,
    /// What the model is asked.
    pub question: String,
    #[serde(flatten)]
    pub task: Option<Task>,
    /// The bank's other columns.
    pub labels: Map<String, Value>,
}

/// What a reply is graded against.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Task {
    Math { gold: String },
    Code { test_imports: Vec<String>, test_list: Vec<String> },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    /// Its place in the file, from 0.
    pub seq_id: usize,
    /// The `seq_id` of the question's first reply, which is the one that later stages read.
    pub question_id: usize,
    /// The bank's place in the study, from 0.
    pub bank: usize,
    pub sample: usize,
    pub loops: usize,
    /// The name of the edit that it was written under.
    pub edit: Option<String>,
    /// Which of that edit's random controls, if it is one.
    pub control: Option<usize>,
    #[serde(flatten)]
    pub question: Question,
    pub prompt_ids: Vec<u32>,
    /// The reply's tokens, with its stop token. Empty for given text.
    pub ids: Vec<u32>,
    /// The start of the reply that the prompt supplied: a think tag, or a prefill.
    pub opening: String,
    /// The rest of the reply, without its stop token.
    pub text: String,
    pub stop: Option<Stop>,
    #[serde(flatten)]
    pub grade: Option<Grade>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grade {
    pub verdict: Verdict,
    /// The number that a maths reply commits to.
    pub answer: Option<f64>,
    /// Why code failed, or was not graded.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    NoCode,
    Timeout,
    /// It could not be run safely, which says nothing about the code.
    Ungraded,
}

/// How a reply counts in a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Standing {
    Correct,
    Wrong,
    #[strum(to_string = "cut off")]
    CutOff,
    Ungraded,
}

impl Sequence {
    /// The prompt and then the reply.
    pub fn tokens(&self) -> Vec<u32> {
        [&self.prompt_ids[..], &self.ids].concat()
    }

    pub fn response(&self) -> String {
        format!("{}{}", self.opening, self.text)
    }

    /// `correct` or `wrong`. A reply that was cut off has none, or a probe would learn to see length.
    pub fn as_label(&self) -> Option<String> {
        matches!(self.standing(), Standing::Correct | Standing::Wrong)
            .then(|| self.standing().to_string())
    }

    /// The engine's stop reason comes first: a reply that was cut off is neither right nor wrong.
    pub fn standing(&self) -> Standing {
        match (self.stop, self.grade.as_ref().map(|grade| grade.verdict)) {
            (Some(Stop::Length), _) => Standing::CutOff,
            (_, None | Some(Verdict::Ungraded)) => Standing::Ungraded,
            (_, Some(Verdict::Pass)) => Standing::Correct,
            (_, Some(_)) => Standing::Wrong,
        }
    }
}

/// A response's reasoning and what follows it. Reasoning that never closes leaves nothing.
pub fn split_reasoning(response: &str) -> (&str, &str) {
    let closed = response.rfind("</think>").map_or(0, |at| at + "</think>".len());
    response.split_at(if response[closed..].contains("<think>") { response.len() } else { closed })
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EvalSummary {
    /// One per bank and loop count. The model's own count comes first.
    pub scores: Vec<Score>,
    /// One per edit and bank.
    pub changes: Vec<EditEffect>,
    /// The time that generating and grading took, over all shards.
    pub seconds: f64,
    /// For the prompts and first replies, in f16.
    pub tiers: Vec<TierBudget>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Score {
    pub bank: String,
    pub loops: usize,
    pub questions: usize,
    pub correct: usize,
    pub wrong: usize,
    /// By the token cap.
    pub cut_off: usize,
    /// Whether the replies have no stop reasons, so that those that were cut off count as wrong.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lacks_stops: bool,
    pub ungraded: usize,
    /// Correct, of all replies but the ungraded. Wilson's interval counts questions, not samples.
    pub accuracy: Option<Estimate>,
    /// The accuracy that each smaller token cap would have given.
    pub by_budget: Vec<(usize, Estimate)>,
    /// Whether the prompts showed the asserts that grade them.
    pub asserts_shown: bool,
    pub prompt_tokens: usize,
    pub reply_tokens: usize,
}

impl Score {
    pub fn cut_off_text(&self) -> String {
        if self.lacks_stops { "unknown".into() } else { self.cut_off.to_string() }
    }
}

/// Edited minus unedited, over replies that share their question and their sampling noise.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EditEffect {
    pub edit: String,
    pub bank: String,
    /// Accuracy, tokens per reply, or the share cut off.
    pub measure: String,
    pub change: Estimate,
    /// The median and the middle 95% of the same change under random directions.
    pub random: Option<Estimate>,
}
