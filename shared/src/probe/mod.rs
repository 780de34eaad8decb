//! Linear probes: multinomial logistic regression on standardised features.

mod lbfgs;
mod objective;
pub mod trial;
mod weights;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::results::probes::Solved;
use objective::Objective;

/// Rows that one thread sums at a time. Fixed, so that the thread count changes no result.
const CHUNK: usize = 1024;
const MAX_ITERATIONS: usize = 3000;
/// A large fit first takes a few cheap steps on one in this many of its examples.
const THINNING: usize = 7;
const REHEARSALS: usize = 40;

/// Rows of numbers, read on demand so that they need not fit in memory.
pub trait Features: Sync {
    fn width(&self) -> usize;
    fn read(&self, row: usize, out: &mut [f32]);
}

#[derive(Clone, Copy, Debug)]
pub struct Example {
    pub row: usize,
    pub class: usize,
}

/// The scores of the classes are `weight · ((h - mu) / sd) + bias`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Probe {
    /// [classes, width]
    pub weight: Vec<f32>,
    pub bias: Vec<f32>,
    pub mu: Vec<f32>,
    pub sd: Vec<f32>,
}

impl Probe {
    /// Minimises mean cross-entropy + `l2`/2 · ‖weight‖², and calls `tick` after each iteration.
    pub fn fit(
        features: &dyn Features,
        examples: &[Example],
        classes: usize,
        l2: f64,
        tick: &mut dyn FnMut(),
    ) -> (Self, Solved) {
        let (mu, sd) = moments(features, examples);
        let objective = Objective::new(features, &mu, &sd, classes).keeping(examples);
        let mut point = vec![0.0; classes * (features.width() + 1)];
        let mut history = lbfgs::History::default();
        if examples.len() > 32 * CHUNK {
            // In runs, so that a token's loops stay together.
            let sample: Vec<_> = examples.chunks(64).step_by(THINNING).flatten().copied().collect();
            lbfgs::minimise(
                &mut point,
                &mut history,
                REHEARSALS,
                |at| objective.at(at, &sample, l2),
                tick,
            );
        }
        let convergence = lbfgs::minimise(
            &mut point,
            &mut history,
            MAX_ITERATIONS,
            |at| objective.at(at, examples, l2),
            tick,
        );
        let mut weight: Vec<_> = point.iter().map(|&x| x as f32).collect();
        let bias = weight.split_off(classes * features.width());
        (Self { weight, bias, mu, sd }, convergence)
    }

    /// For each example's row, the score of each class, up to a constant.
    fn scores(&self, features: &dyn Features, examples: &[Example]) -> Vec<f32> {
        let objective = Objective::new(features, &self.mu, &self.sd, self.bias.len());
        objective.scores(&self.weight, &self.bias, examples)
    }

    /// For each example's row, the probability of each class.
    pub fn probabilities(&self, features: &dyn Features, examples: &[Example]) -> Vec<f32> {
        let scores = self.scores(features, examples);
        let of_row = |row: &[f32]| {
            Vec::from_iter(
                row.iter()
                    .map(|own| row.iter().map(|other| (other - own).exp()).sum::<f32>().recip()),
            )
        };
        scores.chunks(self.bias.len()).flat_map(of_row).collect()
    }

    /// The best class for each example's row.
    pub fn predict(&self, features: &dyn Features, examples: &[Example]) -> Vec<usize> {
        let best = |scores: &[f32]| {
            (0..scores.len()).fold(0, |a, b| if scores[b] > scores[a] { b } else { a })
        };
        self.scores(features, examples).chunks(self.bias.len()).map(best).collect()
    }

    pub fn classify(&self, row: &[f32]) -> usize {
        self.predict(
            &Table { width: row.len(), values: row.into() },
            &[Example { row: 0, class: 0 }],
        )[0]
    }
}

/// Rows in memory.
#[derive(Clone)]
pub struct Table {
    pub width: usize,
    pub values: Vec<f32>,
}

impl Features for Table {
    fn width(&self) -> usize {
        self.width
    }

    fn read(&self, row: usize, out: &mut [f32]) {
        out.copy_from_slice(&self.values[row * self.width..][..self.width]);
    }
}

/// Each feature's mean and deviation. A constant feature has deviation 1, as in scikit-learn.
fn moments(features: &dyn Features, examples: &[Example]) -> (Vec<f32>, Vec<f32>) {
    let width = features.width();
    // Sums are taken around the first row, so that a large mean cannot swamp a small variance.
    let mut origin = vec![0.0; width];
    features.read(examples[0].row, &mut origin);
    let sums = sum_chunks(examples, 2 * width, |chunk| {
        let (mut row, mut sums) = (vec![0.0; width], vec![0.0; 2 * width]);
        let (firsts, seconds) = sums.split_at_mut(width);
        for example in chunk {
            features.read(example.row, &mut row);
            for (((x, o), first), second) in
                row.iter().zip(&origin).zip(&mut *firsts).zip(&mut *seconds)
            {
                let offset = f64::from(*x) - f64::from(*o);
                *first += offset;
                *second += offset * offset;
            }
        }
        sums
    });
    let count = examples.len() as f64;
    let of_feature = |j: usize| {
        let mean = sums[j] / count;
        let sd = (sums[width + j] / count - mean * mean).sqrt() as f32;
        ((f64::from(origin[j]) + mean) as f32, if sd.is_normal() { sd } else { 1.0 })
    };
    (0..width).map(of_feature).unzip()
}

/// Adds up a vector computed from each chunk of examples, in parallel but in a fixed order.
fn sum_chunks(
    examples: &[Example],
    length: usize,
    of_chunk: impl Fn(&[Example]) -> Vec<f64> + Sync + Send,
) -> Vec<f64> {
    let mut total = vec![0.0; length];
    // A round at a time bounds the memory that the partial sums take.
    for round in examples.chunks(CHUNK * 128) {
        for part in round.par_chunks(CHUNK).map(&of_chunk).collect::<Vec<_>>() {
            total.iter_mut().zip(part).for_each(|(sum, x)| *sum += x);
        }
    }
    total
}
