//! The tables that ask what happens between loops. `docs/dynamics.md` describes each setting.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use super::{ModelSettings, PushSettings};
use crate::site::Loop;

/// How much text a measure reads.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ExcerptSettings {
    /// Spread evenly over the study's.
    pub sequences: usize,
    /// The first of each reply, or the last of a text that has none.
    pub tokens: usize,
}

impl Default for ExcerptSettings {
    fn default() -> Self {
        Self { sequences: 8, tokens: 32 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConvergenceSettings {
    pub sequences: usize,
    pub tokens: usize,
    /// How far to go on looping, if that is further than the model's own count.
    pub loops: usize,
}

impl Default for ConvergenceSettings {
    fn default() -> Self {
        let ExcerptSettings { sequences, tokens } = ExcerptSettings::default();
        Self { sequences, tokens, loops: 16 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AnswerLensSettings {
    /// Spread evenly over the questions that have a numeric answer.
    pub sequences: usize,
    /// The shares of the reasoning that are kept.
    pub cuts: Vec<f64>,
    pub cue: String,
    /// Each is compared with no edit.
    pub edits: Vec<PushSettings>,
}

impl Default for AnswerLensSettings {
    fn default() -> Self {
        Self {
            sequences: 32,
            cuts: vec![0.0, 0.25, 0.5, 0.75, 1.0],
            cue: "\nFinal answer:".into(),
            edits: Vec::new(),
        }
    }
}

choice!(
    /// What is put in a site's place.
    Replacement: Clean, Zero, Mean
);
choice!(
    /// What a patching map has a cell for, in each loop.
    Grain: Layer, Position, Head
);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PatchSettings {
    pub name: Option<String>,
    /// A site's name, without its layer.
    pub site: String,
    pub with: Replacement,
    /// Copies the clean prompt's own value from this loop, and not into the corrupted prompt.
    pub from_loop: Option<Loop>,
    pub by: Grain,
    /// Whether to try a random change of the same size beside each patch.
    pub control: bool,
    /// Leaves the chat template out, whatever the study's other prompts have.
    pub raw: bool,
    pub cases: Vec<PatchCase>,
}

impl Default for PatchSettings {
    fn default() -> Self {
        Self {
            name: None,
            site: "resid".into(),
            with: Replacement::Clean,
            from_loop: None,
            by: Grain::Layer,
            control: true,
            raw: false,
            cases: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PatchCase {
    pub clean: String,
    pub corrupted: Option<String>,
    /// What should follow the clean prompt, and what it is set against.
    pub answer: String,
    pub foil: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LabelProbeSettings {
    /// Columns of the prompts or of `file`, or else `bank` or `correct`.
    pub labels: Vec<String>,
    /// A table with a row per question id.
    pub file: Option<String>,
    pub l2: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SecondOpinionSettings {
    /// Other loop counts of the study's model.
    pub loops: Vec<usize>,
    pub models: Vec<ModelSettings>,
    /// Whether to run the study's model unlooped too.
    pub control: bool,
}

impl Default for SecondOpinionSettings {
    fn default() -> Self {
        Self { loops: Vec::new(), models: Vec::new(), control: true }
    }
}
