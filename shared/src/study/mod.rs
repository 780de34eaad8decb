//! A study: a model, a seed and a table per experiment. `docs/studies.md` describes each setting.

/// Declares a setting that is one of a few words. The first is the default.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident: $first:ident $(, $other:ident)*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
        #[derive(Display, EnumString, VariantNames)]
        #[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
        #[serde(rename_all = "lowercase")]
        #[strum(serialize_all = "lowercase")]
        pub enum $name {
            #[default]
            $first,
            $($other),*
        }
    };
}

mod dynamics;

use std::{collections::BTreeMap, str::FromStr};

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::{
    positions::{Interval, Positions},
    site::Site,
};
pub use dynamics::*;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Study {
    pub name: String,
    #[serde(default)]
    pub seed: u64,
    pub model: ModelSettings,
    #[serde(default)]
    pub chat: ChatSettings,
    /// Text to read as it stands. A study has this or `evals`.
    pub text: Option<TextSettings>,
    pub evals: Option<EvalSettings>,
    pub activations: Option<ActivationSettings>,
    pub probes: Option<ProbeSettings>,
    pub lens: Option<LensSettings>,
    pub steering: Option<SteeringSettings>,
    pub detection: Option<DetectionSettings>,
    pub convergence: Option<ConvergenceSettings>,
    pub exit_gate: Option<ExcerptSettings>,
    pub attention: Option<ExcerptSettings>,
    pub answer_lens: Option<AnswerLensSettings>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub patching: Vec<PatchSettings>,
    pub label_probes: Option<LabelProbeSettings>,
    pub second_opinion: Option<SecondOpinionSettings>,
    pub published: Option<Published>,
}

choice!(Device: Auto, Cpu, Cuda, Wgpu);
choice!(
    /// The precision of the cache, and the most that weights take. Sums are always f32.
    Dtype: Auto, F32, F16, Bf16
);
choice!(
    /// `auto` leaves `enable_thinking` undefined in the chat template.
    Thinking: Auto, On, Off
);
choice!(
    /// The precision of stored activations.
    Store: F16, F32
);

/// A set of sites. Each holds the one before.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[strum(ascii_case_insensitive)]
pub enum Tier {
    A,
    B,
    C,
    D,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    /// A hub id or a folder.
    pub id: String,
    pub revision: Option<String>,
    pub loops: Option<usize>,
    pub replay: Option<Interval>,
    pub replay_step: Option<f32>,
    #[serde(default)]
    pub device: Device,
    #[serde(default)]
    pub dtype: Dtype,
    pub cache_tokens: Option<usize>,
}

/// How a question becomes a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub struct ChatSettings {
    pub raw: bool,
    pub system: Option<String>,
    pub thinking: Thinking,
    pub prefill: Option<String>,
}

impl ChatSettings {
    pub fn raw() -> Self {
        Self { raw: true, ..Self::default() }
    }
}

/// Exactly one source of text.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TextSettings {
    Prompt(String),
    /// A file.
    Prompts(String),
    /// A run folder, whose token ids are replayed.
    From(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct EvalSettings {
    pub temperature: f32,
    pub top_p: f32,
    /// Replies per question and loop count.
    pub samples: usize,
    /// Loop counts to compare with the model's own.
    pub loops: Vec<usize>,
    pub python: PythonSettings,
    pub banks: Vec<BankSettings>,
    /// Each is applied to every question, and compared with no edit.
    pub edits: Vec<PushSettings>,
}

impl Default for EvalSettings {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_p: 1.0,
            samples: 1,
            loops: Vec::new(),
            python: PythonSettings::default(),
            banks: Vec::new(),
            edits: Vec::new(),
        }
    }
}

/// How generated code is run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PythonSettings {
    pub program: String,
    pub sandbox: bool,
    /// Of CPU time. The limit on wall time is three times this.
    pub seconds: u32,
    pub memory_mib: u32,
}

