//! What happens between loops. Intervals resample sequences, or a patching map's cases.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{lens::visible, probes::ProbeResult};
use crate::{manifest::Stage, site::Site, stats::Estimate, study::Grain};

/// The file of a stage that asks about dynamics.
pub fn path(stage: Stage) -> String {
    format!("{}/results.json", stage.folder())
}

/// One layer's attention in one text, as [loops, heads, queries, keys].
pub fn pattern_path(layer: usize) -> String {
    format!("{}/attn_probs.{layer}.npy", Stage::Attention.folder())
}

/// How much text a result is from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Extent {
    pub sequences: usize,
    pub tokens: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Convergence {
    pub extent: Extent,
    /// From loop 1 to loop 2, from 2 to 3, and so on.
    pub steps: Vec<LoopStep>,
    /// The residual after each layer of the core, in each of the model's own loops.
    pub passes: Vec<Site>,
    /// The mean cosine between each two passes of a token.
    pub similarity: Vec<Vec<f64>>,
    /// The control: the mean cosine between two tokens in one pass.
    pub between_tokens: Option<f64>,
    /// The first sequence's tokens.
    pub paths: Vec<TokenPath>,
}

/// Each measure is of a token's `loop_out` and the same token's one loop earlier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LoopStep {
    /// The distance, over the earlier state's norm.
    pub size: Estimate,
    pub cosine: Estimate,
    /// KL(this loop's output ‖ the earlier one's), in nats.
    pub kl: Estimate,
    /// The control: the cosine with another token's earlier state.
    pub other_cosine: Option<Estimate>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TokenPath {
    pub token: String,
    /// Per loop, along the first two principal components of this token's states.
    pub points: Vec<[f32; 2]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExitGate {
    pub extent: Extent,
    /// The mean probability of leaving after each loop.
    pub distribution: Vec<Estimate>,
    pub thresholds: Vec<Threshold>,
    /// Per sequence.
    pub texts: Vec<Vec<GatedToken>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GatedToken {
    /// The token at whose position the gate was read.
    pub token: String,
    pub gate_prob: Vec<f32>,
    pub exit_pdf: Vec<f32>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Threshold {
    pub threshold: f32,
    pub mean_loops: Estimate,
    /// With the last loop's top token.
    pub agreement: Estimate,
    pub nll: Option<Estimate>,
    /// The control: the same exits, dealt among the tokens at random.
    pub random_agreement: f64,
    pub random_nll: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnswerLens {
    pub questions: usize,
    /// How many of their replies ended with an answer.
    pub answered: usize,
    pub cuts: Vec<Cut>,
}

/// Log-probabilities of whole answers, per loop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cut {
    /// The share of the reasoning that was kept.
    pub share: f64,
    pub gold: Vec<Estimate>,
    /// Empty if no reply gave an answer.
    pub own: Vec<Estimate>,
    /// The control: another question's gold answer.
    pub other: Vec<Estimate>,
    /// `gold` less `other`, paired.
    pub margin: Vec<Estimate>,
    pub edits: Vec<AnswerShift>,
}

/// What an edit adds to the gold answer's log-probability after the last loop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AnswerShift {
    pub edit: String,
    pub change: Estimate,
    /// The median and the middle 95% under random directions.
    pub random: Option<Estimate>,
}

/// By loop, then layer, then column.
pub type Cells<T> = Vec<Vec<Vec<T>>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PatchMap {
    pub name: String,
    /// What was put where, and what was measured, in words.
    pub patch: String,
    pub measure: String,
    pub cases: usize,
    pub layers: Vec<usize>,
    pub by: Grain,
    /// The first case's tokens, or the heads, or one for the whole layer.
    pub columns: Vec<String>,
    pub unpatched: Estimate,
    /// The clean prompt's measure, if a corrupted one was patched.
    pub clean: Option<Estimate>,
    pub cells: Cells<Estimate>,
    /// The measure under a random change of each patch's size.
    pub control: Option<Cells<Estimate>>,
}

impl PatchMap {
    /// A sentence on the patch that moves the measure most, beside its control.
    pub fn reading(&self) -> Option<String> {
        let places = (0..self.cells.len()).flat_map(|a| {
            (0..self.layers.len())
                .flat_map(move |b| (0..self.columns.len()).map(move |c| (a, b, c)))
        });
        let cell = |cells: &Cells<Estimate>, (in_loop, row, column): (usize, usize, usize)| {
            cells.get(in_loop)?.get(row)?.get(column).copied()
        };
        let effect = |place| {
            cell(&self.cells, place).map_or(0.0, |cell| (cell.value - self.unpatched.value).abs())
        };
        let largest = places.clone().map(effect).max_by(f64::total_cmp)?;
        // Patches that restore the same state differ by rounding alone.
        let mut tied = places.filter(|&place| effect(place) >= 0.999 * largest);
        let place @ (in_loop, row, column) = tied.next()?;
        let subject = match tied.count() {
            0 => "The largest change".into(),
            others => format!("{} patches tie for the largest change. The first", others + 1),
        };
        let within = match self.by {
            Grain::Layer => String::new(),
            Grain::Position => format!(", position {column} ({})", visible(&self.columns[column])),
            Grain::Head => format!(", head {column}"),
        };
        let control = self.control.as_ref().and_then(|control| cell(control, place));
        Some(format!(
            "{subject} is in loop {}, layer {}{within}, where the {} goes from {:.2} to {}{}.",
            in_loop + 1,
            self.layers[row],
            self.measure,
            self.unpatched.value,
            cell(&self.cells, place)?.plain(),
            control
                .map(|control| format!("; a random change gives {:.2}", control.value))
                .unwrap_or_default()
        ))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attention {
    pub extent: Extent,
    pub layers: Vec<usize>,
    /// By loop, layer and head: the entropy in nats, and the share that goes to position 0.
    pub entropy: Cells<f64>,
    pub sink: Cells<f64>,
    /// From loop 2 on: the total variation from the same head one loop earlier.
    pub change: Cells<f64>,
    /// Its mean over layers and heads, and the control: the same from the layer's next head.
    pub mean_change: Vec<Estimate>,
    pub other_head: Vec<Estimate>,
    /// The text whose patterns are stored. Its last `queries` tokens attend.
    pub tokens: Vec<String>,
    pub queries: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LabelProbe {
    pub label: String,
    pub classes: Vec<String>,
    pub site: Site,
    /// Trained and tested in each loop.
    pub loops: Vec<ProbeResult>,
    /// Held-out accuracy: a row per loop trained in, a column per loop tested in.
    pub transfer: Vec<Vec<Estimate>>,
}

/// The same study on one model. The study's own comes first.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opinion {
    /// Its run is in `opinions/NAME`.
    pub name: String,
    pub model: String,
    pub figures: BTreeMap<String, f64>,
}

impl Opinion {
    /// A row for each figure that the first has: its name, and its value in each.
    pub fn side_by_side(opinions: &[Self]) -> impl Iterator<Item = Vec<String>> {
        opinions.iter().take(1).flat_map(|own| own.figures.keys()).map(|name| {
            let value = |opinion: &Self| {
                opinion.figures.get(name).map(|value| format!("{value:.3}")).unwrap_or_default()
            };
            [name.clone()].into_iter().chain(opinions.iter().map(value)).collect()
        })
    }
}
