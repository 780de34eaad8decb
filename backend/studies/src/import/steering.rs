//! The steering vectors, sweeps and decay.

use std::collections::BTreeMap;

use serde_json::Value;
use shared::{
    results::steering::{
        ConceptVectors, Crossing, Decay, DecayStep, Sample, Sweep, SweepPoint, VECTORS,
    },
    site::{Loop, Part, Site},
    stats::Estimate,
};

use super::{Published, number};
use crate::{
    Result,
    experiments::{
        steering,
        vectors::{self, Direction},
    },
    folder::Desk,
};

/// The depth of everything but the sentiment sweeps.
pub const DEPTH: usize = 12;

fn loop_of(value: &Value) -> Option<Loop> {
    number(value)?.checked_sub(1).map(Loop::from_index)
}

fn list(value: &Value) -> impl Iterator<Item = &Value> + Clone {
    value.as_array().into_iter().flatten()
}

pub fn exact(value: &Value) -> Option<Estimate> {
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
            let rows = list(&file["results"]).filter(|row| number(&row["point"]) == Some(depth));
            sweep.points.extend(points(rows.clone(), strength, "vector"));
            sweep.crossings.extend(rows.filter_map(|row| crossing(row, strength)));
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
            random_nll: controls.clone().find_map(|control| control["nll"].as_f64()),
            random: controls.filter_map(|control| control["p"].as_f64()).collect(),
            random_at_exit: Vec::new(),
            shuffled: None,
        })
    };
    let is_own = |row: &&Value| row[kind] == "caa" || row[kind] == "same-loop";
    rows.clone().filter(is_own).filter_map(point).collect()
}

/// A row whose vector is named as in `from L4`.
fn crossing(row: &Value, strength: &str) -> Option<Crossing> {
    Some(Crossing {
        from: loop_of(&row["vector"].as_str()?.strip_prefix("from ")?.into())?,
        inject: loop_of(&row["inject"])?,
        alpha: row[strength].as_f64()?,
        is_raw: strength == "mult",
        p: exact(&row["p"])?,
    })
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
                norm: Some(norm),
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
        .map(|((inject, is_random), steps)| Decay { inject, is_random, directions: 0, steps })
        .collect()
}

fn concept(file: &Value) -> Sweep {
    let decay = &file["decay"];
    let of_loop = |(index, norm): (usize, &Value)| {
        let step = |at_end, norm, along: &str| DecayStep {
            in_loop: Loop::from_index(index),
            at_end,
            norm,
            of_state: None,
            along_push: None,
            along_concept: exact(&decay[along][index]),
        };
        [step(false, exact(norm), "along_caa_mid"), step(true, None, "along_readout_end")]
    };
    let steps: Vec<_> = list(&decay["norm_mid"]).enumerate().flat_map(of_loop).collect();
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
            directions: 0,
            steps,
        })),
        samples: file["gen"].as_object().into_iter().flatten().filter_map(sample).collect(),
        ..Sweep::default()
    }
}
