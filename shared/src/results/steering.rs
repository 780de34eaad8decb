//! Steering vectors, sweeps over their strength, and how a push fades through later loops.

use serde::{Deserialize, Serialize};

use crate::{
    site::{Loop, Site},
    stats::{self, Estimate},
};

/// A list of [`ConceptVectors`].
pub const VECTORS: &str = "vectors/results.json";
/// A list of [`Sweep`].
pub const SWEEPS: &str = "steering/results.json";

/// The strengths between which the original study quotes its effects.
pub const USUAL_SPAN: [f64; 2] = [-0.2, 0.2];

/// A vector's `.npy` file. A `.json` of the same name holds its [`VectorNote`].
pub fn vector_path(concept: &str, site: Site) -> String {
    format!("vectors/{concept}/{site}.npy")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VectorNote {
    pub site: Site,
    /// The mean norm of the tokens that the vector was taken from.
    pub norm: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ConceptVectors {
    pub concept: String,
    pub pairs: usize,
    /// Words that are not single tokens.
    pub split_words: Vec<String>,
    pub depths: Vec<DepthVectors>,
}

/// Lists run over loops.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DepthVectors {
    pub depth: usize,
    pub vector_norms: Vec<f64>,
    pub state_norms: Vec<f64>,
    pub cosines: Vec<Vec<f64>>,
}

/// One concept at one depth. `p` is the next token's probability mass on the concept's first list
/// over its mass on both, averaged over prompts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sweep {
    pub concept: String,
    pub depth: usize,
    pub prompts: usize,
    pub baseline_p: Option<Estimate>,
    /// Per loop, on leaving after it.
    pub baseline_at_exit: Vec<Estimate>,
    /// Nats per token of a neutral text.
    pub baseline_nll: Option<f64>,
    pub points: Vec<SweepPoint>,
    /// Each injection's [`Self::net_change`] over [`Self::usual_span`], paired by prompt.
    #[serde(default)]
    pub effects: Vec<(Option<Loop>, Estimate)>,
    #[serde(default)]
    pub crossings: Vec<Crossing>,
    pub decay: Vec<Decay>,
    pub samples: Vec<Sample>,
    /// The (position, loop) pairs that the core ran for the baseline and the points.
    pub core_rows: usize,
    /// What that would be if every point ran every loop.
    pub unshared_rows: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SweepPoint {
    /// None for every loop, each with its own vector.
    pub inject: Option<Loop>,
    pub alpha: f64,
    /// Whether the push is alpha times the vector itself, and not times the mean norm.
    pub is_raw: bool,
    pub p: Estimate,
    /// On leaving right after the pushed loop.
    pub p_at_exit: Option<Estimate>,
    pub nll: Option<f64>,
    /// `p` under each random direction of the same norm.
    pub random: Vec<f64>,
    /// `p` under a vector from shuffled labels.
    pub shuffled: Option<f64>,
    /// `p_at_exit` under each random direction.
    #[serde(default)]
    pub random_at_exit: Vec<f64>,
    /// `nll` under the first random direction.
    pub random_nll: Option<f64>,
}

/// One loop's vector, pushed in another loop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Crossing {
    pub from: Loop,
    pub inject: Loop,
    pub alpha: f64,
    pub is_raw: bool,
    pub p: Estimate,
}

impl Sweep {
    pub fn point(&self, inject: Option<Loop>, alpha: f64, is_raw: bool) -> Option<&SweepPoint> {
        let is_it = |p: &&SweepPoint| {
            (p.inject, p.is_raw) == (inject, is_raw) && (p.alpha - alpha).abs() < 1e-6
        };
        self.points.iter().find(is_it)
    }

    /// The change in `p` from one strength to another, less its mean for the random directions.
    pub fn net_change(&self, inject: Option<Loop>, [low, high]: [f64; 2]) -> Option<f64> {
        let net = |alpha: f64| match self.point(inject, alpha, false) {
            _ if alpha == 0.0 => Some(0.0),
            point => point.and_then(|point| Some(point.p.value - stats::mean(&point.random)?)),
        };
        Some(net(high)? - net(low)?)
    }

    /// The net change over the usual span. An import knows no single prompts, so it has no interval.
    pub fn effect(&self, inject: Option<Loop>) -> Option<Estimate> {
        let paired = self.effects.iter().find(|(own, _)| *own == inject).map(|(_, effect)| *effect);
        paired.or(self.net_change(inject, self.usual_span()?).map(Estimate::exact))
    }

    /// Each injection that was swept: single loops in order, then all.
    pub fn injections(&self) -> Vec<Option<Loop>> {
        let mut all: Vec<_> = self.points.iter().map(|point| point.inject).collect();
        all.sort_by_key(|inject| (inject.is_none(), *inject));
        all.dedup();
        all
    }

    /// The strengths between which effects are quoted: those nearest to -0.2 and 0.2, or 0 for a
    /// sign that was not swept.
    pub fn usual_span(&self) -> Option<[f64; 2]> {
        let span = USUAL_SPAN.map(|usual| {
            let alphas = self.points.iter().filter(|point| !point.is_raw).map(|point| point.alpha);
            let alike = alphas.filter(|alpha| alpha * usual > 0.0);
            alike.min_by(|a, b| (a - usual).abs().total_cmp(&(b - usual).abs())).unwrap_or(0.0)
        });
        (span != [0.0; 2]).then_some(span)
    }
}

pub fn injection_name(inject: Option<Loop>) -> String {
    inject.map_or("all loops".into(), |only| format!("loop {only}"))
}

/// The difference d, steered minus clean, after one push. Means are over tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decay {
    pub inject: Loop,
    pub is_random: bool,
    /// How many random directions each interval is the band of. With none, intervals resample prompts.
    #[serde(default)]
    pub directions: usize,
    pub steps: Vec<DecayStep>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DecayStep {
    pub in_loop: Loop,
    /// At the loop's output, or else at the depth that was pushed.
    pub at_end: bool,
    /// ‖d‖ over the push's norm.
    pub norm: Option<Estimate>,
    /// ‖d‖ over the clean state's norm.
    pub of_state: Option<Estimate>,
    /// d along the direction that was pushed, over the push's norm.
    pub along_push: Option<Estimate>,
    /// d along this loop's own steering vector, or at the end along the readout direction.
    pub along_concept: Option<Estimate>,
}

/// A greedy continuation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub prompt: String,
    pub alpha: f64,
    pub text: String,
}
