//! The study's headline figures on each model, side by side.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{results::dynamics::Opinion, stats::Estimate};

use super::{choice, panel};
use crate::{
    charts::{Axis, Plot, Series, Unit, figure},
    controls::table,
};

pub fn show(opinions: Arc<Vec<Opinion>>) -> AnyView {
    let names: Vec<_> =
        opinions.iter().take(1).flat_map(|own| own.figures.keys().cloned()).collect();
    let header = Vec::from_iter(
        ["figure"].into_iter().chain(opinions.iter().map(|opinion| opinion.name.as_str())),
    );
    let (all, (figures, chosen)) = (
        table(&header, Opinion::side_by_side(&opinions).collect()),
        choice("Figure", "figure", names.clone()),
    );
    let models = table(
        &["run", "model"],
        opinions.iter().map(|opinion| vec![opinion.name.clone(), opinion.model.clone()]).collect(),
    );
    (
        panel(vec![figures], move || {
            vec![names.get(chosen.get()).and_then(|name| chart(&opinions, name))]
        }),
        models,
        all,
    )
        .into_any()
}

fn chart(opinions: &[Opinion], name: &str) -> Option<AnyView> {
    let (runs, values): (Vec<_>, Vec<f64>) = opinions
        .iter()
        .filter_map(|opinion| Some((opinion.name.clone(), opinion.figures.get(name)?)))
        .unzip();
    let reading = format!(
        "It is {:.3} in this run, and {:.3} in {}.",
        values.first()?,
        values.last()?,
        runs.last()?
    );
    let series = vec![Series::new(name, values.into_iter().map(Estimate::exact)).dots()];
    let plot =
        Plot { x: Axis::Names("run".into(), runs), y: Axis::new("value", Unit::Number), series };
    Some(figure(
        "Across models",
        reading,
        "Each is a whole run in `opinions`, whose own pages have the intervals.".into(),
        plot,
    ))
}
