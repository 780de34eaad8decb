//! The steering vectors, sweeps and decay, and the results of self-detection.

use std::collections::BTreeMap;

use serde_json::Value;
use shared::{
    results::{
        detection::{Detection, DetectionTest, ScoredText},
        steering::{ConceptVectors, Decay, DecayStep, Sample, Sweep, SweepPoint, VECTORS},
    },
    site::{Loop, Part, Site},
    stats::Estimate,
};

use super::{Published, number};
use crate::{
    Result,
    experiments::{
        detection, steering,
        vectors::{self, Direction},
    },
    folder::Desk,
};

/// The depth of everything but the sentiment sweeps.
const DEPTH: usize = 12;

fn loop_of(value: &Value) -> Option<Loop> {
    number(value)?.checked_sub(1).map(Loop::from_index)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

fn exact(value: &Value) -> Option<Estimate> {
    value.as_f64().map(Estimate::exact)
}

pub fn import_vectors(published: &Published, desk: &mut Desk) -> Result<()> {
    let described: Value = published.json("caa_sentiment.json")?.unwrap_or_default();
    let calibrated: Value = published.json("caa_sentiment_v2.json")?.unwrap_or_default();
    let mut directions = Vec::new();
    for (key, vector) in published.tensors("caa_sentiment_vectors.pt")? {
        let Some((depth, only)) =
            key.split_once('_').and_then(|(a, b)| number(&a.into()).zip(loop_of(&b.into())))
        else {
            continue;
        };
        let norm_in = |file: &Value| {
            let norms = &file["resid_norms"];
            [
                &norms[&key],
                &norms[depth.to_string()][only.index()],
                &norms[format!("after{depth}")][only.index()],
            ]
            .iter()
            .find_map(|norm| norm.as_f64())
        };
        let (site, norm) = (
            Site { point: Part::Resid.at(depth), only: Some(only) },
            norm_in(&described).or(norm_in(&calibrated)),
        );
        directions.push(Direction {
            concept: "sentiment".into(),
            site,
            vector,
            shuffled: Vec::new(),
            norm: norm.unwrap_or(0.0) as f32,
        });
    }
    directions.sort_by_key(|direction| (direction.site.point.layer(), direction.site.only));
    if directions.is_empty() {
        return Ok(());
    }
    let stored = ConceptVectors {
        pairs: number(&described["n_pairs"]).unwrap_or(0),
        ..vectors::store(desk, &directions)?
    };
    desk.write_json(VECTORS, &[stored])
}

pub fn import_sweeps(published: &Published, desk: &mut Desk) -> Result<()> {
    let mut sentiment: BTreeMap<usize, Sweep> = BTreeMap::new();
    let new = |depth| Sweep { concept: "sentiment".into(), depth, ..Sweep::default() };
    for (name, strength) in [("caa_sentiment.json", "mult"), ("caa_sentiment_v2.json", "alpha")] {
        let file: Value = published.json(name)?.unwrap_or_default();
        for depth in list(&file["results"])
            .filter_map(|row| number(&row["point"]))
            .collect::<std::collections::BTreeSet<_>>()
        {
            let sweep = sentiment.entry(depth).or_insert(new(depth));
            sweep.points.extend(points(
                list(&file["results"]).filter(|row| number(&row["point"]) == Some(depth)),
                strength,
                "vector",
            ));
            (sweep.baseline_p, sweep.baseline_nll) =
                (exact(&file["baseline_p"]), file["baseline_nll"].as_f64());
            sweep.prompts = number(&file["n_test"]).unwrap_or(sweep.prompts);
        }
    }
    if let Some(rows) = published.json::<Value>("caa_perturbation_decay.json")? {
        sentiment.entry(DEPTH).or_insert(new(DEPTH)).decay = decay(&rows);
    }
    let concepts: Value = published.json("caa_concepts.json")?.unwrap_or_default();
    let sweeps: Vec<_> = sentiment.into_values().chain(list(&concepts).map(concept)).collect();
    if sweeps.is_empty() { Ok(()) } else { steering::store(desk, &sweeps) }
}

/// Joins each row of the concept's vector with the rows of its random control.
fn points<'a>(
    rows: impl Iterator<Item = &'a Value> + Clone,
    strength: &str,
    kind: &str,
) -> Vec<SweepPoint> {
    let point = |row: &Value| {
        let controls = rows.clone().filter(|other| {
            other[kind] == "random"
                && (&other["inject"], &other[strength]) == (&row["inject"], &row[strength])
        });
        Some(SweepPoint {
            inject: loop_of(&row["inject"]),
            alpha: row[strength].as_f64()?,
            is_raw: strength == "mult",
            p: exact(&row["p"])?,
            p_at_exit: None,
            nll: row["nll"].as_f64(),
            random: controls.filter_map(|control| control["p"].as_f64()).collect(),
            shuffled: None,
        })
    };
    rows.clone().filter(|row| row[kind] != "random").filter_map(point).collect()
}

