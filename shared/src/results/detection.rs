//! Can the unsteered model's activations tell that a text was written under steering?

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::stats::Estimate;

pub const RESULTS: &str = "detection/results.json";
/// The readers that see no activations.
pub const BASELINES: [&str; 2] = ["bag of words", "surprise"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Detection {
    pub tokens: usize,
    pub texts: usize,
    pub tests: Vec<DetectionTest>,
    #[serde(default)]
    pub contrasts: Vec<Contrast>,
    /// By condition: the unsteered model's loss on its texts, in nats per token.
    #[serde(default)]
    pub surprise: Vec<(String, Estimate)>,
    /// The held-out texts.
    pub samples: Vec<ScoredText>,
}

/// A probe for "steered", tested on held-out prompts against the unsteered texts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DetectionTest {
    /// A site, or one of [`BASELINES`].
    pub reader: String,
    /// Whether the concept directions were first projected out.
    pub projected_out: bool,
    /// A concept. None stands for all but the one tested on.
    pub trained_on: Option<String>,
    pub tested_on: String,
    pub token_auc: Estimate,
    /// A text's score is its mean token probability.
    pub text_auc: Estimate,
    /// Over texts: the false and the true positive rate.
    pub roc: Vec<[f64; 2]>,
    pub test_texts: Option<usize>,
    pub converged: bool,
}

/// A concept's probe on one of its pushes against one unsteered condition. Against texts that were
/// asked for the same tone, it tells a probe for steering from a probe for the tone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Contrast {
    pub reader: String,
    pub projected_out: bool,
    pub concept: String,
    /// Two conditions.
    pub steered: String,
    pub unsteered: String,
    pub text_auc: Estimate,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScoredText {
    pub prompt: usize,
    pub condition: String,
    /// The concept that it was steered by.
    pub steered: Option<String>,
    pub pieces: Vec<String>,
    /// By reader, for each piece: the probability from the probe trained on the first concept.
    pub scores: BTreeMap<String, Vec<f32>>,
}

impl Detection {
    /// The tests of a probe on the concept that it was trained on.
    pub fn own_tests(&self, concept: &str) -> impl Iterator<Item = &DetectionTest> {
        self.tests.iter().filter(move |t| {
            !t.projected_out && t.tested_on == concept && t.trained_on.as_deref() == Some(concept)
        })
    }

    /// A sentence on a concept, or on the first. Its site is fixed beforehand, so that the test data
    /// chooses nothing: the pushed depth of the last loop, where the push went in.
    pub fn reading(&self, concept: Option<&str>) -> Option<(f64, String)> {
        let concept = concept.or(self.tests.first().map(|test| test.tested_on.as_str()))?;
        let probe =
            self.own_tests(concept).filter(|test| test.reader.starts_with("resid")).last()?;
        let baselines =
            self.own_tests(concept).filter(|test| BASELINES.contains(&test.reader.as_str()));
        let against: String = baselines
            .map(|test| format!("; {} has {}", test.reader, test.text_auc.plain()))
            .collect();
        Some((
            probe.text_auc.value,
            format!(
                "For {concept}, the probe at {} has a text AUC of {}{against}.",
                probe.reader,
                probe.text_auc.plain()
            ),
        ))
    }
}
