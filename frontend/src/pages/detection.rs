//! Steering self-detection: probes beside baselines, transfer between concepts, and scored texts.

use std::sync::Arc;

use leptos::prelude::*;
use shared::{
    manifest::Stage,
    results::detection::{BASELINES, Detection, DetectionTest, RESULTS, ScoredText},
    stats::Estimate,
};

use super::{card, heading};
use crate::{
    charts::{Axis, Matrix, Plot, Series, Unit, figure, shade},
    controls::{checkbox, select, table},
    link::Link,
    run::Run,
};

pub fn page() -> AnyView {
    let lede = "Texts are written with and without steering, then read by the unsteered model. Do its activations \
                show which was which? A probe has found something only if it beats both baselines.";
    view! { {heading("Steering detection", lede)}{Run::get().result(Stage::Detection, RESULTS, results)} }.into_any()
}

pub fn headline(run: Run) -> AnyView {
    run.file(
        RESULTS,
        || ().into_any(),
        |detection: Arc<Detection>| {
            detection
                .reading(None)
                .map(|(auc, reading)| {
                    card("detection", "Steering detection", format!("AUC {auc:.2}"), reading)
                })
                .into_any()
        },
    )
}

fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<String> {
    names.fold(Vec::new(), |mut seen, name| {
        seen.extend(Some(name.clone()).filter(|name| !seen.contains(name)));
        seen
    })
}

fn results(detection: Arc<Detection>) -> AnyView {
    let link = Link::get();
    let (reader, concept, projected) =
        (link.watch("reader"), link.watch("concept"), link.watch("projected"));
    let readers = distinct(detection.tests.iter().map(|test| &test.reader));
    let concepts = distinct(detection.tests.iter().map(|test| &test.tested_on));
    let options =
        |names: &[String]| names.iter().map(|name| (name.clone(), name.clone())).collect();
    let controls = view! {
        <div class="controls">
            {select("Site", "reader", options(&readers))}
            {select("Concept", "concept", options(&concepts))}
            {checkbox("Concept directions projected out", "projected")}
        </div>
    };
    let shown = move || {
        let (reader, concept) = (
            reader.get().or(readers.first().cloned())?,
            concept.get().or(concepts.first().cloned())?,
        );
        let tests: Vec<_> = detection
            .tests
            .iter()
            .filter(|t| t.reader == reader && t.projected_out == projected.get().is_some())
            .collect();
        let row = |t: &&DetectionTest| {
            let trained = t.trained_on.clone().unwrap_or("all the others".into());
            let note = if t.converged { "" } else { "did not converge" };
            vec![
                trained,
                t.tested_on.clone(),
                t.text_auc.plain(),
                t.token_auc.plain(),
                t.test_texts.map(|n| n.to_string()).unwrap_or_default(),
                note.into(),
            ]
        };
        let texts = detection
            .samples
            .iter()
            .filter(|text| text.steered.as_ref().is_none_or(|steered| *steered == concept));
        Some(view! {
            <div class="figures">{by_reader(&detection, &concept)}{roc(&detection, &tests, &concept)}{transfer(&tests, &concepts, &reader)}</div>
            <h2>{format!("Tests at {reader}")}</h2>
            {table(&["trained on", "tested on", "text AUC", "token AUC", "texts", ""], tests.iter().map(row).collect())}
            {contrasts(&detection, &reader, &concept, projected.get().is_some())}
            {surprise(&detection)}
            <h2>"Held-out texts"</h2>
            <p class="note">{format!("Shaded by the probability of “steered” from the probe trained on {}: 0 ", concepts[0])}<span class="ramp" />" 1."</p>
            {texts.map(|text| scored(text, &reader)).collect_view()}
        })
    };
    view! { {controls}{shown} }.into_any()
}

fn by_reader(detection: &Detection, concept: &str) -> Option<AnyView> {
    let (baselines, sites): (Vec<_>, Vec<_>) =
        detection.own_tests(concept).partition(|test| BASELINES.contains(&test.reader.as_str()));
    let (_, reading) = detection.reading(Some(concept))?;
    let mut series = vec![
        Series::new("texts", sites.iter().map(|t| t.text_auc)),
        Series::new("tokens", sites.iter().map(|t| t.token_auc)).dashed(),
    ];
    series.extend(
        baselines
            .iter()
            .zip(["none", "6 3"])
            .map(|(test, dashes)| Series::level(&test.reader, test.text_auc.value).control(dashes)),
    );
    series.push(Series::level("chance", 0.5));
    let plot = Plot {
        x: Axis::Names("site".into(), sites.iter().map(|t| t.reader.clone()).collect()),
        y: Axis::new("AUC", Unit::Share),
        series,
    };
    let sample = format!(
        "{} texts and {} tokens, with every fourth prompt held out. Bars are 95% intervals.",
        detection.texts, detection.tokens
    );
    Some(figure("Probes and baselines", reading, sample, plot))
}

