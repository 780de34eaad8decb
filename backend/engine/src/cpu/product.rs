//! The one inner kernel of matmul and attention: rows of f32 times panels of stored numbers.
//!
//! A panel is a strip of columns two vectors wide, stored row after row. Each output is one chain
//! of multiply-adds down its column, so its bits do not depend on the rows or columns around it.

use super::{
    disjoint::Disjoint,
    simd::{Isa, Lanes, with_simd},
    stored::Operand,
};

/// How far ahead of their reading a tile's panels are prefetched, in bytes between them.
const AHEAD: usize = 8192;

/// `count` panels of `depth` rows each, which start `stride` values apart.
#[derive(Clone, Copy)]
pub struct Panels<'a, E> {
    pub values: &'a [E],
    pub count: usize,
    pub depth: usize,
    pub stride: usize,
    /// The panels that are read next, if they do not simply follow. Either are prefetched meanwhile.
    pub next: Option<&'a [E]>,
}

/// `count` rows, which start `stride` values apart.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub stride: usize,
}

/// Where a product goes: from `start`, with rows `stride` apart.
#[derive(Clone, Copy)]
pub struct Out<'a> {
    pub values: &'a Disjoint<'a, f32>,
    pub start: usize,
    pub stride: usize,
    /// Whether the sums go on from what is there.
    pub accumulate: bool,
}

/// Fetches the panels that follow into the second-level cache, a share of them in each strip, so
/// that memory is not idle while later rows reuse these.
#[derive(Clone, Copy)]
struct Fetch {
    at: *const u8,
    /// How far it moves for each row of a panel that is read.
    pace: usize,
}

/// `out = x · panels`
///
/// # Safety
/// No other thread may touch the part of `out` that this writes.
pub unsafe fn product<E: Operand>(isa: Isa, x: Rows, panels: Panels<E>, out: Out) {
    // SAFETY: the caller's promise.
    with_simd!(isa, |simd| unsafe { tiles(simd, x, panels, out) });
}

#[inline(always)]
unsafe fn tiles<S: Lanes, E: Operand>(simd: S, x: Rows, panels: Panels<E>, out: Out) {
    assert!(x.values.len() >= (x.count - 1) * x.stride + panels.depth);
    assert!(
        panels.values.len() >= (panels.count - 1) * panels.stride + panels.depth * 2 * S::LANES
    );
    let has_registers = S::REGISTER_COUNT >= 32;
    let strips = x.count.div_ceil(if has_registers { 8 } else { 6 });
    let bytes = (panels.count * panels.stride * size_of::<E>())
        * usize::from(strips > 1 && panels.next.is_none());
    let mut row = 0;
    for done in 0..strips {
        let rows = (x.count - row).div_ceil(strips - done);
        let fetch = Fetch {
            at: panels.values.as_ptr().cast::<u8>().wrapping_add(bytes + bytes * done / strips),
            pace: (2 * S::LANES * size_of::<E>()).min(bytes).div_ceil(strips),
        };
        // Fewer rows take more panels, to keep enough sums in flight and still fit the registers.
        // SAFETY: the operands' extents are asserted above, and `out` is the caller's promise.
        unsafe {
            match (rows, has_registers) {
                (1, _) => strip::<S, E, 1, 4>(simd, x, row, panels, out, fetch),
                (2, _) => strip::<S, E, 2, 2>(simd, x, row, panels, out, fetch),
                (3, _) => strip::<S, E, 3, 1>(simd, x, row, panels, out, fetch),
                (4, _) => strip::<S, E, 4, 1>(simd, x, row, panels, out, fetch),
                (5, _) => strip::<S, E, 5, 1>(simd, x, row, panels, out, fetch),
                (6, _) | (_, false) => strip::<S, E, 6, 1>(simd, x, row, panels, out, fetch),
                (7, true) => strip::<S, E, 7, 1>(simd, x, row, panels, out, fetch),
                (_, true) => strip::<S, E, 8, 1>(simd, x, row, panels, out, fetch),
            }
        }
        row += rows;
    }
}

/// `R` rows against all panels, `P` at a time.
#[inline(always)]
unsafe fn strip<S: Lanes, E: Operand, const R: usize, const P: usize>(
    simd: S,
    x: Rows,
    row: usize,
    panels: Panels<E>,
    out: Out,
    mut fetch: Fetch,
) {
    let mut panel = 0;
    while panel < panels.count {
        // SAFETY: as for `tiles`.
        panel += unsafe {
            match panels.count - panel {
                left if left >= P => {
                    tile::<S, E, R, P>(simd, x, row, panels, panel, out, &mut fetch)
                }
                2.. if P > 2 => tile::<S, E, R, 2>(simd, x, row, panels, panel, out, &mut fetch),
                _ => tile::<S, E, R, 1>(simd, x, row, panels, panel, out, &mut fetch),
            }
        };
    }
}

/// `R` rows against `P` panels, with the sums in registers. Returns `P`.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "constant bounds unroll into registers")]
unsafe fn tile<S: Lanes, E: Operand, const R: usize, const P: usize>(
    simd: S,
    x: Rows,
    row: usize,
    panels: Panels<E>,
    panel: usize,
    out: Out,
    fetch: &mut Fetch,
) -> usize {
    let width = 2 * S::LANES;
    // SAFETY: as for `tiles`.
    unsafe {
        let target = |r: usize| {
            let part =
                out.values.part(out.start + (row + r) * out.stride + panel * width, P * width);
            part.as_mut_ptr().cast::<[[S::f32s; 2]; P]>()
        };
        let mut sums = [[[simd.splat_f32s(0.0); 2]; P]; R];
        if out.accumulate {
            for r in 0..R {
                sums[r] = target(r).read_unaligned();
            }
        }
        let inputs = x.values.as_ptr().add(row * x.stride);
        let weights = panels.values.as_ptr().add(panel * panels.stride);
        let ahead = panels.next.map_or(AHEAD / P, |next| {
            next.as_ptr().addr().wrapping_sub(panels.values.as_ptr().addr())
        });
        let mut step = std::convert::identity(
            #[inline(always)]
            |k: usize, starts_a_line: bool| {
                // Fewer rows than this are always a single strip.
                if R > 2 && starts_a_line {
                    simd.prefetch_far(fetch.at);
                }
                fetch.at = fetch.at.wrapping_add(P * fetch.pace);
                // All weights are loaded first, so that only one input at a time needs a register.
                let mut columns = [[simd.splat_f32s(0.0); 2]; P];
                for p in 0..P {
                    let at = weights.add(p * panels.stride + k * width);
                    for line in (0..width * size_of::<E>()).step_by(64).filter(|_| starts_a_line) {
                        simd.prefetch(at.wrapping_byte_add(ahead.wrapping_add(line)));
                    }
                    columns[p] = E::load(simd, at);
                }
                for r in 0..R {
                    let input = simd.splat_f32s(*inputs.add(r * x.stride + k));
                    for p in 0..P {
                        sums[r][p][0] = E::multiply_add(simd, input, columns[p][0], sums[r][p][0]);
                        sums[r][p][1] = E::multiply_add(simd, input, columns[p][1], sums[r][p][1]);
                    }
                }
            },
        );
        // In pairs, which halves the arithmetic on addresses.
        for pair in 0..panels.depth / 2 {
            step(2 * pair, true);
            step(2 * pair + 1, width * size_of::<E>() >= 64);
        }
        if panels.depth % 2 == 1 {
            step(panels.depth - 1, false);
        }
        for r in 0..R {
            target(r).write_unaligned(sums[r]);
        }
    }
    P
}
