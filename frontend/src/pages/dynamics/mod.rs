//! Dynamics: what happens between loops. Each stage that the run has is a section.

mod answer_lens;
mod attention;
mod convergence;
mod exit_gate;
mod label_probes;
mod patching;
mod second_opinion;

use std::sync::Arc;

use leptos::prelude::*;
use serde::de::DeserializeOwned;
use shared::{
    manifest::Stage,
    results::dynamics::{self, Convergence, Extent},
};

use super::{card, heading};
use crate::{
    charts::Side,
    controls::select,
    link::Link,
    run::{Run, notice},
};

pub fn page() -> AnyView {
    let lede = "Whether the loops settle, which of them does the work, and when the model could have stopped.";
    let sections = [
        section(Stage::Convergence, "Convergence", convergence::show),
        section(Stage::ExitGate, "Exit gate", exit_gate::show),
        section(Stage::AnswerLens, "Answer lens", answer_lens::show),
        section(Stage::Patching, "Patching", patching::show),
        section(Stage::Attention, "Attention", attention::show),
        section(Stage::LabelProbes, "Label probes", label_probes::show),
        section(Stage::SecondOpinion, "Second opinion", second_opinion::show),
    ];
    let is_empty = sections.iter().all(Option::is_none);
    let hint = is_empty.then(|| {
        notice("This run asks none of these questions. `looplens init` shows the tables that do.")
    });
    view! { {heading("Dynamics", lede)}{hint}{Vec::from(sections)} }.into_any()
}

pub fn headline(run: Run) -> AnyView {
    run.file(
        dynamics::path(Stage::Convergence),
        || ().into_any(),
        |result: Arc<Convergence>| {
            let figure = result.steps.last().map(|last| format!("{:.2}", last.size.value));
            figure
                .zip(convergence::reading(&result))
                .map(|(figure, reading)| card("dynamics", "Convergence", figure, reading))
                .into_any()
        },
    )
}

fn section<T: DeserializeOwned + Send + Sync + 'static>(
    stage: Stage,
    title: &'static str,
    show: fn(Arc<T>) -> AnyView,
) -> Option<AnyView> {
    let run = Run::get();
    run.manifest.with_untracked(|manifest| manifest.as_ref()?.stage(stage).map(drop))?;
    Some(view! { <h2>{title}</h2>{run.result(stage, dynamics::path(stage), show)} }.into_any())
}

/// Controls, and charts that are drawn again when those change.
fn panel(
    controls: Vec<AnyView>,
    charts: impl Fn() -> Vec<Option<AnyView>> + Send + Sync + 'static,
) -> AnyView {
    let charts: Box<dyn Fn() -> _ + Send + Sync> = Box::new(charts);
    view! { <div class="controls">{controls}</div><div class="figures">{move || charts()}</div> }
        .into_any()
}

/// A choice among some names, and the index of the chosen one.
fn choice(label: &'static str, key: &'static str, names: Vec<String>) -> (AnyView, Memo<usize>) {
    let (chosen, count) = (Link::get().parsed::<usize>(key), names.len());
    let options =
        names.into_iter().enumerate().map(|(index, name)| (index.to_string(), name)).collect();
    (
        select(label, key, options),
        Memo::new(move |_| chosen.get().filter(|&index| index < count).unwrap_or(0)),
    )
}

fn numbered(title: &'static str, numbers: impl IntoIterator<Item = usize>) -> Side {
    (title, numbers.into_iter().map(|number| number.to_string()).collect())
}

/// Each layer of each loop, from loop `first` on.
fn passes(first: usize, loops: usize, layers: &[usize]) -> Side {
    let of_loop = |in_loop| layers.iter().map(move |layer| format!("{layer}@{in_loop}"));
    ("layer@loop", (first..first + loops).flat_map(of_loop).collect())
}

fn sample(Extent { sequences, tokens }: Extent) -> String {
    format!("{tokens} tokens of {sequences} sequences.")
}

fn with_bars(extent: Extent) -> String {
    format!("{} Bars are 95% intervals.", sample(extent))
}
