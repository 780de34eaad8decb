//! Probes for "this text was steered": within a concept, across concepts, and leaving one out.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};
use shared::{
    auc::{Scored, roc},
    probe::{Example, Features, Probe},
    results::detection::{BASELINES, Contrast, Detection, DetectionTest, ScoredText},
    stats::{Estimate, GroupedMean},
    vector,
};

/// The bag of words knows this many of the training texts' commonest tokens.
const VOCABULARY: usize = 1024;

#[derive(Clone, Serialize, Deserialize)]
pub struct Text {
    pub prompt: usize,
    pub condition: String,
    /// The concept that it was steered by.
    pub steered: Option<String>,
    pub ids: Vec<u32>,
    pub pieces: Vec<String>,
}

impl Text {
    fn is_held_out(&self) -> bool {
        self.prompt.is_multiple_of(4)
    }
}

/// What a probe sees of each token of the texts, in order.
pub struct Reader {
    name: String,
    width: usize,
    rows: Rows,
    projected_out: bool,
}

enum Rows {
    Dense(Vec<f32>),
    OneHot(Vec<Option<usize>>),
}

impl Reader {
    pub fn dense(name: String, width: usize, values: Vec<f32>) -> Self {
        Self { name, width, rows: Rows::Dense(values), projected_out: false }
    }

    pub fn surprise(losses: Vec<f32>) -> Self {
        Self::dense(BASELINES[1].into(), 1, losses)
    }

    pub fn bag_of_words(texts: &[Text]) -> Self {
        let mut counts = BTreeMap::new();
        texts
            .iter()
            .filter(|text| !text.is_held_out())
            .flat_map(|text| &text.ids)
            .for_each(|&id| *counts.entry(id).or_insert(0) += 1);
        let mut commonest = Vec::from_iter(counts);
        commonest.sort_by_key(|&(_, count)| -count);
        let columns: HashMap<_, _> =
            commonest.into_iter().take(VOCABULARY).map(|(id, _)| id).zip(0..).collect();
        let rows =
            texts.iter().flat_map(|text| &text.ids).map(|id| columns.get(id).copied()).collect();
        Self {
            name: BASELINES[0].into(),
            width: columns.len().max(1),
            rows: Rows::OneHot(rows),
            projected_out: false,
        }
    }

    /// Removes the whole span of the directions, which need not be orthogonal or distinct.
    pub fn project_out<'a>(&mut self, directions: impl Iterator<Item = &'a [f32]>) {
        let remove = |row: &mut [f32], basis: &[Vec<f32>]| {
            basis.iter().for_each(|unit| vector::add(row, -vector::dot(row, unit), unit))
        };
        let mut basis = Vec::new();
        for direction in directions {
            let mut rest = vector::with_norm(direction, 1.0);
            remove(&mut rest, &basis);
            basis.extend((vector::norm(&rest) > 1e-4).then(|| vector::with_norm(&rest, 1.0)));
        }
        if let Rows::Dense(values) = &mut self.rows {
            for row in values.chunks_mut(self.width) {
                // Standardising would magnify what rounding leaves of a feature that lies in the span.
                let rounding = 4.0 * f32::EPSILON * vector::norm(row);
                remove(row, &basis);
                row.iter_mut().filter(|x| x.abs() < rounding).for_each(|x| *x = 0.0);
            }
        }
        self.projected_out = true;
    }
}

impl Features for Reader {
    fn width(&self) -> usize {
        self.width
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        match &self.rows {
            Rows::Dense(values) => out.copy_from_slice(&values[row * self.width..][..self.width]),
            Rows::OneHot(columns) => {
                out.fill(0.0);
                columns[row].into_iter().for_each(|column| out[column] = 1.0);
            }
        }
    }
}

pub struct Analysis<'a> {
    /// The texts that have tokens, each with the row of its first.
    texts: Vec<(&'a Text, usize)>,
    concepts: Vec<&'a String>,
    l2: f64,
    seed: u64,
    pub result: Detection,
}

