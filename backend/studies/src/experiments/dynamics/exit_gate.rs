//! When Ouro's gate would leave, and what leaving there would cost.

use engine::{Outcome, checkpoint::Tokenizer};
use serde::{Deserialize, Serialize};
use shared::{
    exit_gate,
    geometry::Geometry,
    manifest::Stage,
    request::{Read, Reading, Request},
    results::dynamics::{self, ExitGate, GatedToken, Threshold},
    site::Point,
    stats::grouped_mean,
};

use super::excerpts::{Excerpt, Gathered, Measure};
use crate::{Result, experiments::Lab};

/// The threshold goes from 0 to 1 in this many steps.
const STEPS: u8 = 20;

#[derive(Serialize)]
pub struct Gate;

#[derive(Serialize, Deserialize)]
pub struct Token {
    gated: GatedToken,
    /// Per loop: its top token, and its loss if a token follows.
    best: Vec<u32>,
    losses: Option<Vec<f32>>,
}

impl Token {
    fn agrees(&self, exit: usize) -> Option<f64> {
        Some((Some(&self.best[exit]) == self.best.last()).into())
    }

    fn loss(&self, exit: usize) -> Option<f64> {
        Some(self.losses.as_ref()?[exit].into())
    }
}

impl Measure for Gate {
    const STAGE: Stage = Stage::ExitGate;
    type Part = Vec<Token>;

    fn bytes(&self, model: &Geometry, _: usize) -> usize {
        128 * model.loops
    }

    fn request(&self, _: &Geometry, excerpt: &Excerpt) -> Request {
        excerpt.request([
            (Point::ExitGate.into(), Read::Values),
            (Point::Logits.into(), Read::Readout { top: 1 }),
        ])
    }

    fn reduce(
        &self,
        model: &Geometry,
        excerpt: &Excerpt,
        outcome: &Outcome,
        tokenizer: &Tokenizer,
    ) -> Vec<Token> {
        let token = |readings: &[Reading]| {
            let gate_prob: Vec<_> = readings
                .iter()
                .flat_map(Reading::numbers)
                .copied()
                .map(exit_gate::probability)
                .collect();
            let (exit_pdf, readouts) = (
                exit_gate::distribution(&gate_prob[..model.loops - 1]),
                readings.iter().filter_map(Reading::readout),
            );
            Token {
                gated: GatedToken {
                    token: tokenizer.piece(excerpt.tokens[readings[0].position]),
                    gate_prob,
                    exit_pdf,
                },
                best: readouts.clone().map(|readout| readout.top[0].0).collect(),
                losses: readouts.map(|readout| Some(-readout.actual?.log_prob)).collect(),
            }
        };
        outcome.readings.chunks(2 * model.loops).map(token).collect()
    }

    fn store(
        &self,
        lab: &mut Lab,
        Gathered { parts, extent, seed, .. }: Gathered<Vec<Token>>,
    ) -> Result<()> {
        let loops = lab.engine.geometry.loops;
        let over_tokens = |value: &dyn Fn(&Token) -> Option<f64>| {
            grouped_mean(parts.iter().map(|tokens| tokens.iter().filter_map(value)), seed)
        };
        let at = |threshold: f32| {
            let exit = |token: &Token| exit_gate::exit(&token.gated.exit_pdf, threshold);
            let mut shares = vec![0.0; loops];
            parts
                .iter()
                .flatten()
                .for_each(|token| shares[exit(token)] += 1.0 / extent.tokens as f64);
            let at_random = |measure: fn(&Token, usize) -> Option<f64>| {
                over_tokens(&|token| {
                    (0..loops).map(|exit| Some(shares[exit] * measure(token, exit)?)).sum()
                })
                .map(|mean| mean.value)
            };
            Some(Threshold {
                threshold,
                mean_loops: over_tokens(&|token| Some(1.0 + exit(token) as f64))?,
                agreement: over_tokens(&|token| token.agrees(exit(token)))?,
                nll: over_tokens(&|token| token.loss(exit(token))),
                random_agreement: at_random(Token::agrees)?,
                random_nll: at_random(Token::loss),
            })
        };
        let result = ExitGate {
            extent,
            distribution: (0..loops)
                .filter_map(|exit| over_tokens(&|token| Some(token.gated.exit_pdf[exit].into())))
                .collect(),
            thresholds: (0..=STEPS)
                .filter_map(|step| at(f32::from(step) / f32::from(STEPS)))
                .collect(),
            texts: parts
                .iter()
                .map(|tokens| tokens.iter().map(|token| token.gated.clone()).collect())
                .collect(),
        };
        let half = &result.thresholds[usize::from(STEPS / 2)];
        lab.desk.figure("threshold 0.5: mean loops".into(), Some(half.mean_loops.value));
        lab.desk
            .figure("threshold 0.5: agreement with the last".into(), Some(half.agreement.value));
        lab.desk.write_json(&dynamics::path(Self::STAGE), &result)
    }
}