impl Default for PythonSettings {
    fn default() -> Self {
        Self { program: "python3".into(), sandbox: true, seconds: 10, memory_mib: 2048 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BankSettings {
    pub name: String,
    /// A built-in bank, `gsm8k`, `mbpp` or a file.
    pub source: String,
    /// A copy of GSM8K or MBPP, in place of the hub's.
    pub path: Option<String>,
    /// Only these questions, in this order.
    pub ids: Option<Vec<Id>>,
    /// Only this many questions, drawn with `seed`, or else with the study's.
    pub size: Option<usize>,
    pub seed: Option<u64>,
    pub system: Option<String>,
    pub max_tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, Display)]
#[serde(untagged, expecting = "a number or a name")]
pub enum Id {
    #[strum(to_string = "{0}")]
    Number(i64),
    #[strum(to_string = "{0}")]
    Name(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ActivationSettings {
    /// With no tier either, None records the residual at the start, quarter, three quarters and end of the core.
    pub sites: Option<Vec<String>>,
    /// A set of sites, recorded as well as `sites`.
    pub tier: Option<Tier>,
    pub positions: Positions,
    pub store: Store,
    /// Where each sequence is cut, prompt included.
    pub max_tokens: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProbeSettings {
    pub l2: f64,
    pub keep_prefix: bool,
    pub controls: bool,
}

impl Default for ProbeSettings {
    fn default() -> Self {
        Self { l2: 1e-3, keep_prefix: false, controls: true }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LensSettings {
    /// Candidates kept per readout.
    pub top: usize,
    /// How many sequences are also read after every layer of the core.
    pub layers_for: usize,
}

impl Default for LensSettings {
    fn default() -> Self {
        Self { top: 5, layers_for: 4 }
    }
}

/// A vector from a file, added at a site.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PushSettings {
    pub name: Option<String>,
    /// A `.npy` file. One from a run brings its own site and scale.
    pub vector: String,
    pub at: Option<Site>,
    pub alpha: f32,
    /// The push's length is alpha times this, or with none, times the vector's own.
    pub scale: Option<Scale>,
    /// Removes the direction instead.
    pub project_out: bool,
    pub positions: Positions,
    /// How many random directions an eval tries beside it.
    pub random: usize,
}

impl Default for PushSettings {
    fn default() -> Self {
        Self {
            name: None,
            vector: String::new(),
            at: None,
            alpha: 1.0,
            scale: None,
            project_out: false,
            positions: Positions::All,
            random: 20,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(rename_all = "lowercase", expecting = "expected \"token\" or a number")]
pub enum Scale {
    /// Each token's own norm.
    Token,
    #[serde(untagged)]
    Norm(f32),
}

impl FromStr for Scale {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "token" {
            Ok(Self::Token)
        } else {
            text.parse().map(Self::Norm).map_err(|_| "expected `token` or a number")
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SteeringSettings {
    /// The K of each `resid.K`. None is the middle of the core.
    pub depths: Option<Vec<usize>>,
    /// Multiples of the mean norm.
    pub alphas: Vec<f64>,
    /// Multiples of the vector itself.
    pub raw_alphas: Vec<f64>,
    pub random: usize,
    /// Only this many of each concept's contrast pairs.
    pub pairs: Option<usize>,
    /// Only this many of each concept's test prompts.
    pub prompts: Option<usize>,
    pub concepts: Vec<ConceptSettings>,
}

impl Default for SteeringSettings {
    fn default() -> Self {
        Self {
            depths: None,
            alphas: vec![-0.4, -0.2, -0.1, 0.1, 0.2, 0.4],
            raw_alphas: Vec::new(),
            random: 20,
            pairs: None,
            prompts: None,
            concepts: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ConceptSettings {
    /// A built-in concept or a file.
    pub source: String,
    /// Also a quarter and three quarters of the way through the core.
    #[serde(default)]
    pub quarters: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DetectionSettings {
    pub prompts: usize,
    pub max_tokens: usize,
    pub temperature: f32,
    pub top_p: f32,
    pub alpha: f64,
    /// Concepts of `[steering]`, each after its sign. They are pushed in the last loop.
    pub pushes: Vec<String>,
    pub l2: f64,
    /// Whether the model continues plain openings, in place of answering requests in a chat.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub openings: bool,
}

impl Default for DetectionSettings {
    fn default() -> Self {
        let pushes = ["-sentiment", "+sentiment", "+tense", "+category"].map(String::from).into();
        Self {
            prompts: 48,
            max_tokens: 60,
            temperature: 0.7,
            top_p: 0.9,
            alpha: 0.2,
            pushes,
            l2: 0.01,
            openings: false,
        }
    }
}

/// Someone's figures, to be shown beside a run's own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Published {
    pub credit: String,
    /// Where the study's text or method is not theirs.
    #[serde(default)]
    pub differences: Vec<String>,
    /// By the names that stages give their figures in `run.json`.
    pub figures: BTreeMap<String, f64>,
}