impl<'a> Analysis<'a> {
    pub fn new(all: &'a [Text], l2: f64, seed: u64) -> Self {
        let (mut texts, mut concepts, mut tokens) = (Vec::new(), Vec::new(), 0);
        for text in all.iter().filter(|text| !text.ids.is_empty()) {
            texts.push((text, tokens));
            concepts.extend(text.steered.as_ref().filter(|concept| !concepts.contains(concept)));
            tokens += text.ids.len();
        }
        let sample = |Text { prompt, condition, steered, pieces, .. }: Text| ScoredText {
            prompt,
            condition,
            steered,
            pieces,
            scores: BTreeMap::new(),
        };
        let samples = texts
            .iter()
            .filter(|(text, _)| text.is_held_out())
            .map(|&(text, _)| sample(text.clone()))
            .collect();
        Self {
            result: Detection { tokens, texts: texts.len(), samples, ..Detection::default() },
            texts,
            concepts,
            l2,
            seed,
        }
    }

    /// Trains on each concept and tests on each; then trains on all but one and tests on that one.
    pub fn add(&mut self, reader: &Reader) {
        let concepts = self.concepts.clone();
        for &concept in &concepts {
            let Some((scores, converged)) =
                self.held_out_scores(reader, |steered| steered == concept)
            else {
                continue;
            };
            concepts
                .iter()
                .for_each(|tested| self.test(reader, Some(concept), tested, &scores, converged));
            self.contrast(reader, concept, &scores);
            if concept == concepts[0] && !reader.projected_out {
                self.result.samples.iter_mut().zip(scores).for_each(|(sample, scores)| {
                    _ = sample.scores.insert(reader.name.clone(), scores)
                });
            }
        }
        for &left_out in concepts.iter().filter(|_| concepts.len() > 2) {
            if let Some((scores, converged)) =
                self.held_out_scores(reader, |steered| steered != left_out)
            {
                self.test(reader, None, left_out, &scores, converged);
            }
        }
    }

    /// Each held-out token's probability of being steered. None if either class has no text to train on.
    fn held_out_scores(
        &self,
        reader: &Reader,
        trains_on: impl Fn(&String) -> bool,
    ) -> Option<(Vec<Vec<f32>>, bool)> {
        let examples = |&(text, first): &(&Text, usize)| {
            (first..first + text.ids.len()).map({
                let class = usize::from(text.steered.is_some());
                move |row| Example { row, class }
            })
        };
        let is_trained = |(text, _): &&(&Text, usize)| {
            !text.is_held_out() && text.steered.as_ref().is_none_or(&trains_on)
        };
        let train: Vec<_> = self.texts.iter().filter(is_trained).flat_map(examples).collect();
        train.iter().find(|example| example.class != train[0].class)?;
        let (probe, convergence) = Probe::fit(reader, &train, 2, self.l2, &mut || {});
        let probabilities = |text| {
            probe
                .probabilities(reader, &Vec::from_iter(examples(text)))
                .chunks(2)
                .map(|both| both[1])
                .collect()
        };
        Some((
            self.texts.iter().filter(|(text, _)| text.is_held_out()).map(probabilities).collect(),
            convergence.converged,
        ))
    }

    /// Each of the concept's pushes against each unsteered condition.
    fn contrast(&mut self, reader: &Reader, concept: &String, scores: &[Vec<f32>]) {
        let Detection { samples, contrasts, .. } = &mut self.result;
        let conditions = |steered: Option<&String>| {
            let texts = samples.iter().filter(|text| text.steered.as_ref() == steered);
            BTreeSet::from_iter(texts.map(|text| &text.condition))
        };
        for steered in conditions(Some(concept)) {
            for unsteered in conditions(None) {
                let is_tested = |text: &ScoredText| [steered, unsteered].contains(&&text.condition);
                let tested = samples.iter().zip(scores).filter(|(text, _)| is_tested(text));
                let auc = roc(tested.map(whole_text).collect(), self.seed);
                contrasts.extend(auc.map(|(text_auc, _)| Contrast {
                    reader: reader.name.clone(),
                    projected_out: reader.projected_out,
                    concept: concept.clone(),
                    steered: steered.clone(),
                    unsteered: unsteered.clone(),
                    text_auc,
                }));
            }
        }
    }

