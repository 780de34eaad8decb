//! What happens between loops, in the terminal. The viewer has the rest.

use anyhow::Result;
use serde::Serialize;
use shared::{
    manifest::Stage,
    results::dynamics::{
        AnswerLens, Attention, Convergence, ExitGate, LabelProbe, Opinion, PatchMap, path,
    },
    stats::{Estimate, percent},
};
use studies::folder::RunFolder;

use crate::terminal::{row, titled};

#[derive(Serialize)]
pub struct Dynamics {
    convergence: Option<Convergence>,
    exit_gate: Option<ExitGate>,
    attention: Option<Attention>,
    answer_lens: Option<AnswerLens>,
    patching: Option<Vec<PatchMap>>,
    label_probes: Option<Vec<LabelProbe>>,
    second_opinion: Option<Vec<Opinion>>,
}

impl Dynamics {
    pub fn read(run: &RunFolder) -> Result<Self> {
        Ok(Self {
            convergence: run.read_json(&path(Stage::Convergence))?,
            exit_gate: run.read_json(&path(Stage::ExitGate))?,
            attention: run.read_json(&path(Stage::Attention))?,
            answer_lens: run.read_json(&path(Stage::AnswerLens))?,
            patching: run.read_json(&path(Stage::Patching))?,
            label_probes: run.read_json(&path(Stage::LabelProbes))?,
            second_opinion: run.read_json(&path(Stage::SecondOpinion))?,
        })
    }

    pub fn print(&self) -> std::io::Result<()> {
        let plain = |estimate: Option<&Estimate>| estimate.map(Estimate::plain).unwrap_or_default();
        let fine = |estimate: Estimate| format!("{:.3}", estimate.value);

        let steps = (2..).zip(self.convergence.iter().flat_map(|result| &result.steps));
        let rows = steps.map(|(to, step)| {
            row![
                to,
                fine(step.size),
                fine(step.cosine),
                step.other_cosine.map(fine).unwrap_or_default(),
                fine(step.kl)
            ]
        });
        titled(
            "Convergence: each loop beside the one before",
            row!["loop", "step size", "cosine", "with another token", "KL"],
            rows,
        )?;

        let thresholds = self.exit_gate.iter().flat_map(|gate| gate.thresholds.iter().step_by(5));
        let rows = thresholds.map(|t| {
            row![
                t.threshold,
                t.mean_loops.plain(),
                t.agreement.percent(),
                percent(t.random_agreement),
                plain(t.nll.as_ref())
            ]
        });
        titled(
            "Exit gate",
            row!["threshold", "mean loops", "agrees with the last loop", "at random", "NLL"],
            rows,
        )?;

        let changes = self
            .attention
            .iter()
            .flat_map(|result| result.mean_change.iter().zip(&result.other_head));
        let rows =
            (2..).zip(changes).map(|(to, (own, other))| row![to, own.plain(), other.plain()]);
        titled(
            "Attention: total variation from the loop before",
            row!["loop", "same head", "another head"],
            rows,
        )?;

        let cuts = self.answer_lens.iter().flat_map(|lens| &lens.cuts);
        let rows = cuts
            .clone()
            .map(|cut| row![cut.share, plain(cut.margin.first()), plain(cut.margin.last())]);
        titled(
            "Answer lens: the gold answer's log-probability less another question's",
            row!["reasoning kept", "first loop", "last loop"],
            rows,
        )?;
        let rows = cuts.flat_map(|cut| {
            cut.edits.iter().map(|shift| {
                row![shift.edit, cut.share, shift.change.plain(), plain(shift.random.as_ref())]
            })
        });
        titled(
            "The gold answer's log-probability, edited minus unedited",
            row!["edit", "reasoning kept", "paired change", "random directions"],
            rows,
        )?;

        let rows = self
            .patching
            .iter()
            .flatten()
            .map(|map| row![map.name, map.reading().unwrap_or_default()]);
        titled("Patching", row!["map", "largest effect"], rows)?;

        // The loop is fixed beforehand, so that the test data chooses nothing.
        let in_last_loop = |probe: &LabelProbe| {
            let last = probe.loops.last()?;
            let shuffled = last.shuffled().map(|control| control.percent()).unwrap_or_default();
            Some(row![
                probe.label,
                probe.site,
                last.accuracy().percent(),
                shuffled,
                percent(last.chance)
            ])
        };
        titled(
            "Label probes, in the last loop",
            row!["label", "site", "held out", "shuffled", "chance"],
            self.label_probes.iter().flatten().filter_map(in_last_loop),
        )?;

        let opinions = self.second_opinion.as_deref().unwrap_or_default();
        let names = opinions.iter().map(|opinion| opinion.name.clone());
        titled(
            "Second opinion",
            [row!["figure"], names.collect()].concat(),
            Opinion::side_by_side(opinions),
        )
    }
}
