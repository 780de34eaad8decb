//! The model, the study's progress and its headline figures.

use leptos::prelude::*;
use shared::{
    geometry::{Geometry, Section},
    manifest::{Manifest, StageRecord, State},
};

use super::{detection, dynamics, evals, heading, lens, probes, steering};
use crate::{
    charts::{GREY, canvas, label, loop_colour, stroke},
    controls::table,
    run::{Run, failure},
};

pub fn page() -> AnyView {
    let run = Run::get();
    // All but the progress, which changes every second.
    let settled = run.select(|manifest| Some(Manifest { stages: Vec::new(), ..manifest.clone() }));
    let published =
        run.select(|manifest| manifest.study.published.as_ref().map(|_| manifest.files.len()));
    let part = move |show: fn(&Manifest) -> AnyView| {
        move || settled.with(|manifest| manifest.as_ref().map(show))
    };
    view! {
        {part(introduction)}
        <div class="cards">{evals::headline(run)}{probes::headline(run)}{lens::headline(run)}{steering::headline(run)}{detection::headline(run)}{dynamics::headline(run)}</div>
        {move || published.get().is_some().then(|| run.manifest.with_untracked(|manifest| manifest.as_ref().map(beside_published)))}
        <h2>"Progress"</h2>
        {move || run.manifest.with(|manifest| manifest.as_ref().map(progress))}
        {part(provenance)}
    }
    .into_any()
}

fn introduction(manifest: &Manifest) -> AnyView {
    let (study, model) = (&manifest.study, &manifest.model.geometry);
    let name = study.model.id.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let origin = manifest
        .imported_from
        .as_ref()
        .map_or(format!("The study “{}”", study.name), |credit| {
            format!("Imported from {credit}")
        });
    let lede = format!("{origin}, with {}.", model.describe());
    view! { {heading(name, lede)}<div class="diagram">{diagram(model)}</div> }.into_any()
}

/// The sections from left to right, with an arc for each loop that returns to the core's start.
fn diagram(model: &Geometry) -> AnyView {
    let (y, mut x, mut marks) = (78.0, 52.0, vec![label(2.0, 78.0, "start", "token")]);
    let sections = Section::ALL.map(|section| (section, model.layers_of(section)));
    let sections: Vec<_> = sections.into_iter().filter(|(_, layers)| !layers.is_empty()).collect();
    let width = 470.0 / sections.len() as f64 - 24.0;
    let arrow = |x: f64| stroke(format!("M{} {y}h18m-5-4l5 4l-5 4", x - 3.0), GREY, 1.4, "none");
    for (section, layers) in sections {
        marks.push(arrow(x - 6.0));
        x += 12.0;
        let name = format!("{section:?}").to_lowercase();
        marks.push(view! { <rect x=x y=y - 20.0 width=width height="40" rx="5" fill="#858c9420" stroke=GREY /> }.into_any());
        marks.push(label(x + width / 2.0, y - 7.0, "middle", name));
        marks.push(label(
            x + width / 2.0,
            y + 8.0,
            "middle",
            format!("layers {}–{}", layers.start, layers.end - 1),
        ));
        if section == Section::Core && model.loops > 1 {
            let arcs = model.loops.min(8);
            for index in 1..arcs {
                let (inset, rise) =
                    (8.0 + 5.0 * (arcs - index) as f64, 8.0 + 28.0 * index as f64 / arcs as f64);
                let path = format!(
                    "M{} {}v-{rise}H{}v{rise}m-3-5l3 5l3-5",
                    x + width - inset,
                    y - 21.0,
                    x + inset
                );
                marks.push(stroke(path, loop_colour(index), 1.6, "none"));
            }
            let between = if model.is_ouro() {
                "final norm between loops".into()
            } else {
                format!("each keeps {} of its change", model.step())
            };
            marks.push(label(
                x + width / 2.0,
                14.0,
                "middle",
                format!("{} loops, {between}", model.loops),
            ));
        }
        x += width + 12.0;
    }
    marks.extend([arrow(x - 6.0), label(x + 14.0, y, "start", "next token")]);
    canvas(610.0, 118.0, marks)
}

fn beside_published(manifest: &Manifest) -> Option<AnyView> {
    let published = manifest.study.published.clone()?;
    let section = view! {
        <h2>"Beside the published figures"</h2>
        <p class="lede">{published.credit}</p>
        {table(&["figure", "published", "this run"], manifest.beside_published())}
        <ul class="note">{published.differences.into_iter().map(|difference| view! { <li>{difference}</li> }).collect_view()}</ul>
    };
    Some(section.into_any())
}

fn progress(manifest: &Manifest) -> AnyView {
    let row = |record: &StageRecord| {
        let standing = match record.finished {
            true => format!("done in {:.1} s", record.seconds),
            false if record.units_done > 0.0 => format!(
                "{:.0}% after {:.0} s",
                100.0 * record.units_done / record.units as f64,
                record.seconds
            ),
            false => "waiting".into(),
        };
        view! {
            <tr>
                <th>{record.stage.to_string()}</th>
                <td><progress max=record.units as f64 value=record.units_done /></td>
                <td>{standing}</td>
            </tr>
        }
    };
    let state = match &manifest.state {
        State::Failed { message } => failure(format!("The study failed: {message}")),
        State::Unfinished => view! { <p class="note">"Results appear as stages end. If the study was stopped, run it again to resume."</p> }.into_any(),
        State::Finished => ().into_any(),
    };
    view! { <table class="facts"><tbody>{manifest.stages.iter().map(row).collect_view()}</tbody></table>{state} }.into_any()
}

fn provenance(manifest: &Manifest) -> AnyView {
    let Geometry { hidden, heads, kv_heads, head_dim, vocab, .. } = manifest.model.geometry;
    let versions: Vec<_> =
        manifest.versions.iter().map(|(name, version)| format!("{name} {version}")).collect();
    let bytes: u64 = manifest.files.iter().map(|file| file.bytes).sum();
    let (how, command) = match manifest.imported_from {
        Some(_) => ("This preset runs the same experiments:", "looplens run ouro"),
        None => (
            "The run folder holds the settings that were in effect. From inside it:",
            "looplens run study.toml --out ../repeat",
        ),
    };
    let facts = [
        ("model", format!("{} at {}", manifest.study.model.id, manifest.model.revision)),
        (
            "shape",
            format!(
                "width {hidden}, {heads} heads of {head_dim} over {kv_heads} key-value heads, {vocab} tokens"
            ),
        ),
        (
            "run on",
            format!("{}, in {}, by {}", manifest.device, manifest.model.dtype, versions.join(", ")),
        ),
        ("seed", manifest.study.seed.to_string()),
        ("files", format!("{}, {:.1} MB", manifest.files.len(), bytes as f64 / 1e6)),
    ];
    view! {
        <h2>"Repeat it"</h2>
        <p>{how}</p>
        <pre>{command}</pre>
        <table class="facts">
            <tbody>{facts.map(|(name, fact)| view! { <tr><th>{name}</th><td>{fact}</td></tr> }).collect_view()}</tbody>
        </table>
    }
    .into_any()
}
