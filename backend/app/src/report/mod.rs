//! A run's results, in the terminal.

mod dynamics;

use anyhow::Result;
use serde::Serialize;
use shared::{
    manifest::Manifest,
    results::{
        detection::{self, Detection},
        evals::{self, EvalSummary},
        lens::{self, LensSummary},
        probes::{self, ProbeResult, SiteProbe},
        steering::{self, Sweep, injection_name},
    },
    stats::{Estimate, percent},
};
use studies::folder::RunFolder;

use crate::terminal::{self, row, titled};

#[derive(Serialize)]
struct Report<'a> {
    run: &'a std::path::Path,
    manifest: &'a Manifest,
    evals: Option<EvalSummary>,
    probes: Option<Vec<SiteProbe>>,
    lens: Option<LensSummary>,
    steering: Option<Vec<Sweep>>,
    detection: Option<Detection>,
    #[serde(flatten)]
    dynamics: dynamics::Dynamics,
}

pub fn print(run: &RunFolder, json: bool) -> Result<()> {
    let report = Report {
        run: &run.root,
        manifest: &run.manifest,
        evals: run.read_json(evals::SUMMARY)?,
        probes: run.read_json(probes::RESULTS)?,
        lens: run.read_json(lens::SUMMARY)?,
        steering: run.read_json(steering::SWEEPS)?,
        detection: run.read_json(detection::RESULTS)?,
        dynamics: dynamics::Dynamics::read(run)?,
    };
    if json {
        return Ok(terminal::json(&report)?);
    }
    report.evals.iter().try_for_each(print_evals)?;
    print_probes(
        report.probes.iter().flatten().map(|probe| (probe.site.to_string(), &probe.probe)),
    )?;
    report.lens.iter().flat_map(|lens| lens.kinds.first()).try_for_each(print_lens)?;
    report.steering.iter().try_for_each(|sweeps| print_sweeps(sweeps))?;
    if let Some((_, reading)) =
        report.detection.as_ref().and_then(|detection| detection.reading(None))
    {
        terminal::line(format!("\nSteering detection\n{}", terminal::harmless(&reading)))?;
    }
    report.dynamics.print()?;
    print_published(&run.manifest)?;
    Ok(terminal::line(format!("\nThe run is in {}", run.root.display()))?)
}

fn print_evals(evals: &EvalSummary) -> std::io::Result<()> {
    let rows = evals.scores.iter().map(|s| {
        let accuracy = s.accuracy.map_or("not graded".into(), |accuracy| accuracy.percent());
        let note = if s.asserts_shown { "prompts showed the asserts" } else { "" };
        row![s.bank, s.loops, s.correct, s.wrong, s.cut_off_text(), s.ungraded, accuracy, note]
    });
    titled(
        "Replies, with 95% intervals",
        row!["bank", "loops", "correct", "wrong", "cut off", "ungraded", "accuracy"],
        rows,
    )?;
    let rows = evals.changes.iter().map(|c| {
        row![
            c.edit,
            c.bank,
            c.measure,
            c.change.plain(),
            c.random.map(|r| r.plain()).unwrap_or_default()
        ]
    });
    titled(
        "Edited minus unedited",
        row!["edit", "bank", "measure", "paired change", "random directions"],
        rows,
    )
}

pub fn print_probes<'a>(
    probes: impl IntoIterator<Item = (String, &'a ProbeResult)>,
) -> std::io::Result<()> {
    let control = |estimate: Option<Estimate>| estimate.map_or("not run".into(), |e| e.percent());
    let (mut title, mut rows) = (String::new(), Vec::new());
    for (site, probe) in probes {
        let [train, chance] = [probe.train_accuracy, probe.chance].map(percent);
        let (norm_only, shuffled) = (control(probe.norm_only()), control(probe.shuffled()));
        let warning = if probe.converged() { "" } else { "did not converge" };
        rows.push(row![
            site,
            probe.accuracy().percent(),
            train,
            norm_only,
            shuffled,
            chance,
            warning
        ]);
        title = format!("Loop probes on {}, with 95% intervals", probe.sample());
    }
    titled(&title, row!["site", "held out", "train", "norm only", "shuffled", "chance"], rows)
}

fn print_lens(all: &lens::KindSummary) -> std::io::Result<()> {
    let rows = (1..).zip(&all.loops).map(|(n, own)| {
        let kl = own.kl.map(|kl| format!("{:.3}", kl.value)).unwrap_or_default();
        row![n, own.accuracy.percent(), own.agreement.percent(), kl]
    });
    let title =
        format!("Lens on {} tokens of {} sequences, with 95% intervals", all.tokens, all.sequences);
    titled(
        &title,
        row!["loop", "predicts the actual token", "agrees with the last loop", "KL to it"],
        rows,
    )
}

fn print_sweeps(sweeps: &[Sweep]) -> std::io::Result<()> {
    let Some((first, [low, high])) =
        sweeps.iter().find_map(|sweep| Some((sweep, sweep.usual_span()?)))
    else {
        return Ok(());
    };
    let rows = sweeps.iter().filter_map(|sweep| {
        let effects = first.injections().into_iter().map(|inject| sweep.effect(inject));
        let cells: Vec<_> =
            effects.map(|effect| effect.map(|e| e.plain()).unwrap_or_default()).collect();
        let has_any = cells.iter().any(|cell| !cell.is_empty());
        has_any.then(|| [row![sweep.concept, format!("resid.{}", sweep.depth)], cells].concat())
    });
    let title = format!(
        "Steering from alpha {low} to {high}: the change in the first list's share, net of random directions"
    );
    let injections = first.injections().into_iter().map(injection_name).collect();
    titled(&title, [row!["concept", "site"], injections].concat(), rows)
}

fn print_published(manifest: &Manifest) -> std::io::Result<()> {
    let Some(published) = &manifest.study.published else { return Ok(()) };
    titled(
        &format!("Beside {}", published.credit),
        row!["figure", "published", "this run"],
        manifest.beside_published(),
    )?;
    let line = |difference| terminal::line(terminal::harmless(&format!("- {difference}")));
    published.differences.iter().try_for_each(line)
}
