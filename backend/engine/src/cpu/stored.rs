//! The number types in which weights and the cache are kept, and that kernels widen in registers.

use half::{bf16, f16};

use super::simd::Lanes;

/// Runs `$body` with `$stored` as the type of a [`Precision`](crate::checkpoint::Precision).
macro_rules! with_stored {
    ($precision:expr, |$stored:ident| $body:expr) => {
        match $precision {
            $crate::checkpoint::Precision::F32 => {
                type $stored = f32;
                $body
            }
            $crate::checkpoint::Precision::F16 => {
                type $stored = half::f16;
                $body
            }
            $crate::checkpoint::Precision::Bf16 => {
                type $stored = half::bf16;
                $body
            }
        }
    };
}
pub(super) use with_stored;

/// What the rows of a panel are made of.
pub trait Operand: bytemuck::Pod {
    /// One row of a panel, in column order.
    ///
    /// # Safety
    /// The row must be readable.
    unsafe fn load<S: Lanes>(simd: S, row: *const Self) -> [S::f32s; 2];

    #[inline(always)]
    fn multiply_add<S: Lanes>(simd: S, input: S::f32s, weights: S::f32s, sums: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(input, weights, sums)
    }
}

pub trait Stored: Operand + burn_backend::Element {
    fn narrow(x: f32) -> Self;
    fn widen(self) -> f32;

    /// Where a column stands within a row of a panel.
    #[inline(always)]
    fn place(column: usize, _panel: usize) -> usize {
        column
    }
}

impl Stored for f32 {
    fn narrow(x: f32) -> Self {
        x
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Operand for f32 {
    #[inline(always)]
    unsafe fn load<S: Lanes>(_: S, row: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { row.cast::<[S::f32s; 2]>().read_unaligned() }
    }
}

impl Stored for f16 {
    /// An overflow becomes NaN, which reaches the output. An infinite key could be softmaxed away.
    #[inline(always)]
    fn narrow(x: f32) -> Self {
        Some(f16::from_f32(x)).filter(|x| x.is_finite()).unwrap_or(f16::NAN)
    }

    fn widen(self) -> f32 {
        self.into()
    }
}

impl Operand for f16 {
    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, row: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        unsafe { [simd.widen_f16(row), simd.widen_f16(row.add(S::LANES))] }
    }
}

impl Stored for bf16 {
    fn narrow(x: f32) -> Self {
        bf16::from_f32(x)
    }

    fn widen(self) -> f32 {
        self.into()
    }

    /// The two vectors are interleaved, so that each lane holds one value of each.
    #[inline(always)]
    fn place(column: usize, panel: usize) -> usize {
        if column < panel / 2 { 2 * column } else { 2 * column + 1 - panel }
    }
}

impl Operand for bf16 {
    #[inline(always)]
    unsafe fn load<S: Lanes>(simd: S, row: *const Self) -> [S::f32s; 2] {
        // SAFETY: the caller's promise.
        simd.unpair(unsafe { row.cast::<S::f32s>().read_unaligned() })
    }
}
