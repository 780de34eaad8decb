//! Whether the loops settle: steps between them, the likeness of all layer passes, and paths.

use engine::{Outcome, checkpoint::Tokenizer};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    pca,
    probe::Table,
    request::{Read, Reading, Request},
    results::dynamics::{self, Convergence, LoopStep, TokenPath},
    site::{Part, Point, Site},
    stats::grouped_mean,
    study::{ConvergenceSettings, ExcerptSettings},
    vector,
};

use super::excerpts::{Excerpt, Gathered, Measure, OnExcerpts};
use crate::{
    Result,
    error::require,
    experiments::{Context, Lab},
};

#[derive(Serialize)]
pub struct Settling {
    loops: usize,
}

pub fn new(
    &ConvergenceSettings { sequences, tokens, loops }: &ConvergenceSettings,
    context: &Context,
) -> Result<OnExcerpts<Settling>> {
    let loops = loops.max(context.model.loops);
    require!(
        context.model.is_ouro() || context.study.model.replay.is_some(),
        "[convergence] needs a model that loops: give it a replay"
    );
    require!(loops > 1, "[convergence] needs at least two loops");
    OnExcerpts::new(Settling { loops }, ExcerptSettings { sequences, tokens }, context)
}

#[derive(Serialize, Deserialize)]
pub struct Settled {
    /// By token and step.
    steps: Vec<Vec<Step>>,
    /// Summed over the tokens.
    similarity: Vec<Vec<f64>>,
    between_tokens: Vec<f64>,
    paths: Vec<TokenPath>,
}

#[derive(Serialize, Deserialize)]
struct Step {
    size: f32,
    cosine: f32,
    kl: f32,
    other_cosine: Option<f32>,
}

/// One position's readings.
struct Token<'a> {
    states: &'a [Reading],
    logits: &'a [Reading],
    /// Of unit length.
    passes: Vec<Vec<f32>>,
}

fn passes(model: &Geometry) -> Vec<Site> {
    let of_loop = |only| {
        model
            .core
            .clone()
            .map(move |layer| Site { point: Part::Resid.at(layer + 1), only: Some(only) })
    };
    model.each_loop().flat_map(of_loop).collect()
}

impl Measure for Settling {
    const STAGE: Stage = Stage::Convergence;
    type Part = Settled;

    fn bytes(&self, model: &Geometry, _: usize) -> usize {
        128 * self.loops + 2 * passes(model).len().pow(2)
    }

    fn request(&self, model: &Geometry, excerpt: &Excerpt) -> Request {
        let sites =
            [Point::LoopOut, Point::Logits].map(Site::from).into_iter().chain(passes(model));
        Request {
            loops: Some(self.loops),
            // More loops of the same model, and not the same change in smaller steps.
            replay_step: (!model.is_ouro()).then(|| model.step()),
            ..excerpt.request(sites.map(|site| (site, Read::Values)))
        }
    }