/// Of the positive pushes, over all tokens.
fn decay(rows: &Value) -> Vec<Decay> {
    let mut decays: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for row in list(rows).filter(|row| {
        row["tokens"] == "all"
            && row["sign"].as_f64().is_none_or(|sign| sign > 0.0)
            && row["sign"] != "-"
    }) {
        if let Some(((inject, in_loop), norm)) =
            loop_of(&row["inject_loop"]).zip(loop_of(&row["loop"])).zip(exact(&row["rel_norm"]))
        {
            let step = DecayStep {
                in_loop,
                at_end: row["where"] == "end",
                norm,
                of_state: None,
                along_push: None,
                along_concept: exact(&row["rel_proj"]),
            };
            decays
                .entry((inject, row["kind"] == "random"))
                .or_default()
                .extend((in_loop >= inject).then_some(step));
        }
    }
    decays.values_mut().for_each(|steps| steps.sort_by_key(|step| (step.in_loop, step.at_end)));
    decays
        .into_iter()
        .map(|((inject, is_random), steps)| Decay { inject, is_random, steps })
        .collect()
}

fn concept(file: &Value) -> Sweep {
    let step = |(index, norm): (usize, &Value)| {
        let along_concept = exact(&file["decay"]["along_caa_mid"][index]);
        Some(DecayStep {
            in_loop: Loop::from_index(index),
            at_end: false,
            norm: exact(norm)?,
            of_state: None,
            along_push: None,
            along_concept,
        })
    };
    let steps: Vec<_> = list(&file["decay"]["norm_mid"]).enumerate().filter_map(step).collect();
    let sample = |(alpha, text): (&String, &Value)| {
        Some(Sample {
            prompt: String::new(),
            alpha: alpha.parse().ok()?,
            text: text.as_str()?.into(),
        })
    };
    Sweep {
        concept: file["concept"].as_str().unwrap_or("unnamed").into(),
        depth: DEPTH,
        prompts: number(&file["n_test"]).unwrap_or(0),
        baseline_p: exact(&file["baseline_p"]),
        baseline_nll: file["baseline_nll"].as_f64(),
        points: points(list(&file["sweep"]), "alpha", "kind"),
        decay: Vec::from_iter((!steps.is_empty()).then_some(Decay {
            inject: Loop::from_index(0),
            is_random: false,
            steps,
        })),
        samples: file["gen"].as_object().into_iter().flatten().filter_map(sample).collect(),
        ..Sweep::default()
    }
}

pub fn import_detection(published: &Published, desk: &mut Desk) -> Result<()> {
    const TESTS: [(&str, &str); 3] = [
        ("held-out", "sentiment"),
        ("transfer -> tense", "tense"),
        ("transfer -> animal", "category"),
    ];
    let results: Value = published.json("steer_detect_results.json")?.unwrap_or_default();
    let mut found = Detection {
        tokens: number(&results["n_tokens"]).unwrap_or(0),
        texts: number(&results["n_texts"]).unwrap_or(0),
        ..Detection::default()
    };
    for (key, projected_out) in [("E1", false), ("E1_debiased", true)] {
        for (place, tests) in results[key].as_object().into_iter().flatten() {
            let reader =
                place.replace("mid", &format!("resid.{DEPTH}@")).replace("end", "loop_out@");
            let test = |(name, scores): (&String, &Value)| {
                Some(DetectionTest {
                    reader: reader.clone(),
                    projected_out,
                    trained_on: Some("sentiment".into()),
                    tested_on: TESTS
                        .iter()
                        .find(|(start, _)| name.starts_with(start))
                        .map_or(name.as_str(), |(_, concept)| concept)
                        .into(),
                    token_auc: exact(&scores["token_auc"])?,
                    text_auc: exact(&scores["text_auc"])?,
                    roc: Vec::new(),
                    test_texts: None,
                    converged: true,
                })
            };
            found.tests.extend(tests.as_object().into_iter().flatten().filter_map(test));
        }
    }
    let text = |(key, text): (String, String)| {
        let (condition, prompt) = key.split_once('|')?;
        let steered = condition.strip_prefix("steer_").map(|concept| {
            concept
                .replace("animal", "category")
                .replace("neg", "sentiment")
                .replace("pos", "sentiment")
        });
        Some(ScoredText {
            prompt: prompt.parse().ok()?,
            condition: condition.into(),
            steered,
            pieces: vec![text],
            scores: BTreeMap::new(),
        })
    };
    found.samples = published
        .json::<BTreeMap<_, _>>("steer_detect_texts.json")?
        .into_iter()
        .flatten()
        .filter_map(text)
        .collect();
    if found.tests.is_empty() && found.samples.is_empty() {
        Ok(())
    } else {
        detection::store(desk, &found)
    }
}
