//! The paged cache, and attention over it.
//!
//! Within a page, a head's keys are panels of positions and its values are panels of dimensions.
//! Both products of attention are then the matmul's own kernel, at any head size.

use std::cell::RefCell;

use burn_flex::FlexTensor;
use shared::geometry::Geometry;

use super::{
    Cpu,
    disjoint::Disjoint,
    math,
    product::{Out, Panels, Rows, product},
    simd::{Isa, with_simd},
    storage,
    stored::{Stored, with_stored},
    threads,
};
use crate::{
    checkpoint::Precision,
    kernels::Buffer,
    plan::{Action, Hook, PAGE, Row, Step},
};

/// Queries that share one read of a head's keys and values.
const QUERIES: usize = 24;

pub struct Pages {
    layout: Layout,
    precision: Precision,
    /// [pages, kv heads, keys and then values]
    tensor: FlexTensor,
}

#[derive(Clone, Copy)]
pub struct Layout {
    isa: Isa,
    panel: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    /// `head_dim`, in whole panels.
    padded: usize,
}

impl Layout {
    pub fn new(isa: Isa, &Geometry { heads, kv_heads, head_dim, .. }: &Geometry) -> Self {
        let panel = isa.panel();
        Self { isa, panel, heads, kv_heads, head_dim, padded: head_dim.next_multiple_of(panel) }
    }

    pub fn less_padding(&self, bytes: usize) -> usize {
        bytes / (self.head_dim + self.padded) * 2 * self.head_dim
    }

    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    fn keys(&self, page: u32, kv_head: usize) -> usize {
        (page as usize * self.kv_heads + kv_head) * PAGE * (self.head_dim + self.padded)
    }

    fn values(&self, page: u32, kv_head: usize) -> usize {
        self.keys(page, kv_head) + PAGE * self.head_dim
    }
}

/// A thread's queries, their scores and their results.
#[derive(Default)]
struct Scratch {
    queries: Vec<f32>,
    scores: Vec<f32>,
    mixed: Vec<f32>,
}

thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());

impl Pages {
    pub fn new(isa: Isa, count: usize, model: &Geometry, precision: Precision) -> Self {
        let layout = Layout::new(isa, model);
        let tensor = with_stored!(precision, |E| storage::zeros::<E>(layout.keys(count as u32, 0)));
        Self { layout, precision, tensor }
    }

    pub fn rope_and_write(&mut self, step: &Step, qkv: &mut Buffer<Cpu>) {
        let layout @ Layout { isa, panel, heads, kv_heads, head_dim, .. } = self.layout;
        with_stored!(self.precision, |E| {
            let cache = Disjoint::new(storage::values_mut::<E>(&mut self.tensor));
            super::each_row(step.rows.len(), qkv, |index, qkv| {
                with_simd!(isa, |_| {
                    let (rotated, values) = qkv.split_at_mut((heads + kv_heads) * head_dim);
                    let (cos, sin) =
                        step.rotations[index * head_dim..][..head_dim].split_at(head_dim / 2);
                    for head in rotated.chunks_exact_mut(head_dim) {
                        let (first, second) = head.split_at_mut(head_dim / 2);
                        for ((a, b), (cos, sin)) in
                            first.iter_mut().zip(second).zip(cos.iter().zip(sin))
                        {
                            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                        }
                    }

                    let row = &step.rows[index];
                    let (page, at) = (step.pages_of(row)[row.position / PAGE], row.position % PAGE);
                    // SAFETY: no two rows of a step have the same position of the same page.
                    let write = |index, x| unsafe { cache.part(index, 1)[0] = E::narrow(x) };
                    let keys = rotated[heads * head_dim..].chunks_exact(head_dim);
                    for (head, (key, value)) in keys.zip(values.chunks_exact(head_dim)).enumerate()
                    {
                        let start = layout.keys(page, head)
                            + at / panel * head_dim * panel
                            + E::place(at % panel, panel);
                        for (dimension, &x) in key.iter().enumerate() {
                            write(start + dimension * panel, x);
                        }
                        for (strip, value) in value.chunks(panel).enumerate() {
                            let start = layout.values(page, head) + (strip * PAGE + at) * panel;
                            for (column, &x) in value.iter().enumerate() {
                                write(start + E::place(column, panel), x);
                            }
                        }
                    }
                })
            });
        });
    }

