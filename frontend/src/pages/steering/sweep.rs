//! A sweep's curves, beside the controls of one injection.

use leptos::prelude::*;
use shared::{
    results::steering::{Crossing, Sweep, SweepPoint, injection_name},
    site::Loop,
    stats::Estimate,
};

use crate::{
    charts::{Axis, Plot, Series, Unit, figure},
    controls::table,
};

/// The last loop's effect, and a sentence that sets it beside the first's.
pub fn reading(sweep: &Sweep) -> Option<(f64, String)> {
    let [low, high] = sweep.usual_span()?;
    let loops = sweep.injections().into_iter().flatten();
    let mut effects = loops.filter_map(|only| Some((sweep.effect(Some(only))?, only)));
    let (effect, only) = effects.next_back()?;
    let first =
        effects.next().map(|(effect, only)| format!(", and in loop {only} by {}", effect.plain()));
    Some((
        effect.value,
        format!(
            "From alpha {low} to {high}, net of random directions, {} moves in loop {only} by {}{}.",
            sweep.concept,
            effect.plain(),
            first.unwrap_or_default()
        ),
    ))
}

/// The points are all of one kind, and `controlled` is the injection whose controls are drawn.
pub fn charts(sweep: &Sweep, points: &[&SweepPoint], controlled: Option<Loop>) -> Vec<AnyView> {
    type Pick = fn(&SweepPoint) -> Option<Estimate>;
    let curve = |inject: Option<Loop>, pick: Pick, at_zero: Option<Estimate>| {
        let own = points.iter().filter(|p| p.inject == inject);
        let mut own: Vec<_> = own.filter_map(|p| Some((p.alpha, pick(p)?))).collect();
        own.first()?;
        own.extend(at_zero.map(|baseline| (0.0, baseline)));
        own.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (alphas, values): (Vec<_>, Vec<_>) = own.into_iter().unzip();
        let series = match inject {
            Some(only) => Series::of_loop(only.index(), values),
            None => Series::new(injection_name(None), values),
        };
        Some(series.at(alphas))
    };
    let curves = |pick: Pick, at_zero: &dyn Fn(Option<Loop>) -> Option<Estimate>| {
        let injections = sweep.injections().into_iter();
        Vec::from_iter(injections.filter_map(|inject| curve(inject, pick, at_zero(inject))))
    };
    let control = |name: &str, pick: Pick, at_zero: Option<Estimate>| {
        let at_zero = at_zero.map(|baseline| Estimate::exact(baseline.value));
        let name = format!("{name}, {}", injection_name(controlled));
        Some(curve(controlled, pick, at_zero)?.named(name))
    };
    let plot = |y: Axis, series| Plot { x: Axis::new("alpha", Unit::Number), y, series };
    let share = || Axis::new("share for the first list", Unit::Share);
    let peak = |pick: fn(&SweepPoint) -> Option<f64>| {
        let values = points.iter().filter_map(|p| Some((pick(p)?, p)));
        let (value, p) = values.max_by(|a, b| a.0.total_cmp(&b.0))?;
        Some(format!("{value:.2}, at alpha {} in {}", p.alpha, injection_name(p.inject)))
    };
    let directions = points.iter().filter(|p| p.inject == controlled).map(|p| p.random.len()).max();
    let sample = format!(
        "{} prompts; bars are 95% intervals. {}",
        sweep.prompts,
        super::about_random(directions.unwrap_or(0))
    );

    let reading = reading(sweep).filter(|_| !points[0].is_raw).map(|(_, reading)| reading);
    let reading = reading.unwrap_or(format!(
        "The share peaks at {}.",
        peak(|p| Some(p.p.value)).unwrap_or_default()
    ));
    let mut series = curves(|p| Some(p.p), &|_| sweep.baseline_p);
    series.extend(
        control("random", |p| Estimate::band(p.random.clone()), sweep.baseline_p).map(Series::band),
    );
    series.extend(
        control("shuffled", |p| p.shuffled.map(Estimate::exact), sweep.baseline_p)
            .map(|s| s.control("6 3")),
    );
    let mut charts = vec![figure("Effect", reading, sample.clone(), plot(share(), series))];

    let unsteered = |inject: Option<Loop>| sweep.baseline_at_exit.get(inject?.index()).copied();
    let rises =
        points.iter().filter_map(|p| Some((p.p_at_exit?.value - unsteered(p.inject)?.value, p)));
    charts.extend(rises.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(rise, p)| {
        let reading = format!(
            "On leaving right after the pushed loop, the share rises most at alpha {} in {}: by {rise:.2} over that exit unsteered.",
            p.alpha,
            injection_name(p.inject)
        );
        let mut series = curves(|p| p.p_at_exit, &unsteered);
        let random = control("random", |p| Estimate::band(p.random_at_exit.clone()), unsteered(controlled));
        series.extend(random.map(Series::band));
        figure("Effect at the end of the pushed loop", reading, sample, plot(share(), series))
    }));

    charts.extend(peak(|p| p.nll).zip(sweep.baseline_nll).map(|(peak, baseline)| {
        let at_zero = Some(Estimate::exact(baseline));
        let mut series = curves(|p| p.nll.map(Estimate::exact), &|_| at_zero);
        series.extend(
            control("random", |p| p.random_nll.map(Estimate::exact), at_zero)
                .map(|s| s.control("none")),
        );
        series.push(Series::level("unsteered", baseline));
        let reading =
            format!("The loss on neutral text is {baseline:.2} unsteered, and at worst {peak}.");
        let sample = "One paragraph, and one random direction.".into();
        figure("Damage", reading, sample, plot(Axis::new("nats per token", Unit::Number), series))
    }));
    charts
}

/// Each loop's vector in other loops, beside those loops' own.
pub fn crossings(sweep: &Sweep) -> Option<AnyView> {
    let row = |&Crossing { from, inject, alpha, is_raw, p }: &Crossing| {
        let own = sweep.point(Some(inject), alpha, is_raw).map(|point| point.p.plain());
        let strength = format!("{alpha:+}{}", if is_raw { " × the vector" } else { "" });
        vec![from.to_string(), inject.to_string(), strength, p.plain(), own.unwrap_or_default()]
    };
    let header =
        ["vector of loop", "pushed in loop", "alpha", "share", "with that loop's own vector"];
    let rows: Vec<_> = sweep.crossings.iter().map(row).collect();
    (!rows.is_empty())
        .then(|| view! { <h2>"One loop's vector in another"</h2>{table(&header, rows)} }.into_any())
}
