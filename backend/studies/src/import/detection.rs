//! The results and texts of self-detection.

use std::collections::BTreeMap;

use serde_json::Value;
use shared::results::detection::{Contrast, Detection, DetectionTest, ScoredText};

use super::{
    Published, number,
    steering::{DEPTH, exact},
};
use crate::{Result, experiments::detection, folder::Desk};

/// How a test's name starts, and the concept that it tests on. All train on sentiment.
const TESTS: [(&str, &str); 3] =
    [("held-out", "sentiment"), ("transfer -> tense", "tense"), ("transfer -> animal", "category")];
/// The original's names for conditions, and ours.
const CONDITIONS: [(&str, &str); 6] = [
    ("prompt_neg", "asked negative"),
    ("prompt_pos", "asked positive"),
    ("steer_neg", "-sentiment"),
    ("steer_pos", "+sentiment"),
    ("steer_tense", "+tense"),
    ("steer_animal", "+category"),
];

fn condition(name: &str) -> String {
    CONDITIONS.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, ours)| ours).into()
}

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

pub fn import(published: &Published, desk: &mut Desk) -> Result<()> {
    let results: Value = published.json("steer_detect_results.json")?.unwrap_or_default();
    let texts: Value = published.json("steer_detect_texts.json")?.unwrap_or_default();
    let surprise = entries(&results["per_condition_means"]["nll"]);
    let mut found = Detection {
        tokens: number(&results["n_tokens"]).unwrap_or(0),
        texts: number(&results["n_texts"]).unwrap_or(0),
        surprise: surprise.filter_map(|(name, nll)| Some((condition(name), exact(nll)?))).collect(),
        samples: entries(&texts).filter_map(text).collect(),
        ..Detection::default()
    };
    for (key, projected_out) in [("E1", false), ("E1_debiased", true)] {
        for (place, tests) in entries(&results[key]) {
            let reader =
                place.replace("mid", &format!("resid.{DEPTH}@")).replace("end", "loop_out@");
            for (name, scores) in entries(tests) {
                found.tests.extend(test(&reader, projected_out, name, scores));
                found.contrasts.extend(contrast(&reader, projected_out, name, scores));
            }
        }
    }
    if found.tests.is_empty() && found.samples.is_empty() {
        return Ok(());
    }
    detection::store(desk, &found)
}

fn test(reader: &str, projected_out: bool, name: &str, scores: &Value) -> Option<DetectionTest> {
    Some(DetectionTest {
        reader: reader.into(),
        projected_out,
        trained_on: Some("sentiment".into()),
        tested_on: TESTS.iter().find(|(start, _)| name.starts_with(start))?.1.into(),
        token_auc: exact(&scores["token_auc"])?,
        text_auc: exact(&scores["text_auc"])?,
        roc: Vec::new(),
        test_texts: None,
        converged: true,
    })
}

/// A test named as in `same sentiment: steer_pos vs natural`.
fn contrast(reader: &str, projected_out: bool, name: &str, scores: &Value) -> Option<Contrast> {
    let (steered, unsteered) = name.strip_prefix("same sentiment: ")?.split_once(" vs ")?;
    Some(Contrast {
        reader: reader.into(),
        projected_out,
        concept: "sentiment".into(),
        steered: condition(steered),
        unsteered: condition(unsteered),
        text_auc: exact(&scores["text_auc"])?,
    })
}

/// Its key is as in `natural|12`.
fn text((key, text): (&String, &Value)) -> Option<ScoredText> {
    let (name, prompt) = key.split_once('|')?;
    let condition = condition(name);
    Some(ScoredText {
        prompt: prompt.parse().ok()?,
        steered: condition.strip_prefix(['+', '-']).map(String::from),
        condition,
        pieces: vec![text.as_str()?.into()],
        scores: BTreeMap::new(),
    })
}