    pub fn attend(&self, step: &Step, qkv: &Buffer<Cpu>, out: &mut Buffer<Cpu>) {
        let Layout { kv_heads, head_dim, padded, .. } = self.layout;
        let group = self.layout.group();
        // A block multiplies its later rows' values by zero, and a NaN among them must not reach an
        // earlier page, which other sequences may share.
        let sequences =
            step.rows.chunk_by(|a, b| (a.table, a.position / PAGE) == (b.table, b.position / PAGE));
        let (mut blocks, mut first) = (Vec::new(), 0);
        for rows in sequences.flat_map(|rows| rows.chunks(QUERIES.div_ceil(group))) {
            blocks.push((first, rows));
            first += rows.len();
        }
        let (stride, out) = (out.stride, Disjoint::new(out.all_mut()));
        threads::each(blocks.len() * kv_heads, |task| {
            let ((first, rows), kv_head) = (blocks[task / kv_heads], task % kv_heads);
            SCRATCH.with_borrow_mut(|scratch| {
                self.weigh(step, first, rows, kv_head, qkv, scratch);
                self.mix(step, rows, kv_head, scratch);
                for (query, mixed) in scratch.mixed.chunks(padded).enumerate() {
                    let start = (first + query / group) * stride
                        + (kv_head * group + query % group) * head_dim;
                    // SAFETY: each task has rows and heads of its own.
                    unsafe { out.part(start, head_dim) }.copy_from_slice(&mixed[..head_dim]);
                }
            });
        });
    }

    pub fn probabilities(
        &self,
        step: &Step,
        hooks: &[Hook],
        qkv: &Buffer<Cpu>,
        readings: &mut [f32],
    ) {
        let mut scratch = Scratch::default();
        for hook in hooks {
            let Action::Copy { mut to } = hook.action else {
                unreachable!("attention is only read whole")
            };
            let length = step.rows[hook.row].position + 1;
            for kv_head in 0..self.layout.kv_heads {
                self.weigh(step, hook.row, &step.rows[hook.row..][..1], kv_head, qkv, &mut scratch);
                for scores in scratch.scores.chunks(length.next_multiple_of(PAGE)) {
                    readings[to..][..length].copy_from_slice(&scores[..length]);
                    to += length;
                }
            }
        }
    }

    /// Leaves softmax(q kᵀ / √head_dim) in `scores`, for the heads of some rows that share `kv_head`.
    fn weigh(
        &self,
        step: &Step,
        first: usize,
        rows: &[Row],
        kv_head: usize,
        qkv: &Buffer<Cpu>,
        scratch: &mut Scratch,
    ) {
        let Layout { isa, panel, head_dim, .. } = self.layout;
        let (group, pages) = (self.layout.group(), step.pages_of(&rows[rows.len() - 1]));
        scratch.queries.clear();
        for index in first..first + rows.len() {
            scratch
                .queries
                .extend(&qkv.row(index)[kv_head * group * head_dim..][..group * head_dim]);
        }
        let queries =
            Rows { values: &scratch.queries, count: rows.len() * group, stride: head_dim };
        let stride = pages.len() * PAGE;
        scratch.scores.resize(queries.count * stride, 0.0);
        let scores = &Disjoint::new(&mut scratch.scores);
        with_stored!(self.precision, |E| {
            let cache = storage::values::<E>(&self.tensor);
            for (index, &page) in pages.iter().enumerate() {
                let values = &cache[self.layout.keys(page, kv_head)..];
                let keys = Panels {
                    values,
                    count: PAGE / panel,
                    depth: head_dim,
                    stride: head_dim * panel,
                    next: Some(
                        &cache[pages
                            .get(index + 1)
                            .map_or(self.layout.values(pages[0], kv_head), |&next| {
                                self.layout.keys(next, kv_head)
                            })..],
                    ),
                };
                let out = Out { values: scores, start: index * PAGE, stride, accumulate: false };
                // SAFETY: the scratch is this thread's own.
                unsafe { product(isa, queries, keys, out) };
            }
        });
        with_simd!(isa, |_| {
            for (query, scores) in scratch.scores.chunks_mut(stride).enumerate() {
                let (past, future) = scores.split_at_mut(rows[query / group].position + 1);
                math::softmax(past, (head_dim as f32).sqrt().recip());
                future.fill(0.0);
            }
        });
    }

