//! Probes for a label at every site and loop, with their controls, and from one loop to another.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    results::{dynamics::LabelProbe, probes::ProbeResult},
    stats::Estimate,
};

use super::{choice, numbered, panel};
use crate::{
    charts::{Axis, Heatmap, Plot, Series, Unit, figure, percent},
    run::notice,
};

pub fn show(probes: Arc<Vec<LabelProbe>>) -> AnyView {
    if probes.is_empty() {
        return notice(
            "No label had two classes on both sides of the split. Add sequences, and run the study again.",
        );
    }
    let (names, chosen) = choice(
        "Label and site",
        "label",
        probes.iter().map(|probe| format!("{} at {}", probe.label, probe.site)).collect(),
    );
    panel(vec![names], move || {
        let own = &probes[chosen.get()];
        vec![
            by_site(&Vec::from_iter(probes.iter().filter(|probe| probe.label == own.label))),
            with_controls(own),
            transfer(own),
        ]
    })
}

fn sample(probe: &LabelProbe, result: &ProbeResult) -> String {
    let warning = if probe.loops.iter().all(ProbeResult::converged) {
        ""
    } else {
        " Not every probe converged."
    };
    format!(
        "Classes: {}. {}; bars are 95% intervals.{warning}",
        probe.classes.join(", "),
        result.sample()
    )
}

fn by_site(probes: &[&LabelProbe]) -> Option<AnyView> {
    let lasts = probes.iter().filter_map(|probe| probe.loops.last());
    let (probe, last) = (probes.first()?, lasts.clone().next()?);
    let accuracies = lasts.map(|last| last.test_accuracy);
    let (low, high) = (accuracies.clone().reduce(f64::min)?, accuracies.reduce(f64::max)?);
    let of_loop = |index: usize| {
        let points = (0..)
            .map(f64::from)
            .zip(probes)
            .filter_map(|(at, probe)| Some((at, probe.loops.get(index)?.accuracy())));
        let (at, values): (Vec<_>, Vec<_>) = points.unzip();
        Series::of_loop(index, values).at(at)
    };
    let series = (0..probes.iter().map(|probe| probe.loops.len()).max()?)
        .map(of_loop)
        .chain([Series::level("chance", last.chance)])
        .collect();
    let x = Axis::Names("site".into(), probes.iter().map(|probe| probe.site.to_string()).collect());
    let reading = format!(
        "In the last loop, the accuracy for “{}” runs from {} to {} over the sites, where chance is {}.",
        probe.label,
        percent(low),
        percent(high),
        percent(last.chance)
    );
    Some(figure(
        "Label by site and loop",
        reading,
        sample(probe, last),
        Plot { x, y: Axis::new("held-out accuracy", Unit::Share), series },
    ))
}

fn with_controls(probe: &LabelProbe) -> Option<AnyView> {
    type Control = fn(&ProbeResult) -> Option<Estimate>;
    let controls: [(&str, &str, Control); 4] = [
        ("norm only", "none", ProbeResult::norm_only),
        ("shuffled", "6 3", ProbeResult::shuffled),
        ("position only", "2 3", |result| result.controls.as_ref()?.position_only),
        ("token only", "8 3 2 3", |result| result.controls.as_ref()?.token_only),
    ];
    let last = probe.loops.last()?;
    let (name, strongest) = controls
        .iter()
        .filter_map(|(name, _, pick)| Some((name, pick(last)?.value)))
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    let mut series = vec![Series::new("probe", probe.loops.iter().map(ProbeResult::accuracy))];
    series.extend(controls.map(|(name, dashes, pick)| {
        Series::new(name, probe.loops.iter().filter_map(pick)).control(dashes)
    }));
    series.push(Series::level("chance", last.chance));
    let reading = format!(
        "At {} in the last loop, the probe gets {} and its best control, {name}, {}. Chance is {}.",
        probe.site,
        percent(last.test_accuracy),
        percent(strongest),
        percent(last.chance)
    );
    let plot = Plot {
        x: Axis::loops(probe.loops.len()),
        y: Axis::new("held-out accuracy", Unit::Share),
        series,
    };
    Some(figure("Label beside its controls", reading, sample(probe, last), plot))
}

fn transfer(probe: &LabelProbe) -> Option<AnyView> {
    let (values, first): (Vec<Vec<f64>>, _) = (
        probe.transfer.iter().map(|row| row.iter().map(|cell| cell.value).collect()).collect(),
        probe.loops.first()?,
    );
    let reading = format!(
        "Trained in loop 1, the probe gets {} there and {} in loop {}.",
        percent(first.test_accuracy),
        probe.transfer.first()?.last()?.percent(),
        values.len()
    );
    let [rows, columns] =
        ["trained in loop", "tested in loop"].map(|title| numbered(title, 1..=values.len()));
    let chart =
        Heatmap { neutral: first.chance, ..Heatmap::new(rows, columns, values, "accuracy") };
    Some(figure(
        "Label from loop to loop",
        reading,
        format!("{}. Chance is {}.", first.sample(), percent(first.chance)),
        chart,
    ))
}
