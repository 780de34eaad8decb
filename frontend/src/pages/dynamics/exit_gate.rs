//! Where the gate would leave at each threshold, and what that costs.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    exit_gate,
    results::{
        dynamics::{ExitGate, GatedToken, Threshold},
        lens::visible,
    },
    stats::Estimate,
};

use super::{panel, with_bars};
use crate::{
    charts::{Axis, Plot, Series, Unit, figure, loop_colour, percent},
    controls::slider,
    link::Link,
};

const USUAL: f32 = 0.5;

pub fn show(result: Arc<ExitGate>) -> AnyView {
    let (asked, own) = (Link::get().parsed::<f32>("threshold"), result.clone());
    let threshold = move || asked.get().unwrap_or(USUAL);
    let charts = panel(
        vec![slider("Exit threshold", "threshold", 0.0..=1.0, 0.05, USUAL.into())],
        move || charts(&own, threshold()).unwrap_or_default(),
    );
    let swatch = |index: usize| view! { <span class="swatch" style:background=loop_colour(index) />{format!("loop {} ", index + 1)} };
    let legend = (0..result.distribution.len()).map(swatch).collect_view();
    let text = move |tokens: &Vec<GatedToken>| view! { <p class="gated">{tokens.iter().map(|each| token(each, threshold())).collect_view()}</p> };
    view! {
        {charts}
        <p class="note">"Every loop still runs. Tokens by the loop that predicts the next one: "{legend}</p>
        {move || result.texts.iter().map(text).collect_view()}
    }
    .into_any()
}

fn token(GatedToken { token, exit_pdf, .. }: &GatedToken, threshold: f32) -> AnyView {
    let (exit, shares) = (
        exit_gate::exit(exit_pdf, threshold),
        Vec::from_iter(exit_pdf.iter().map(|&share| percent(share.into()))),
    );
    let tip = format!("loop {}, of {}", exit + 1, shares.join(", "));
    view! { <span class="token" title=tip style:border-color=loop_colour(exit)>{visible(token)}</span> }.into_any()
}

fn charts(result: &ExitGate, threshold: f32) -> Option<Vec<Option<AnyView>>> {
    let distance = |each: &&Threshold| (each.threshold - threshold).abs();
    let chosen = result.thresholds.iter().min_by(|a, b| distance(a).total_cmp(&distance(b)))?;
    let curve = |name: &str, over: &[Threshold], pick: &dyn Fn(&Threshold) -> Option<Estimate>| {
        Series::new(name, over.iter().filter_map(pick))
            .at(over.iter().map(|each| each.mean_loops.value))
    };
    let trade = |title: &str,
                 y: Axis,
                 reading: String,
                 own: fn(&Threshold) -> Option<Estimate>,
                 random: fn(&Threshold) -> Option<f64>| {
        let series = vec![
            curve(&format!("threshold {}", chosen.threshold), std::slice::from_ref(chosen), &own)
                .dots(),
            curve("by the gate", &result.thresholds, &own).without_points(),
            curve("at random", &result.thresholds, &|each| random(each).map(Estimate::exact))
                .without_points()
                .control("6 3"),
        ];
        let reading = format!(
            "At {}, tokens leave after {:.2} loops and {reading}.",
            chosen.threshold, chosen.mean_loops.value
        );
        figure(
            title,
            reading,
            with_bars(result.extent),
            Plot { x: Axis::new("mean loops", Unit::Number), y, series },
        )
    };

    let (likeliest, share) =
        (1..).zip(&result.distribution).max_by(|a, b| a.1.value.total_cmp(&b.1.value))?;
    let series = vec![Series::new("mean over tokens", result.distribution.iter().copied())];
    let plot = Plot {
        x: Axis::loops(result.distribution.len()),
        y: Axis::new("probability of leaving", Unit::Share),
        series,
    };
    let agreement = format!(
        "{} agree with the last, against {} at random",
        percent(chosen.agreement.value),
        percent(chosen.random_agreement)
    );
    Some(vec![
        Some(figure(
            "Exit distribution",
            format!("The likeliest exit is after loop {likeliest}, at {}.", share.percent()),
            with_bars(result.extent),
            plot,
        )),
        Some(trade(
            "Agreement against loops",
            Axis::new("agrees with the last loop", Unit::Share),
            agreement,
            |t| Some(t.agreement),
            |t| Some(t.random_agreement),
        )),
        chosen.nll.zip(chosen.random_nll).map(|(nll, random)| {
            let reading = format!("have an NLL of {:.2}, against {random:.2} at random", nll.value);
            trade(
                "Loss against loops",
                Axis::new("nats per token", Unit::Number),
                reading,
                |t| t.nll,
                |t| t.random_nll,
            )
        }),
    ])
}