    fn reduce(
        &self,
        _: &Geometry,
        excerpt: &Excerpt,
        outcome: &Outcome,
        tokenizer: &Tokenizer,
    ) -> Settled {
        let by_position = outcome.readings.chunk_by(|a, b| a.position == b.position);
        let tokens: Vec<_> = by_position
            .map(|readings| Token {
                states: &readings[..self.loops],
                logits: &readings[self.loops..2 * self.loops],
                passes: readings[2 * self.loops..]
                    .iter()
                    .map(|pass| vector::with_norm(pass.numbers(), 1.0))
                    .collect(),
            })
            .collect();
        // The token half of the excerpt away, as neighbours are alike.
        let other = |index: usize| {
            (tokens.len() > 1).then(|| &tokens[(index + tokens.len() / 2) % tokens.len()])
        };

        let steps = |(index, token): (usize, &Token)| {
            let log_probs: Vec<_> =
                token.logits.iter().map(|logits| log_softmax(logits.numbers())).collect();
            let step = |to: usize| {
                let (state, earlier) = (token.states[to].numbers(), token.states[to - 1].numbers());
                Step {
                    size: vector::distance(state, earlier)
                        / vector::norm(earlier).max(f32::MIN_POSITIVE),
                    cosine: vector::cosine(state, earlier),
                    kl: log_probs[to]
                        .iter()
                        .zip(&log_probs[to - 1])
                        .map(|(p, q)| p.exp() * (p - q))
                        .sum::<f64>()
                        .max(0.0) as f32,
                    other_cosine: other(index)
                        .map(|other| vector::cosine(state, other.states[to - 1].numbers())),
                }
            };
            (1..self.loops).map(step).collect()
        };
        let count = tokens[0].passes.len();
        let likeness = |a: usize, b: usize| {
            tokens
                .iter()
                .map(|token| f64::from(vector::dot(&token.passes[a], &token.passes[b])))
                .sum()
        };
        let between = |(index, token): (usize, &Token)| {
            let pairs = token.passes.iter().zip(&other(index)?.passes);
            Some(pairs.map(|(a, b)| f64::from(vector::dot(a, b))).sum::<f64>() / count as f64)
        };
        let path = |(position, token): (usize, &Token)| {
            let values = token.states.iter().flat_map(Reading::numbers).copied().collect();
            let points = pca::project(Table { width: token.states[0].numbers().len(), values });
            TokenPath { token: tokenizer.piece(excerpt.tokens[position]), points }
        };
        Settled {
            steps: tokens.par_iter().enumerate().map(steps).collect(),
            similarity: (0..count)
                .into_par_iter()
                .map(|a| (0..count).map(|b| likeness(a, b)).collect())
                .collect(),
            between_tokens: tokens.iter().enumerate().filter_map(between).collect(),
            paths: excerpt.positions.clone().zip(&tokens).map(path).collect(),
        }
    }

    fn store(
        &self,
        lab: &mut Lab,
        Gathered { mut parts, extent, seed, .. }: Gathered<Settled>,
    ) -> Result<()> {
        let step = |index: usize| {
            let of = |pick: fn(&Step) -> Option<f32>| {
                grouped_mean(
                    parts.iter().map(|part| {
                        part.steps.iter().filter_map(|steps| pick(&steps[index]).map(f64::from))
                    }),
                    seed,
                )
            };
            Some(LoopStep {
                size: of(|s| Some(s.size))?,
                cosine: of(|s| Some(s.cosine))?,
                kl: of(|s| Some(s.kl))?,
                other_cosine: of(|s| s.other_cosine),
            })
        };
        let passes = passes(&lab.engine.geometry);
        let likeness = |a: usize, b: usize| {
            parts.iter().map(|part| part.similarity[a][b]).sum::<f64>() / extent.tokens as f64
        };
        let result = Convergence {
            extent,
            steps: (0..self.loops - 1).filter_map(step).collect(),
            similarity: (0..passes.len())
                .map(|a| (0..passes.len()).map(|b| likeness(a, b)).collect())
                .collect(),
            passes,
            between_tokens: grouped_mean(
                parts.iter().map(|part| part.between_tokens.clone()),
                seed,
            )
            .map(|mean| mean.value),
            paths: parts.swap_remove(0).paths,
        };
        for (to, step) in (2..).zip(&result.steps) {
            lab.desk.figure(format!("loop {to}: step size"), Some(step.size.value));
        }
        lab.desk.write_json(&dynamics::path(Self::STAGE), &result)
    }
}

fn log_softmax(logits: &[f32]) -> Vec<f64> {
    let max = logits.iter().copied().fold(f32::MIN, f32::max);
    let log_sum = f64::from(max)
        + logits.iter().map(|logit| f64::from((logit - max).exp())).sum::<f64>().ln();
    logits.iter().map(|&logit| f64::from(logit) - log_sum).collect()
}