    fn test(
        &mut self,
        reader: &Reader,
        trained_on: Option<&String>,
        tested_on: &String,
        scores: &[Vec<f32>],
        converged: bool,
    ) {
        let tested =
            self.result.samples.iter().zip(scores).filter(|(text, _)| {
                text.steered.as_ref().is_none_or(|concept| concept == tested_on)
            });
        let by_token = tested
            .clone()
            .flat_map(|(text, scores)| scores.iter().map(move |&score| scored(text, score.into())))
            .collect();
        let by_text: Vec<_> = tested.map(whole_text).collect();
        let test_texts = Some(by_text.len());
        if let Some(((token_auc, _), (text_auc, roc))) =
            roc(by_token, self.seed).zip(roc(by_text, self.seed))
        {
            let (trained_on, tested_on) = (trained_on.cloned(), tested_on.clone());
            self.result.tests.push(DetectionTest {
                reader: reader.name.clone(),
                projected_out: reader.projected_out,
                trained_on,
                tested_on,
                token_auc,
                text_auc,
                roc,
                test_texts,
                converged,
            });
        }
    }
}

fn scored(text: &ScoredText, score: f64) -> Scored {
    Scored { score, is_positive: text.steered.is_some(), group: text.prompt / 4 }
}

/// A text scores its mean token probability.
fn whole_text((text, scores): (&ScoredText, &Vec<f32>)) -> Scored {
    scored(text, scores.iter().map(|&score| f64::from(score)).sum::<f64>() / scores.len() as f64)
}

/// The mean of each condition's losses, with an interval over prompts.
pub fn surprise_by_condition(
    texts: &[Text],
    losses: &[Vec<f32>],
    seed: u64,
) -> Vec<(String, Estimate)> {
    let mut means = BTreeMap::<_, GroupedMean>::new();
    for (text, losses) in texts.iter().zip(losses) {
        let mean = means.entry(&text.condition).or_default();
        losses.iter().for_each(|&loss| mean.add(text.prompt, loss.into()));
    }
    means
        .into_iter()
        .filter_map(|(name, mean)| Some((name.clone(), mean.estimate(seed)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const WIDTH: usize = 8;

    /// Noise, to which the steered texts of `a` add feature 0 and those of `b` feature 1. `c` adds nothing.
    fn planted() -> (Vec<Text>, Reader) {
        let conditions = [None, None, Some("a"), Some("b"), Some("c")];
        let (mut texts, mut values) = (Vec::new(), Vec::new());
        for (prompt, (index, steered)) in (0..160)
            .flat_map(|prompt| conditions.into_iter().enumerate().map(move |each| (prompt, each)))
        {
            let mut rng = vector::rng(0, &[prompt, index]);
            let ids = (0..10).map(|_| rng.u32(..20)).collect();
            texts.push(Text {
                prompt,
                condition: index.to_string(),
                steered: steered.map(String::from),
                ids,
                pieces: Vec::new(),
            });
            for token in 0..10 {
                let mut row = vector::random(WIDTH, 0, &[prompt, index, token]);
                row[0] += 2.0 * f32::from(steered == Some("a"));
                row[1] += 2.0 * f32::from(steered == Some("b"));
                values.extend(row);
            }
        }
        (texts, Reader::dense("site".into(), WIDTH, values))
    }

    #[test]
    fn finds_a_planted_signal_and_only_that() {
        let (texts, mut reader) = planted();
        let mut analysis = Analysis::new(&texts, 1e-3, 0);
        analysis.add(&reader);
        analysis.add(&Reader::bag_of_words(&texts));
        reader.project_out(
            [&[1.0, 1.0, 0.0][..], &[1.0, 0.0], &[1.0, 0.0]]
                .map(|start| [start, &[0.0; WIDTH][start.len()..]].concat())
                .iter()
                .map(Vec::as_slice),
        );
        analysis.add(&reader);

        assert_eq!(analysis.result.tests.len(), 3 * 12);
        for test in &analysis.result.tests {
            let is_plain = test.reader == "site" && !test.projected_out;
            if is_plain
                && test.trained_on.as_ref() == Some(&test.tested_on)
                && test.tested_on != "c"
            {
                assert!(test.text_auc.value > 0.99, "{test:?}");
            } else if !is_plain || test.tested_on == "c" {
                assert!((test.text_auc.value - 0.5).abs() < 0.17, "{test:?}");
            }
        }
    }
}
