//! The engine's one way in, and what comes back.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::site::{Loop, Site};

/// Tokens to run, what to change and read on the way, and whether to go on generating.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    pub tokens: Vec<u32>,
    /// In place of the model's loop count.
    pub loops: Option<usize>,
    /// In place of a replayed model's step.
    pub replay_step: Option<f32>,
    /// Applied in order, and before any tap at the same site.
    pub edits: Vec<Edit>,
    pub taps: Vec<Tap>,
    pub sampling: Option<Sampling>,
    #[serde(skip)]
    pub start: Option<Start>,
}

impl Request {
    /// The most positions that it runs. A reply's last token is never run.
    pub fn most_positions(&self) -> usize {
        let written = self.sampling.as_ref().map_or(0, |sampling| sampling.max_tokens);
        self.tokens.len().saturating_add(written.saturating_sub(1))
    }
}

/// Where a request that only scores its tokens takes over from another: all before is not run.
#[derive(Clone, Debug)]
pub struct Start {
    pub in_loop: Loop,
    /// A layer of the core, or its end.
    pub layer: usize,
    /// The residual there, as [tokens, hidden].
    pub states: Arc<[f32]>,
    /// The core's input in that loop, which a replayed model blends with its output.
    pub loop_input: Arc<[f32]>,
}

/// Token positions, counted from 0 over the prompt and then the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Spans(pub Vec<Range<usize>>);

impl Spans {
    pub fn all() -> Self {
        Self::starting_at(0)
    }

    pub fn starting_at(start: usize) -> Self {
        (start..u32::MAX as usize).into()
    }

    /// The lowest position, if there is any.
    pub fn first(&self) -> Option<usize> {
        self.0.iter().filter(|span| !span.is_empty()).map(|span| span.start).min()
    }

    pub fn contains(&self, position: usize) -> bool {
        self.0.iter().any(|span| span.contains(&position))
    }
}

impl From<Range<usize>> for Spans {
    fn from(span: Range<usize>) -> Self {
        Self(vec![span])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Edit {
    pub site: Site,
    pub positions: Spans,
    pub change: Change,
}

/// What happens to an activation h. Vectors have the site's width.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// h + v
    Add(Vec<f32>),
    /// h + ‖h‖ v
    AddScaled(Vec<f32>),
    /// h - (h·v / v·v) v
    ProjectOut(Vec<f32>),
    Replace(Vec<f32>),
    Zero,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(deny_unknown_fields)]
pub struct Tap {
    pub site: Site,
    pub positions: Spans,
    pub read: Read,
}

/// What leaves the device of an activation h.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Read {
    Values,
    /// ‖h‖
    Norm,
    /// h·v
    Project(Vec<f32>),
    /// Only these tokens' entries of `logits`.
    Logits(Vec<u32>),
    /// A [`Readout`] of `logits`, or of a residual put through the final norm and the head.
    Readout {
        top: usize,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct Sampling {
    /// 0 takes the likeliest token.
    pub temperature: f32,
    pub top_p: f32,
    pub max_tokens: usize,
    /// A token that ends the reply, and is its last.
    pub stop: Vec<u32>,
    /// With the position, `seed` and `unit` fix the noise, whatever else is in the batch.
    pub seed: u64,
    pub unit: u64,
    /// Ouro's head reads the first loop by which this much of the exit gate's probability has left.
    /// Every loop still runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exit_threshold: Option<f32>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self::greedy(256)
    }
}

impl Sampling {
    pub fn greedy(max_tokens: usize) -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            max_tokens,
            stop: Vec::new(),
            seed: 0,
            unit: 0,
            exit_threshold: None,
        }
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    /// The model wrote a stop token.
    Stop,
    /// The token cap or the end of the context cut it off.
    Length,
}

/// One tap at one position in one loop. A request's readings come by position, tap, then loop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Reading {
    pub position: usize,
    /// The tap's place in the request.
    pub tap: usize,
    /// None at a site that is not looped.
    pub in_loop: Option<Loop>,
    pub value: Value,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "snake_case")]
pub enum Value {
    /// The activation, or one number for a norm or a projection.
    Numbers(Vec<f32>),
    Readout(Readout),
}

impl Reading {
    /// Empty for a readout.
    pub fn numbers(&self) -> &[f32] {
        match &self.value {
            Value::Numbers(numbers) => numbers,
            Value::Readout(_) => &[],
        }
    }

    pub fn readout(&self) -> Option<&Readout> {
        match &self.value {
            Value::Readout(readout) => Some(readout),
            Value::Numbers(_) => None,
        }
    }
}

/// A summary of a distribution over the next token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Readout {
    /// The likeliest tokens with their logits, best first.
    pub top: Vec<(u32, f32)>,
    /// A logit less this is a log-probability.
    pub log_sum: f32,
    /// KL(the model's output ‖ this), in nats.
    pub kl: f32,
    /// The token that really follows, if one does.
    pub actual: Option<Actual>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
pub struct Actual {
    pub log_prob: f32,
    /// 1 for the likeliest token.
    pub rank: u32,
}