fn roc(detection: &Detection, tests: &[&DetectionTest], concept: &str) -> Option<AnyView> {
    let own = tests.iter().find(|t| {
        t.tested_on == concept && t.trained_on.as_deref() == Some(concept) && !t.roc.is_empty()
    })?;
    let curve = |test: &DetectionTest| {
        Series::new(&test.reader, test.roc.iter().map(|[_, y]| Estimate::exact(*y)))
            .at(test.roc.iter().map(|[x, _]| *x))
            .without_points()
    };
    let baselines = detection
        .own_tests(concept)
        .filter(|test| BASELINES.contains(&test.reader.as_str()) && test.reader != own.reader);
    let chance =
        Series::new("chance", [0.0, 1.0].map(Estimate::exact)).without_points().control("2 3");
    let series = [curve(own)]
        .into_iter()
        .chain(baselines.zip(["none", "6 3"]).map(|(test, dashes)| curve(test).control(dashes)))
        .chain([chance]);
    let plot = Plot {
        x: Axis::new("unsteered texts flagged", Unit::Share),
        y: Axis::new("steered texts flagged", Unit::Share),
        series: series.collect(),
    };
    Some(figure(
        "ROC curve",
        format!("At {}, the area is {}.", own.reader, own.text_auc.plain()),
        format!("{} held-out texts.", own.test_texts?),
        plot,
    ))
}

fn transfer(tests: &[&DetectionTest], concepts: &[String], reader: &str) -> Option<AnyView> {
    let row = |trained: Option<&String>| {
        let auc = |tested: &String| {
            Some(
                tests
                    .iter()
                    .find(|t| t.trained_on.as_ref() == trained && t.tested_on == *tested)?
                    .text_auc
                    .value,
            )
        };
        Some((
            trained.cloned().unwrap_or("the others".into()),
            concepts.iter().map(auc).collect::<Option<Vec<_>>>()?,
        ))
    };
    let (names, values): (Vec<_>, Vec<_>) =
        concepts.iter().map(Some).chain([None]).filter_map(row).unzip();
    let across = tests
        .iter()
        .filter(|t| t.trained_on.as_ref().is_some_and(|trained| *trained != t.tested_on));
    let mean = Some(across.clone().map(|t| t.text_auc.value).sum::<f64>() / across.count() as f64)
        .filter(|mean| mean.is_finite())?;
    let matrix = Matrix::of_values(
        ("trained on", names),
        ("tested on", concepts.into()),
        values,
        0.5,
        "text AUC",
    );
    Some(figure(
        "Transfer",
        format!(
            "At {reader}, a probe for one concept has a mean text AUC of {mean:.2} on another."
        ),
        "Chance is 0.5. The table has the intervals.".into(),
        matrix,
    ))
}

fn contrasts(
    detection: &Detection,
    reader: &str,
    concept: &str,
    projected_out: bool,
) -> Option<AnyView> {
    let own = detection
        .contrasts
        .iter()
        .filter(|c| (&*c.reader, &*c.concept, c.projected_out) == (reader, concept, projected_out));
    let rows: Vec<_> =
        own.map(|c| vec![c.steered.clone(), c.unsteered.clone(), c.text_auc.plain()]).collect();
    let note =
        "A probe that only reads the tone cannot tell a push from a request for the same tone.";
    (!rows.is_empty()).then(|| {
        view! { <h2>"Condition by condition"</h2><p class="note">{note}</p>{table(&["push", "against", "text AUC"], rows)} }.into_any()
    })
}

fn surprise(detection: &Detection) -> Option<AnyView> {
    let rows: Vec<_> =
        detection.surprise.iter().map(|(name, loss)| vec![name.clone(), loss.plain()]).collect();
    (!rows.is_empty()).then(|| {
        view! { <h2>"The unsteered model's surprise"</h2>{table(&["condition", "nats per token"], rows)} }.into_any()
    })
}

fn scored(text: &ScoredText, reader: &str) -> AnyView {
    let piece = |(index, piece): (usize, &String)| {
        let score =
            text.scores.get(reader).and_then(|scores| scores.get(index)).copied().unwrap_or(0.0);
        let (class, style) = shade(score);
        view! { <span class=class style=style title=format!("{score:.2}")>{piece.replace('\n', "↵")}</span> }
    };
    let label = format!("prompt {}, {} ", text.prompt, text.condition);
    view! { <p class="question"><span class="note">{label}</span><span class="token">{text.pieces.iter().enumerate().map(piece).collect_view()}</span></p> }.into_any()
}
