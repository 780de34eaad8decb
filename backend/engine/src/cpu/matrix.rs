//! Weights, repacked into panels so that decoding streams them once and prompts reuse them.

use burn_flex::FlexTensor;
use half::bf16;
use rayon::prelude::*;

use super::{
    Cpu,
    disjoint::Disjoint,
    pairs::{self, Pair},
    product::{Out, Panels, Rows, product},
    simd::Isa,
    storage,
    stored::{Operand, Stored, with_stored},
    threads,
};
use crate::{
    checkpoint::{Precision, Tensor},
    kernels::Buffer,
};

/// The weights of one task, which stay in a core's second-level cache while all rows pass.
const TASK_BYTES: usize = 128 << 10;

pub struct Matrix {
    isa: Isa,
    precision: Precision,
    /// [panels, inputs, panel], where the last panel is padded with zeros.
    tensor: FlexTensor,
    inputs: usize,
    panels: usize,
    is_paired: bool,
}

impl Matrix {
    pub fn pack(isa: Isa, parts: &[Tensor], inputs: usize, precision: Precision) -> Self {
        let outputs = Tensor::rows(parts, inputs);
        let (panel, panels) = (isa.panel(), outputs.len().div_ceil(isa.panel()));
        let tensor = with_stored!(precision, |E| {
            let mut tensor = storage::zeros::<E>(panels * inputs * panel);
            let values = storage::values_mut::<E>(&mut tensor);
            storage::prefer_huge_pages(values);
            let strips = values.par_chunks_mut(inputs * panel).zip(outputs.par_chunks(panel));
            strips.for_each(|(strip, outputs)| transpose(outputs, precision, panel, strip));
            tensor
        });
        Self { isa, precision, tensor, inputs, panels, is_paired: false }
    }

    /// The same weights for products in bf16, if they are of that type and come out even.
    pub fn paired(mut self) -> Self {
        self.is_paired = self.precision == Precision::Bf16 && self.inputs.is_multiple_of(2);
        if self.is_paired {
            let panel = self.isa.panel();
            storage::values_mut::<bf16>(&mut self.tensor)
                .par_chunks_mut(self.inputs * panel)
                .for_each(|strip| pairs::pair_up(strip, panel));
        }
        self
    }

    /// The weights of one output, which for an embedding table is a token's vector.
    pub fn read_row(&self, output: usize, out: &mut [f32]) {
        let panel = self.isa.panel();
        with_stored!(self.precision, |E| {
            let (strip, column) = (
                &storage::values::<E>(&self.tensor)[output / panel * self.inputs * panel..],
                output % panel,
            );
            for (input, x) in out.iter_mut().enumerate() {
                *x = strip[if self.is_paired {
                    (input / 2 * panel + column) * 2 + input % 2
                } else {
                    input * panel + E::place(column, panel)
                }]
                .widen();
            }
        });
    }

    pub fn multiply(&self, rows: usize, x: &Buffer<Cpu>, out: &mut Buffer<Cpu>) {
        let x = Rows { values: x.all(), count: rows, stride: x.stride };
        if self.is_paired {
            let (depth, weights) = (
                self.inputs / 2,
                bytemuck::cast_slice::<bf16, Pair>(storage::values(&self.tensor)),
            );
            return self.spread(
                Rows { values: &pairs::of_rows(x, self.inputs), stride: depth, ..x },
                weights,
                depth,
                out,
            );
        }
        with_stored!(self.precision, |E| self.spread::<E>(
            x,
            storage::values(&self.tensor),
            self.inputs,
            out
        ));
    }

