//! What it costs to keep this model's activations.

use leptos::prelude::*;
use shared::{
    geometry::Geometry,
    stats::Estimate,
    study::{Store, Tier},
    tiers::{TierBudget, size_text},
};

use super::heading;
use crate::{
    charts::{Axis, Plot, Series, Unit, figure},
    controls::{input, table},
    link::Link,
    run::Run,
};

const DEFAULT_TOKENS: u64 = 1000;

pub fn page() -> AnyView {
    let model = Run::get().select(|manifest| Some(manifest.model.geometry.clone()));
    let tokens = Link::get().parsed::<u64>("tokens");
    view! {
        {heading("Storage", "What it takes to keep every activation of every loop, at 16 bits.")}
        <div class="controls">{input("Tokens", "tokens", "number", DEFAULT_TOKENS.to_string())}</div>
        {move || model.get().map(|model| budget(&model, tokens.get().unwrap_or(DEFAULT_TOKENS)))}
    }
    .into_any()
}

fn budget(model: &Geometry, tokens: u64) -> AnyView {
    let tiers = Tier::ALL.map(|tier| tier.budget(model, tokens, Store::F16));
    let kib = |bytes: u64| bytes as f64 / 1024.0;
    let row = |t: &TierBudget| {
        vec![
            t.name.to_string(),
            t.holds.clone(),
            kib(t.bytes_per_token).to_string(),
            size_text(t.bytes),
            kib(t.original_bytes_per_token).to_string(),
        ]
    };
    let series = |name: &str, pick: fn(&TierBudget) -> u64| {
        Series::new(name, tiers.iter().map(|tier| Estimate::exact(kib(pick(tier)))))
    };
    let plot = Plot {
        x: Axis::Names("tier".into(), Tier::ALL.map(|tier| tier.to_string()).into()),
        y: Axis::new("KiB per token", Unit::Number),
        series: vec![
            series("what capture writes", |t| t.bytes_per_token),
            series("original count", |t| t.original_bytes_per_token).control("6 3"),
        ],
    };
    let reading = format!(
        "{tokens} tokens take {} in tier A, and {} in tier D.",
        size_text(tiers[0].bytes),
        size_text(tiers[3].bytes)
    );
    let note = "Exact, from the config. The original count is mild-rgb's, which leaves out q and counts two norms per layer.";
    view! {
        {table(&["tier", "holds", "KiB per token", "in all", "original count, KiB"], tiers.iter().map(row).collect())}
        <div class="figures">{figure("Bytes per token", reading, note.into(), plot)}</div>
    }
    .into_any()
}
