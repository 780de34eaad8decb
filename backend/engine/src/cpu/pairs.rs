//! Products in bf16, for CPUs that multiply two pairs of them in each lane at once.
//!
//! Two rows of a panel become one row of pairs, and the inputs are rounded and paired likewise.
//! The product's kernel then moves pairs as if they were f32, at half the depth.

use half::bf16;

use super::{
    disjoint::Disjoint,
    product::Rows,
    simd::{Isa, Lanes, with_simd},
    stored::{Operand, Stored},
    threads,
};

/// One column's weights for two consecutive inputs.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Pair([bf16; 2]);

impl Operand for Pair {
    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, row: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller's promise, and a pair is as wide as an f32.
        unsafe { f32::load(simd, row.cast()) }
    }

    #[inline(always)]
    fn multiply_add<S: Lanes>(simd: S, input: S::f32s, weights: S::f32s, sums: S::f32s) -> S::f32s {
        simd.dot_pairs(input, weights, sums)
    }
}

/// Rearranges panels, which have an even number of rows, into pairs.
pub fn pair_up(panels: &mut [bf16], panel: usize) {
    let mut rows = vec![bf16::ZERO; 2 * panel];
    for pairs in panels.chunks_exact_mut(2 * panel) {
        rows.copy_from_slice(pairs);
        for (index, weight) in pairs.iter_mut().enumerate() {
            *weight = rows[index % 2 * panel + bf16::place(index / 2, panel)];
        }
    }
}

/// The first `width` values of each row, as pairs in the bits of an f32.
pub fn of_rows(x: Rows, width: usize) -> Vec<f32> {
    let depth = width / 2;
    let mut pairs = vec![0.0; x.count * depth];
    let out = Disjoint::new(&mut pairs);
    threads::each(x.count, |row| {
        // SAFETY: each task has a row of its own.
        let halves: &mut [bf16] = bytemuck::cast_slice_mut(unsafe { out.part(row * depth, depth) });
        with_simd!(Isa::best(), |_| {
            for (half, &x) in halves.iter_mut().zip(&x.values[row * x.stride..][..width]) {
                *half = bf16::from_f32(x);
            }
        });
    });
    pairs
}
