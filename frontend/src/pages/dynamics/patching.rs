//! A patching map, beside its control on the same scale.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    results::{
        dynamics::{Cells, PatchMap},
        lens::visible,
    },
    stats::Estimate,
    study::Grain,
};

use super::{choice, numbered, panel, passes};
use crate::charts::{Heatmap, figure};

pub fn show(maps: Arc<Vec<PatchMap>>) -> AnyView {
    let (names, chosen) = choice(
        "Map",
        "map",
        maps.iter().map(|map| format!("{}: {}", map.name, map.patch)).collect(),
    );
    panel(vec![names], move || maps.get(chosen.get()).map(charts).unwrap_or_default())
}

fn charts(map: &PatchMap) -> Vec<Option<AnyView>> {
    let clean = map
        .clean
        .map(|clean| format!(", and the clean prompt {}", clean.plain()))
        .unwrap_or_default();
    let sample =
        format!("{} cases. With no patch they give {}{clean}.", map.cases, map.unpatched.plain());
    let own = heatmap(map, &map.cells);
    let control = map.control.as_ref().map(|cells| {
        let random = heatmap(map, cells);
        let reading = format!(
            "Random changes of the same size move it by at most {:.2}, and the patches by {:.2}, which is where the colours end.",
            random.reach(),
            own.reach()
        );
        figure(
            "Random changes",
            reading,
            sample.clone(),
            Heatmap { reach: Some(own.reach()), ..random },
        )
    });
    vec![map.reading().map(|reading| figure("Patching map", reading, sample, own)), control]
}

fn heatmap(map: &PatchMap, cells: &Cells<Estimate>) -> Heatmap {
    let values = |cells: &[Estimate]| cells.iter().map(|cell| cell.value).collect();
    let (rows, columns, values) = match map.by {
        Grain::Layer => (
            numbered("loop", 1..=cells.len()),
            numbered("layer", map.layers.clone()),
            cells.iter().map(|layers| values(&layers.concat())).collect(),
        ),
        by => {
            let columns = (
                if by == Grain::Head { "head" } else { "token" },
                map.columns.iter().map(|name| visible(name)).collect(),
            );
            (
                passes(1, cells.len(), &map.layers),
                columns,
                cells.iter().flatten().map(|row| values(row)).collect(),
            )
        }
    };
    Heatmap { neutral: map.unpatched.value, ..Heatmap::new(rows, columns, values, &map.measure) }
}
