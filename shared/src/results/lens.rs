//! The per-loop logit lens.

use std::{
    collections::{BTreeMap, HashSet},
    sync::LazyLock,
};

use serde::{Deserialize, Serialize};
use strum::Display;

use crate::{request::Reading, stats::Estimate};

pub const SUMMARY: &str = "lens/summary.json";

/// The file of one [`SequenceLens`].
pub fn sequence_path(seq_id: usize) -> String {
    format!("lens/sequence-{seq_id}.json")
}

/// A token's text with its white space and control characters made visible.
pub fn visible(token: &str) -> String {
    let symbol = |c: char| match c {
        ' ' => "·".into(),
        '\n' => "↵".into(),
        '\t' => "⇥".into(),
        _ if c.is_control() || c.is_whitespace() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    if token.is_empty() { "∅".into() } else { token.chars().map(symbol).collect() }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SequenceLens {
    pub seq_id: usize,
    /// The text before the first token that was predicted.
    pub context: String,
    /// The text of every token that is named here.
    pub vocabulary: BTreeMap<u32, String>,
    /// The K of each `resid.K` in a token's `layers`.
    pub layers: Vec<usize>,
    pub tokens: Vec<TokenLens>,
}

/// What each loop expected at the position before a token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLens {
    pub pos: usize,
    pub id: u32,
    /// Per loop: the prediction on leaving after it.
    pub loops: Vec<Cell>,
    /// Per layer and loop: the final norm and head on the residual.
    pub layers: Vec<Vec<Cell>>,
    /// Per loop: Ouro's exit gate, after the sigmoid.
    pub gates: Vec<f32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cell {
    /// The likeliest tokens with their probabilities, best first. An import lacks some.
    pub top: Vec<(u32, Option<f32>)>,
    /// The probability of the actual token.
    pub p: f32,
    /// The rank of the actual token, from 1.
    pub rank: u32,
    /// KL(last loop ‖ this), in nats.
    pub kl: Option<f32>,
}

impl Cell {
    /// None unless it is a readout that a token follows.
    pub fn of(reading: &Reading) -> Option<Self> {
        let readout = reading.readout()?;
        let top = readout
            .top
            .iter()
            .map(|&(id, logit)| (id, Some((logit - readout.log_sum).exp())))
            .collect();
        readout.actual.map(|actual| Self {
            top,
            p: actual.log_prob.exp(),
            rank: actual.rank,
            kl: Some(readout.kl),
        })
    }

    pub fn best(&self) -> u32 {
        self.top.first().map_or(0, |&(id, _)| id)
    }
}

impl TokenLens {
    /// The index of the first loop after which the likeliest token no longer changes.
    pub fn settles(&self) -> usize {
        let changes = self.loops.windows(2).rposition(|pair| pair[0].best() != pair[1].best());
        changes.map_or(0, |before| before + 1)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LensSummary {
    /// All tokens first, then each kind that occurs.
    pub kinds: Vec<KindSummary>,
    pub sequences: Vec<SequenceEntry>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenKind {
    #[default]
    #[strum(to_string = "all tokens")]
    All,
    #[strum(to_string = "digits")]
    Digit,
    #[strum(to_string = "function words")]
    FunctionWord,
    #[strum(to_string = "other tokens")]
    Other,
}

static FUNCTION_WORDS: LazyLock<HashSet<&str>> =
    LazyLock::new(|| include_str!("../../function-words.txt").split_whitespace().collect());

impl TokenKind {
    /// The neighbours tell the word "in" from the start of "input" or the end of "begin".
    pub fn of(before: &str, token: &str, after: &str) -> Self {
        let word = token.trim();
        let is_letter = |c: char| c.is_alphanumeric() || c == '_';
        let joins =
            |left: &str, right: &str| left.ends_with(is_letter) && right.starts_with(is_letter);
        if !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit()) {
            Self::Digit
        } else if FUNCTION_WORDS.contains(&*word.to_lowercase())
            && !joins(before, token)
            && !joins(token, after)
        {
            Self::FunctionWord
        } else {
            Self::Other
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KindSummary {
    pub kind: TokenKind,
    pub tokens: usize,
    pub sequences: usize,
    /// The control: the accuracy of always guessing this kind's commonest token.
    pub commonest: f64,
    pub loops: Vec<LoopSummary>,
}

/// Means over tokens. Intervals resample sequences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopSummary {
    /// The likeliest token is the actual one.
    pub accuracy: Estimate,
    /// The likeliest token is the last loop's.
    pub agreement: Estimate,
    pub kl: Option<Estimate>,
    pub probability: Estimate,
    pub rank: Estimate,
    /// The share of tokens that settle in this loop.
    pub settled: Estimate,
    pub gate: Option<Estimate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SequenceEntry {
    pub seq_id: usize,
    pub id: String,
    pub question: String,
    pub has_layers: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_words_are_function_words() {
        assert_eq!(TokenKind::of("\n", "The", " cat"), TokenKind::FunctionWord);
        assert_eq!(TokenKind::of(" the", " in", "put"), TokenKind::Other);
        assert_eq!(TokenKind::of(" beg", "in", "."), TokenKind::Other);
        assert_eq!(TokenKind::of(" ", "7", "5"), TokenKind::Digit);
    }
}