    /// Leaves `scores` · v in `mixed`.
    fn mix(&self, step: &Step, rows: &[Row], kv_head: usize, scratch: &mut Scratch) {
        let Layout { isa, panel, padded, .. } = self.layout;
        let (last, count) = (&rows[rows.len() - 1], rows.len() * self.layout.group());
        let pages = step.pages_of(last);
        scratch.mixed.resize(count * padded, 0.0);
        let mixed = &Disjoint::new(&mut scratch.mixed);
        with_stored!(self.precision, |E| {
            let cache = storage::values::<E>(&self.tensor);
            for (index, &page) in pages.iter().enumerate() {
                let scores = Rows {
                    values: &scratch.scores[index * PAGE..],
                    count,
                    stride: pages.len() * PAGE,
                };
                // The rest of the last page may hold anything, so it is not even multiplied by zero.
                let depth = PAGE.min(last.position + 1 - index * PAGE);
                let values = &cache[self.layout.values(page, kv_head)..];
                let next = Some(
                    &cache[self.layout.values(*pages.get(index + 1).unwrap_or(&page), kv_head)..],
                );
                let values =
                    Panels { values, count: padded / panel, depth, stride: PAGE * panel, next };
                let out = Out { values: mixed, start: 0, stride: padded, accumulate: index > 0 };
                // SAFETY: the scratch is this thread's own.
                unsafe { product(isa, scores, values, out) };
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use shared::geometry::{Family, Section};

    use super::*;

    #[test]
    fn attention_matches_a_plain_version_over_scattered_pages() {
        let (heads, kv_heads, head_dim, length) = (6, 2, 10, 2 * PAGE + 5);
        let model = Geometry {
            family: Family::Ouro,
            layers: 1,
            core: 0..1,
            loops: 1,
            hidden: 1,
            intermediate: 1,
            heads,
            kv_heads,
            head_dim,
            vocab: 1,
            context: length,
        };
        let mut step = Step { pages: vec![3, 0, 2], ..Step::new(Section::Core, 0..1) };
        step.rows.extend((0..length).map(|position| Row {
            position,
            table: 0,
            from: 0,
            to: 0,
            origin: 0,
            damping: 1.0,
        }));
        let mut qkv = Buffer::new(length, 10 * head_dim);
        let mut rng = fastrand::Rng::with_seed(0);
        for row in 0..length {
            // Sixteenths are exact in every precision, and these angles are zero.
            qkv.row_mut(row).fill_with(|| f32::from(rng.i8(-32..32)) / 16.0);
            step.rotations.extend([[1.0; 5], [0.0; 5]].concat());
        }
        for isa in Isa::available() {
            for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
                let (mut cache, mut out) =
                    (Pages::new(isa, 4, &model, precision), Buffer::new(length, heads * head_dim));
                cache.rope_and_write(&step, &mut qkv);
                cache.attend(&step, &qkv, &mut out);
                let head = |row, index: usize| &qkv.row(row)[index * head_dim..][..head_dim];
                for (row, q) in (0..length).flat_map(|row| (0..heads).map(move |q| (row, q))) {
                    let (k, v) = (heads + q / 3, heads + kv_heads + q / 3);
                    let weight =
                        |past| (math::dot(head(row, q), head(past, k)) / 10f32.sqrt()).exp();
                    let total: f32 = (0..=row).map(weight).sum();
                    for d in 0..head_dim {
                        let plain: f32 =
                            (0..=row).map(|past| weight(past) * head(past, v)[d] / total).sum();
                        assert!(
                            (out.row(row)[q * head_dim + d] - plain).abs() < 1e-5,
                            "{isa:?} {precision:?}"
                        );
                    }
                }
            }
        }
    }
}
