//! Steps between loops, the likeness of all layer passes, and a token's path.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    results::{
        dynamics::{Convergence, LoopStep, TokenPath},
        lens::visible,
    },
    stats::Estimate,
};

use super::{choice, panel, sample, with_bars};
use crate::{
    charts::{Axis, Heatmap, Plot, Series, Unit, figure},
    run::Run,
};

pub fn show(result: Arc<Convergence>) -> AnyView {
    let own = Run::get()
        .manifest
        .with_untracked(|manifest| manifest.as_ref().map_or(0, |m| m.model.geometry.loops));
    let (tokens, token) =
        choice("Path of", "path", result.paths.iter().map(|path| visible(&path.token)).collect());
    let own_steps = result.clone();
    let charts = panel(Vec::new(), move || {
        steps(&own_steps, own).into_iter().flatten().chain([similarity(&own_steps)]).collect()
    });
    (charts, panel(vec![tokens], move || vec![result.paths.get(token.get()).and_then(path)]))
        .into_any()
}

pub fn reading(result: &Convergence) -> Option<String> {
    let (first, last) = (result.steps.first()?.size.value, result.steps.last()?.size.value);
    Some(format!(
        "Loop 2 moves the state by {first:.2} of its norm, and loop {} by {last:.2}.",
        result.steps.len() + 1
    ))
}

fn steps(result: &Convergence, own: usize) -> Option<Vec<Option<AnyView>>> {
    let (last, loops) = (result.steps.last()?, result.steps.len() + 1);
    let series = |name: &str, pick: fn(&LoopStep) -> Option<Estimate>| {
        Series::new(name, result.steps.iter().filter_map(pick))
    };
    let chart = |title: &str, reading: String, y: &str, series| {
        let x = Axis::Names(
            format!("loop (the model runs {own})"),
            (2..=loops).map(|n| n.to_string()).collect(),
        );
        Some(figure(
            title,
            reading,
            with_bars(result.extent),
            Plot { x, y: Axis::new(y, Unit::Number), series },
        ))
    };
    let control = last
        .other_cosine
        .map(|other| format!(", and {:.3} with another token's", other.value))
        .unwrap_or_default();
    Some(vec![
        chart(
            "Step size",
            reading(result)?,
            "step, over the state's norm",
            vec![series("from the loop before", |step| Some(step.size))],
        ),
        chart(
            "Cosine between loops",
            format!(
                "Loop {loops}'s state has a cosine of {:.3} with the one before{control}.",
                last.cosine.value
            ),
            "cosine with the loop before",
            vec![
                series("same token", |step| Some(step.cosine)),
                series("another token", |step| step.other_cosine).control("6 3"),
            ],
        ),
        chart(
            "KL between loops",
            format!(
                "The output moves by {:.3} nats in loop 2, and by {:.3} in loop {loops}.",
                result.steps[0].kl.value, last.kl.value
            ),
            "nats",
            vec![series("from the loop before", |step| Some(step.kl))],
        ),
    ])
}

fn similarity(result: &Convergence) -> Option<AnyView> {
    let lowest = result.similarity.iter().flatten().copied().min_by(f64::total_cmp)?;
    let side = (
        "resid.K@loop",
        result.passes.iter().map(|site| site.to_string().replace("resid.", "")).collect(),
    );
    let control = result
        .between_tokens
        .map(|cosine| format!(" Two different tokens have {cosine:.2}."))
        .unwrap_or_default();
    let chart = Heatmap {
        neutral: lowest.max(0.0),
        ..Heatmap::new(Clone::clone(&side), side, result.similarity.clone(), "cosine")
    };
    let reading =
        format!("A token's two least alike passes have a cosine of {lowest:.2}.{control}");
    Some(figure("Similarity of all passes", reading, sample(result.extent), chart))
}

fn path(TokenPath { token, points }: &TokenPath) -> Option<AnyView> {
    let through = |points: &[[f32; 2]]| {
        (
            Vec::from_iter(points.iter().map(|p| f64::from(p[0]))),
            Vec::from_iter(points.iter().map(|p| Estimate::exact(p[1].into()))),
        )
    };
    let dot = |index: usize| {
        let (x, y) = through(&points[index..=index]);
        Series::of_loop(index, y).at(x).dots()
    };
    let (x, y) = through(points);
    let series = (0..points.len().min(8))
        .map(dot)
        .chain([Series::new("path", y).at(x).control("none")])
        .collect();
    let length =
        |from: usize| Some(shared::vector::distance(points.get(from)?, points.get(from + 1)?));
    let reading = format!(
        "In this plane, the first step of “{}” is {:.2} long and its last {:.2}.",
        visible(token),
        length(0)?,
        length(points.len() - 2)?
    );
    let plot = Plot {
        x: Axis::new("first component", Unit::Number),
        y: Axis::new("second component", Unit::Number),
        series,
    };
    Some(figure("A token's path", reading, format!("PCA of its {} states.", points.len()), plot))
}
