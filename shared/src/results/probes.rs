//! Loop probes.

use serde::{Deserialize, Serialize};

use crate::{site::Site, stats::Estimate};

/// A list of [`SiteProbe`].
pub const RESULTS: &str = "probes/results.json";

pub fn weights_path(site: Site) -> String {
    format!("probes/{site}.safetensors")
}

/// Accuracies are shares of the held-out activations, and intervals resample sequences.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProbeResult {
    pub test_accuracy: f64,
    pub test_interval: Option<[f64; 2]>,
    pub train_accuracy: f64,
    pub balanced_accuracy: f64,
    /// The accuracy of always guessing the commonest class.
    pub chance: f64,
    #[serde(flatten)]
    pub controls: Option<Controls>,
    /// Per loop.
    pub recall: Vec<Estimate>,
    /// Counts: a row per true loop, a column per predicted loop.
    pub confusion: Vec<Vec<u64>>,
    pub test_tokens: usize,
    /// None for a probe that was imported.
    #[serde(flatten)]
    pub training: Option<Training>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Training {
    pub train_tokens: usize,
    pub train_sequences: usize,
    pub test_sequences: usize,
    /// Position 0 and shared openings.
    pub left_out_tokens: usize,
    pub l2: f64,
    #[serde(flatten)]
    pub convergence: Solved,
}

/// How the solver ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Solved {
    pub converged: bool,
    pub iterations: usize,
    pub objective: f64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Controls {
    /// A probe that sees only log ‖h‖.
    pub norm_only_accuracy: f64,
    pub norm_only_interval: Option<[f64; 2]>,
    /// A probe trained on shuffled labels and tested on the true ones.
    pub shuffled_accuracy: Option<f64>,
    pub shuffled_interval: Option<[f64; 2]>,
    /// For a label other than the loop: readers that see only the position, or only the token.
    pub position_only: Option<Estimate>,
    pub token_only: Option<Estimate>,
    pub controls_converged: bool,
}

impl ProbeResult {
    pub fn accuracy(&self) -> Estimate {
        Estimate { value: self.test_accuracy, interval: self.test_interval }
    }

    pub fn norm_only(&self) -> Option<Estimate> {
        let controls = self.controls.as_ref()?;
        Some(Estimate { value: controls.norm_only_accuracy, interval: controls.norm_only_interval })
    }

    pub fn shuffled(&self) -> Option<Estimate> {
        let controls = self.controls.as_ref()?;
        Some(Estimate { value: controls.shuffled_accuracy?, interval: controls.shuffled_interval })
    }

    /// What it was tested on.
    pub fn sample(&self) -> String {
        let sequences = self
            .training
            .as_ref()
            .map(|training| format!(" of {} sequences", training.test_sequences));
        format!("{} held-out tokens{}", self.test_tokens, sequences.unwrap_or_default())
    }

    /// Whether the probe and its controls were all solved to convergence.
    pub fn converged(&self) -> bool {
        self.training.as_ref().is_none_or(|t| t.convergence.converged)
            && self.controls.as_ref().is_none_or(|c| c.controls_converged)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteProbe {
    pub site: Site,
    #[serde(flatten)]
    pub probe: ProbeResult,
    /// For each cell of the confusion matrix, some of its tokens.
    pub examples: Vec<Vec<Vec<TokenInContext>>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenInContext {
    pub seq_id: usize,
    pub pos: usize,
    pub before: String,
    pub token: String,
    pub after: String,
}
