//! What is left of a push in later loops.

use leptos::prelude::*;
use shared::{
    results::steering::{Decay, DecayStep},
    stats::Estimate,
};

use crate::charts::{Axis, Plot, Series, Unit, figure};

pub fn charts(decays: &[&Decay], prompts: usize) -> Vec<AnyView> {
    let Some(longest) = decays.iter().max_by_key(|decay| decay.steps.len()) else {
        return Vec::new();
    };
    let name =
        |step: &DecayStep| format!("{} {}", step.in_loop, if step.at_end { "end" } else { "mid" });
    let places: Vec<_> = longest.steps.iter().map(name).collect();
    let chart = |title: &str, y: &str, pick: fn(&DecayStep) -> Option<Estimate>| {
        let series = |decay: &&Decay| {
            let place = |step: &DecayStep| {
                Some((places.iter().position(|each| *each == name(step))? as f64, pick(step)?))
            };
            let (at, values): (Vec<_>, Vec<_>) = decay.steps.iter().filter_map(place).unzip();
            let (last, series) = (
                values.last()?.value,
                Series::new(if decay.is_random { "random push" } else { "concept push" }, values)
                    .at(at),
            );
            Some(if decay.is_random {
                let series =
                    if decay.directions > 0 { series.band() } else { series.control("none") };
                (format!("{last:.2} for a random one"), series)
            } else {
                (format!("{last:.2} for the concept's push"), series)
            })
        };
        let (ends, series): (Vec<_>, Vec<_>) = decays.iter().filter_map(series).unzip();
        let plot = Plot {
            x: Axis::Names("loop, at the pushed depth and at its end".into(), places.clone()),
            y: Axis::new(y, Unit::Number),
            series,
        };
        let sample = format!(
            "Steered minus clean, over the tokens of {prompts} prompts. Bars are 95% intervals. {}",
            super::about_random(decays.iter().map(|decay| decay.directions).sum())
        );
        (!ends.is_empty())
            .then(|| figure(title, format!("It ends at {}.", ends.join(", and ")), sample, plot))
    };
    let charts = [
        chart("Decay", "norm, over the push's", |step| step.norm),
        chart("Decay beside the state", "norm, over the state's", |step| step.of_state),
        chart("Decay along the push", "part, over the push's norm", |step| step.along_push),
        chart("Decay along the readout direction", "part, over the push's norm", |step| {
            step.along_concept.filter(|_| step.at_end)
        }),
    ];
    charts.into_iter().flatten().collect()
}
