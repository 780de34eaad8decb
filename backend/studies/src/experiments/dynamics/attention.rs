//! Where each head attends in each loop, and how much that changes from one loop to the next.

use engine::{Outcome, checkpoint::Tokenizer};
use half::f16;
use serde::{Deserialize, Serialize};
use shared::{
    geometry::Geometry,
    manifest::Stage,
    npy,
    request::{Read, Request},
    results::dynamics::{self, Attention, Cells},
    site::Part,
    stats::grouped_mean,
};

use super::excerpts::{Excerpt, Gathered, Measure};
use crate::{Result, experiments::Lab};

#[derive(Serialize)]
pub struct Heads;

#[derive(Serialize, Deserialize)]
pub struct Tally {
    queries: usize,
    heads: Cells<Sums>,
}

/// Over an excerpt's queries.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Sums {
    entropy: f64,
    sink: f64,
    change: f64,
    other_head: f64,
}

fn total_variation(p: &[f32], q: &[f32]) -> f64 {
    p.iter().zip(q).map(|(p, q)| f64::from((p - q).abs())).sum::<f64>() / 2.0
}

impl Measure for Heads {
    const STAGE: Stage = Stage::Attention;
    type Part = Tally;

    fn bytes(&self, model: &Geometry, length: usize) -> usize {
        model.loops * model.core.len() * model.heads * (length + 8)
    }

    fn request(&self, model: &Geometry, excerpt: &Excerpt) -> Request {
        excerpt.request(
            model.core.clone().map(|layer| (Part::AttnProbs.at(layer).into(), Read::Values)),
        )
    }

    fn reduce(
        &self,
        model: &Geometry,
        excerpt: &Excerpt,
        outcome: &Outcome,
        _: &Tokenizer,
    ) -> Tally {
        let mut heads =
            vec![vec![vec![Sums::default(); model.heads]; model.core.len()]; model.loops];
        for loops in outcome.readings.chunks(model.loops) {
            let (layer, keys) = (loops[0].tap, loops[0].position + 1);
            let pattern = |in_loop: usize, head: usize| {
                &loops[in_loop].numbers()[head % model.heads * keys..][..keys]
            };
            for (in_loop, layers) in heads.iter_mut().enumerate() {
                for (head, sums) in layers[layer].iter_mut().enumerate() {
                    let own = pattern(in_loop, head);
                    sums.entropy -= own
                        .iter()
                        .filter(|&&p| p > 0.0)
                        .map(|p| f64::from(p * p.ln()))
                        .sum::<f64>();
                    sums.sink += f64::from(own[0]);
                    sums.change += total_variation(own, pattern(in_loop.saturating_sub(1), head));
                    sums.other_head +=
                        total_variation(own, pattern(in_loop.saturating_sub(1), head + 1));
                }
            }
        }
        Tally { queries: excerpt.positions.len(), heads }
    }

    fn store(
        &self,
        lab: &mut Lab,
        Gathered { parts, first, extent, seed }: Gathered<Tally>,
    ) -> Result<()> {
        let model = lab.engine.geometry.clone();
        let by_head = |from: usize, pick: fn(&Sums) -> f64| -> Cells<f64> {
            let of = |in_loop: usize, layer: usize, head: usize| {
                parts.iter().map(|part| pick(&part.heads[in_loop][layer][head])).sum::<f64>()
                    / extent.tokens as f64
            };
            let of_layer =
                |in_loop, layer| (0..model.heads).map(|head| of(in_loop, layer, head)).collect();
            (from..model.loops)
                .map(|in_loop| {
                    (0..model.core.len()).map(|layer| of_layer(in_loop, layer)).collect()
                })
                .collect()
        };
        let by_loop = |pick: fn(&Sums) -> f64| {
            let of_part = |part: &Tally, in_loop: usize| {
                let sum: f64 = part.heads[in_loop].iter().flatten().map(pick).sum();
                vec![sum / (part.queries * model.core.len() * model.heads) as f64; part.queries]
            };
            (1..model.loops)
                .filter_map(|in_loop| {
                    grouped_mean(parts.iter().map(|part| of_part(part, in_loop)), seed)
                })
                .collect()
        };
        let result = Attention {
            extent,
            layers: model.core.clone().collect(),
            entropy: by_head(0, |sums| sums.entropy),
            sink: by_head(0, |sums| sums.sink),
            change: by_head(1, |sums| sums.change),
            mean_change: by_loop(|sums| sums.change),
            other_head: by_loop(|sums| sums.other_head),
            tokens: first.tokens[..first.positions.end]
                .iter()
                .map(|&id| lab.checkpoint.tokenizer.piece(id))
                .collect(),
            queries: first.positions.len(),
        };
        for (to, change) in (2..).zip(&result.mean_change) {
            lab.desk.figure(format!("loop {to}: attention change"), Some(change.value));
        }
        self.store_patterns(lab, &model, &first)?;
        lab.desk.write_json(&dynamics::path(Self::STAGE), &result)
    }
}

impl Heads {
    /// Patterns are large, so no part holds them: the one excerpt that is shown is read again.
    fn store_patterns(&self, lab: &mut Lab, model: &Geometry, excerpt: &Excerpt) -> Result<()> {
        let readings = lab.run([self.request(model, excerpt)], 0.0)?.remove(0).readings;
        let shape @ [_, heads, queries, keys] =
            [model.loops, model.heads, excerpt.positions.len(), excerpt.positions.end];
        for (tap, layer) in model.core.clone().enumerate() {
            let mut values = vec![f16::ZERO; shape.iter().product()];
            for (index, reading) in readings.iter().filter(|reading| reading.tap == tap).enumerate()
            {
                let (query, in_loop) = (index / model.loops, index % model.loops);
                for (head, pattern) in reading.numbers().chunks(reading.position + 1).enumerate() {
                    let row = &mut values[((in_loop * heads + head) * queries + query) * keys..];
                    row.iter_mut().zip(pattern).for_each(|(to, &p)| *to = f16::from_f32(p));
                }
            }
            lab.desk.write(&dynamics::pattern_path(layer), &npy::file(&shape, &values))?;
        }
        Ok(())
    }
}
