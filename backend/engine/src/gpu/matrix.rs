//! Weights on a GPU, and the choice of kernel that multiplies by them.

use std::ops::Range;

use burn_backend::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::{bytes::Bytes, server::Handle};
use half::{bf16, f16};
use rayon::prelude::*;

use super::{
    Buffer, Gpu, PAD, bucket,
    kernels::matmul::OUTPUTS,
    launch::Kernel,
    queue::{Word, words},
    wide::Wide,
};
use crate::{
    checkpoint::{Precision, Tensor},
    plan::MAX_ROWS,
};

/// The most rows that the skinny matmul takes, where there is a wide one.
pub const SKINNY_ROWS: usize = 16;
/// Slabs start at multiples of this many outputs, which keeps bindings aligned.
const SLAB_STEP: usize = 256;

/// Weights of [outputs, inputs], in slabs of outputs that each fit a buffer and an axis of a grid.
pub struct Matrix {
    precision: Precision,
    /// `inputs`, padded.
    stride: usize,
    slabs: Vec<(Range<usize>, CubeTensor)>,
}

impl Gpu {
    pub(super) fn upload(&self, parts: &[Tensor], inputs: usize, precision: Precision) -> Matrix {
        let (outputs, stride) = (Tensor::rows(parts, inputs), inputs.next_multiple_of(PAD));
        let row_bytes = stride * precision.bytes();
        let fits = self.client.properties().memory.max_page_size as usize / row_bytes;
        let per_slab = (fits.min(65_535 * OUTPUTS) / SLAB_STEP).max(1) * SLAB_STEP;
        let slab = |(index, rows): (usize, &[(&Tensor, usize)])| {
            let mut words = vec![0u32; rows.len().next_multiple_of(OUTPUTS) * row_bytes / 4];
            words.par_chunks_mut(row_bytes / 4).zip(rows).for_each(|(row, &(tensor, start))| {
                let values = (start..start + inputs).map(|index| tensor.get(index));
                match precision {
                    Precision::F32 => fill(row, values),
                    Precision::F16 => fill(row, values.map(f16::from_f32)),
                    Precision::Bf16 => fill(row, values.map(bf16::from_f32)),
                }
            });
            let content = Bytes::from_elems(words);
            (
                index * per_slab..index * per_slab + rows.len(),
                self.tensor(content.len(), Some(content), DType::U32),
            )
        };
        Matrix {
            precision,
            stride,
            slabs: outputs.chunks(per_slab).enumerate().map(slab).collect(),
        }
    }

    pub(super) fn look_up(&self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        let list = self.list(tokens.iter().copied().map(Word::Plain));
        for (ids, slab) in &table.slabs {
            let arguments = words![table.stride / 4, out.stride / 4, ids.start, ids.len(), list];
            self.launch(
                Kernel::Embed(table.precision),
                tokens.len(),
                1,
                &[&slab.handle, out.handle()],
                &arguments,
            );
        }
    }

    pub(super) fn multiply(&self, rows: usize, x: &Buffer, matrix: &Matrix, out: &Buffer) {
        let &Matrix { precision, stride, .. } = matrix;
        assert!(bucket(rows) <= x.capacity.min(out.capacity) && stride == x.stride);
        let is_skinny = rows <= SKINNY_ROWS || precision == Precision::Bf16;
        let is_halved = !is_skinny && self.tensor_cores && precision == Precision::F16;
        let input = if is_halved { self.halve(rows, x) } else { x.handle().clone() };
        let mut queue = self.queue.borrow_mut();
        for (outputs, slab) in &matrix.slabs {
            if is_skinny {
                let tile = bucket(rows).min(8);
                let grid = [outputs.len().div_ceil(OUTPUTS), bucket(rows) / tile];
                let arguments = words![
                    rows,
                    stride / 4,
                    x.stride / 4,
                    out.stride,
                    outputs.start,
                    outputs.len()
                ];
                queue.push(
                    Kernel::Skinny { precision, tile },
                    grid,
                    &[&input, &slab.handle, out.handle()],
                    &arguments,
                );
            } else {
                let columns = out.handle().clone().offset_start(4 * outputs.start as u64);
                let (buffers, strides) =
                    ([input.clone(), slab.handle.clone(), columns], [x.stride, stride, out.stride]);
                queue.push_wide(Wide {
                    buffers,
                    strides,
                    rows: bucket(rows),
                    outputs: outputs.len(),
                    precision,
                    is_halved,
                });
            }
        }
    }

    fn halve(&self, rows: usize, x: &Buffer) -> Handle {
        let new = || self.buffer_of_zeros(MAX_ROWS * x.stride / 2).handle;
        let halves = self.halves.borrow_mut().entry(x.stride).or_insert_with(new).clone();
        self.launch(Kernel::Halve, rows, 1, &[x.handle(), &halves], &words![x.stride / 4]);
        halves
    }
}

fn fill<T: bytemuck::Pod>(row: &mut [u32], values: impl Iterator<Item = T>) {
    bytemuck::cast_slice_mut(row).iter_mut().zip(values).for_each(|(to, value)| *to = value);
}
