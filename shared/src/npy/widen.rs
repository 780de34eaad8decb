//! Floats of other widths.

use std::hint::black_box;

use half::{f16, slice::HalfFloatSliceExt};

pub fn halves(halves: &[f16], out: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        // SAFETY: the CPU has the feature.
        return unsafe { with_f16c(halves, out) };
    }
    if cfg!(target_arch = "wasm32") {
        without_branches(halves, out)
    } else {
        halves.convert_to_f32_slice(out)
    }
}

/// The library makes a call for every eight values, which would be a third of a probe's time.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx,f16c")]
fn with_f16c(halves: &[f16], out: &mut [f32]) {
    let ((halves, rest), (out, out_rest)) = (halves.as_chunks::<8>(), out.as_chunks_mut::<8>());
    for (out, &eight) in out.iter_mut().zip(halves) {
        *out = bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(eight)));
    }
    rest.convert_to_f32_slice(out_rest);
}

/// WASM has no instruction for this, and this form vectorises. A NaN becomes an infinity.
fn without_branches(halves: &[f16], out: &mut [f32]) {
    // 2^112 is the gap between the exponent biases. Chromium would rebuild constants in each turn.
    let (mask, up, down) = black_box((0x8fff_e000_u32, 2f32.powi(112), 2f32.powi(-112)));
    for (x, half) in out.iter_mut().zip(halves) {
        let moved = f32::from_bits((i32::from(half.to_bits() as i16) << 13) as u32 & mask);
        // Going up a second time overflows just what f16 holds as not finite.
        *x = moved * up * up * down;
    }
}

/// NumPy's `longdouble`. Files do not say which of its two formats they hold, so this follows
/// NumPy, which reads that of the machine: IEEE's binary128 on Arm, and elsewhere x86's 80 bits.
pub fn long_double(item: &[u8]) -> f64 {
    let bits: u128 = bytemuck::pod_read_unaligned(item);
    let (top, mantissa) = match cfg!(target_arch = "aarch64") {
        true => ((bits >> 112) as i16, 1 << 63 | (bits << 16 >> 65) as u64),
        false => ((bits >> 64) as i16, bits as u64),
    };
    (mantissa as f64 * 2f64.powi(-63)).copysign(top.into())
        * 2f64.powi(i32::from(top & 0x7fff) - 16_383)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn widening_is_exact_for_every_half() {
        let (all, mut wide) =
            (Vec::from_iter((1..=u16::MAX).map(f16::from_bits)), vec![0.0; 65_535]);
        for widen in [halves, without_branches] {
            widen(&all, &mut wide);
            for (half, wide) in all.iter().zip(&wide) {
                assert!(
                    wide.to_bits() == half.to_f32().to_bits() || half.is_nan() && !wide.is_finite()
                );
            }
        }
    }
}
