//! Steering: the effect of each concept's vector over its random band, its damage and its decay.

mod decay;
mod sweep;

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    manifest::Stage,
    results::steering::{ConceptVectors, DepthVectors, SWEEPS, Sweep, VECTORS, injection_name},
    site::Loop,
    stats::BAND,
};

use super::{card, heading};
use crate::{
    charts::{Matrix, figure},
    controls::{checkbox, select, table},
    link::Link,
    run::{Run, notice},
};

pub fn page() -> AnyView {
    let lede = "A concept's vector is added to the residual in one loop, or in all. Its effect is the share of \
                the next token's probability that goes to the concept's first word list rather than its second.";
    view! { {heading("Steering", lede)}{Run::get().result(Stage::Steering, SWEEPS, results)} }
        .into_any()
}

pub fn headline(run: Run) -> AnyView {
    run.file(
        SWEEPS,
        || ().into_any(),
        |sweeps: Arc<Vec<Sweep>>| {
            let of_sweep = |sweep: &Sweep| {
                sweep::reading(sweep).map(|(effect, reading)| {
                    card("steering", "Steering", format!("{effect:+.2}"), reading)
                })
            };
            sweeps.iter().find_map(of_sweep).into_any()
        },
    )
}

fn results(sweeps: Arc<Vec<Sweep>>) -> AnyView {
    let link = Link::get();
    let (chosen, raw, from) =
        (link.watch("sweep"), link.watch("raw"), link.parsed::<usize>("pushed"));
    let name = |sweep: &Sweep| format!("{} at resid.{}", sweep.concept, sweep.depth);
    let options = sweeps.iter().map(|sweep| (name(sweep), name(sweep))).collect();
    let loops = sweeps
        .iter()
        .flat_map(|sweep| &sweep.decay)
        .map(|decay| decay.inject.index() + 1)
        .max()
        .unwrap_or(1);
    // The last loop comes first, as the default.
    let mut injections =
        sweeps.iter().map(Sweep::injections).max_by_key(Vec::len).unwrap_or_default();
    injections.sort_by_key(|&inject| std::cmp::Reverse(inject));
    let injection_options =
        injections.iter().map(|&inject| (injection_name(inject), injection_name(inject))).collect();
    let controls = link.watch("controls");
    let shown = move || {
        let controlled =
            injections.iter().find(|&&inject| Some(injection_name(inject)) == controls.get());
        let controlled = controlled.or(injections.first()).copied().flatten();
        let sweep =
            sweeps.iter().find(|sweep| Some(name(sweep)) == chosen.get()).or(sweeps.first())?;
        Some(one(
            sweep,
            raw.get().is_some(),
            controlled,
            Loop::from_index(from.get().unwrap_or(1).saturating_sub(1)),
        ))
    };
    view! {
        <div class="controls">
            {select("Concept and depth", "sweep", options)}
            {select("Controls of", "controls", injection_options)}
            {select("Decay from loop", "pushed", (1..=loops).map(|n| (n.to_string(), n.to_string())).collect())}
            {checkbox("Raw multiples of the vector", "raw")}
        </div>
        {shown}
    }
    .into_any()
}

fn one(sweep: &Sweep, is_raw: bool, controlled: Option<Loop>, decay_from: Loop) -> AnyView {
    let points: Vec<_> = sweep.points.iter().filter(|point| point.is_raw == is_raw).collect();
    let mut charts = if points.is_empty() {
        vec![notice("This concept has no sweep of this kind.")]
    } else {
        sweep::charts(sweep, &points, controlled)
    };
    let decays: Vec<_> = sweep.decay.iter().filter(|decay| decay.inject == decay_from).collect();
    charts.extend(decay::charts(&decays, sweep.prompts));
    let (concept, depth) = (sweep.concept.clone(), sweep.depth);
    let vectors = Run::get().file(
        VECTORS,
        || ().into_any(),
        move |all: Arc<Vec<ConceptVectors>>| {
            let own = all.iter().find(|vectors| vectors.concept == concept);
            own.and_then(|own| cosines(own, own.depths.iter().find(|each| each.depth == depth)?))
                .into_any()
        },
    );
    let samples = sweep.samples.iter().map(|s| {
        vec![
            if s.alpha == 0.0 { "unsteered".into() } else { format!("{:+}", s.alpha) },
            format!("{} ▸{}", s.prompt, s.text),
        ]
    });
    view! {
        <div class="figures">{charts}</div>
        <h2>"Vectors"</h2>
        <div class="figures small">{vectors}</div>
        {sweep::crossings(sweep)}
        {(!sweep.samples.is_empty()).then(|| view! { <h2>"Steered text"</h2>{table(&["alpha", "greedy continuation"], samples.collect())} })}
    }
    .into_any()
}

fn about_random(directions: usize) -> String {
    match directions {
        0 => String::new(),
        1 => "The control is one random direction.".into(),
        BAND.. => format!("The band holds 95% of {directions} random directions."),
        _ => format!("The control is the median of {directions} random directions."),
    }
}

fn cosines(concept: &ConceptVectors, vectors: &DepthVectors) -> Option<AnyView> {
    let lowest = vectors.cosines.iter().flatten().copied().min_by(f64::total_cmp)?;
    let split = (!concept.split_words.is_empty())
        .then(|| format!(" Not single tokens: {}.", concept.split_words.join(", ")));
    let loops = Vec::from_iter((1..=vectors.cosines.len()).map(|n| n.to_string()));
    let matrix = Matrix::of_values(
        ("loop", loops.clone()),
        ("loop", loops),
        vectors.cosines.clone(),
        0.0,
        "cosine",
    );
    Some(figure(
        "Cosines between loops",
        format!("The lowest cosine between two loops is {lowest:.2}."),
        format!("{} pairs.{}", concept.pairs, split.unwrap_or_default()),
        matrix,
    ))
}