    /// Shares the panels out among the threads.
    fn spread<E: Operand + Sync>(
        &self,
        x: Rows,
        weights: &[E],
        depth: usize,
        out: &mut Buffer<Cpu>,
    ) {
        let (panel, stride) = (self.isa.panel(), out.stride);
        assert!(self.panels * panel <= stride);
        let (values, size) = (&Disjoint::new(out.all_mut()), depth * panel);
        let together = if x.count <= 2 { 4 } else { 1 };
        let per_task = (TASK_BYTES / (size * size_of::<E>())).max(1).next_multiple_of(together);
        threads::each(self.panels.div_ceil(per_task), |task| {
            let first = task * per_task;
            let panels = Panels {
                values: &weights[first * size..],
                count: per_task.min(self.panels - first),
                depth,
                stride: size,
                next: None,
            };
            // SAFETY: each task writes the columns of its own panels.
            unsafe {
                product(
                    self.isa,
                    x,
                    panels,
                    Out { values, start: first * panel, stride, accumulate: false },
                )
            };
        });
    }
}

/// Fills one panel from its outputs, each given as a tensor and the index of its first weight.
fn transpose<E: Stored>(
    outputs: &[(&Tensor, usize)],
    precision: Precision,
    panel: usize,
    strip: &mut [E],
) {
    // In blocks, so that the lines that are being filled stay in the first-level cache.
    const BLOCK: usize = 256;
    for (block, rows) in strip.chunks_mut(BLOCK * panel).enumerate() {
        for (column, &(tensor, start)) in outputs.iter().enumerate() {
            let (start, place) = (start + block * BLOCK, E::place(column, panel));
            let rows = rows.chunks_exact_mut(panel);
            if tensor.precision == precision {
                let weights = tensor.bytes[start * size_of::<E>()..].chunks_exact(size_of::<E>());
                rows.zip(weights)
                    .for_each(|(row, bytes)| row[place] = bytemuck::pod_read_unaligned(bytes));
            } else {
                rows.zip(start..)
                    .for_each(|(row, index)| row[place] = E::narrow(tensor.get(index)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tensor(values: &[f32]) -> Tensor {
        let mut bytes = memmap2::MmapMut::map_anon(size_of_val(values)).unwrap();
        bytes.copy_from_slice(bytemuck::cast_slice(values));
        Tensor { precision: Precision::F32, bytes: bytes.make_read_only().unwrap() }
    }

    #[test]
    fn products_are_exact_on_awkward_sizes() {
        // Small integers, whose products and sums are exact in every precision.
        let mut rng = fastrand::Rng::with_seed(0);
        let mut numbers =
            |count| -> Vec<f32> { (0..count).map(|_| rng.i8(-9..9).into()).collect() };
        for (inputs, outputs) in [(1, 2), (37, 101), (300, 259)] {
            let weights = numbers(outputs * inputs);
            let (first, second) = weights.split_at(outputs / 2 * inputs);
            for isa in Isa::available() {
                // Every instruction set but AVX-512 does pairs in software.
                let may_pair = isa.has_bf16() || isa.name() != "AVX-512";
                for (precision, is_paired) in [
                    (Precision::F32, false),
                    (Precision::F16, false),
                    (Precision::Bf16, false),
                    (Precision::Bf16, may_pair),
                ] {
                    let matrix =
                        Matrix::pack(isa, &[tensor(first), tensor(second)], inputs, precision);
                    let matrix = if is_paired { matrix.paired() } else { matrix };
                    let mut last = vec![0.0; inputs];
                    matrix.read_row(outputs - 1, &mut last);
                    assert_eq!(last, weights[(outputs - 1) * inputs..]);
                    for rows in [1, 2, 3, 4, 5, 6, 7, 8, 13] {
                        let (mut x, mut out) =
                            (Buffer::new(rows, inputs), Buffer::new(rows, outputs));
                        (0..rows).for_each(|row| x.row_mut(row).copy_from_slice(&numbers(inputs)));
                        matrix.multiply(rows, &x, &mut out);
                        for row in 0..rows {
                            let dot =
                                |w: &[f32]| w.iter().zip(x.row(row)).map(|(w, x)| w * x).sum();
                            let plain: Vec<f32> = weights.chunks(inputs).map(dot).collect();
                            assert_eq!(out.row(row), plain, "{isa:?} {precision:?} {rows}");
                        }
                    }
                }
            }
        }
    }
}
