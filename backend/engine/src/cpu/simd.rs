//! The instruction sets, and what the kernels need of each.

use std::sync::LazyLock;

use half::f16;
use pulp::Simd;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Scalar(pulp::Scalar),
    /// AVX-512's width in software, so that any machine tests the kernels at that width.
    #[cfg(test)]
    Emulated(pulp::Scalar512b),
}

/// Compiles `$body` for each instruction set, and runs it with `$simd` bound to `$isa`.
/// All that it calls must be `#[inline(always)]` to take part.
macro_rules! with_simd {
    ($isa:expr, |$simd:pat_param| $body:expr) => {{
        use $crate::cpu::simd::Lanes;
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx512(simd) => simd.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::simd::Isa::Avx2(simd) => simd.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::simd::Isa::Neon(simd) => simd.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            $crate::cpu::simd::Isa::Scalar(simd) => simd.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(test)]
            $crate::cpu::simd::Isa::Emulated(simd) => simd.enable(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    }};
}
pub(super) use with_simd;

impl Isa {
    /// Widest first.
    pub fn available() -> Vec<Self> {
        let mut all = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("f16c") {
            all.extend(pulp::x86::V4::try_new().map(Self::Avx512));
            all.extend(pulp::x86::V3::try_new().map(Self::Avx2));
        }
        #[cfg(target_arch = "aarch64")]
        all.extend(pulp::aarch64::Neon::try_new().map(Self::Neon));
        all.push(Self::Scalar(pulp::Scalar));
        #[cfg(test)]
        all.push(Self::Emulated(pulp::Scalar512b));
        all
    }

    pub fn best() -> Self {
        static BEST: LazyLock<Isa> = LazyLock::new(|| Isa::available()[0]);
        *BEST
    }

    /// Whether [`Lanes::dot_pairs`] is one instruction.
    pub fn has_bf16(self) -> bool {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => is_x86_feature_detected!("avx512bf16"),
            _ => false,
        }
    }

    pub fn name(self) -> &'static str {
        with_simd!(self, |simd| simd.name())
    }

    /// Columns in a panel: two vectors.
    pub fn panel(self) -> usize {
        with_simd!(self, |simd| 2 * simd.lanes())
    }
}

/// What the kernels need beyond [`Simd`].
pub trait Lanes: Simd {
    const LANES: usize = size_of::<Self::f32s>() / size_of::<f32>();

    fn name(self) -> &'static str;

    fn lanes(self) -> usize {
        Self::LANES
    }

    /// Runs `work` with this instruction set enabled.
    #[inline(always)]
    fn enable<T>(self, work: impl FnOnce(Self) -> T) -> T {
        work(self)
    }

    /// # Safety
    /// A vector's worth of values must be readable.
    #[inline(always)]
    unsafe fn widen_f16(self, from: *const f16) -> Self::f32s {
        let mut vector = self.splat_f32s(0.0);
        for (lane, x) in bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut vector))
            .iter_mut()
            .enumerate()
        {
            // SAFETY: the caller's promise.
            *x = unsafe { from.add(lane).read() }.to_f32();
        }
        vector
    }

    /// Adds to each lane of `sums` the dot product of the two bf16 pairs in that lane.
    #[inline(always)]
    fn dot_pairs(self, a: Self::f32s, b: Self::f32s, sums: Self::f32s) -> Self::f32s {
        let ([a_low, a_high], [b_low, b_high]) = (self.unpair(a), self.unpair(b));
        self.mul_add_e_f32s(a_low, b_low, self.mul_add_e_f32s(a_high, b_high, sums))
    }

    /// A bf16 is the top half of an f32, so a shift widens one of a pair and a mask the other.
    #[inline(always)]
    fn unpair(self, pairs: Self::f32s) -> [Self::f32s; 2] {
        let pairs = self.transmute_u32s_f32s(pairs);
        let low = self.wrapping_dyn_shl_u32s(pairs, self.splat_u32s(16));
        let high = self.and_u32s(pairs, self.splat_u32s(0xffff_0000));
        [self.transmute_f32s_u32s(low), self.transmute_f32s_u32s(high)]
    }

    /// Asks for a cache line. Any address will do.
    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0);
        }
    }

    /// The same, for a line that is not needed soon.
    #[inline(always)]
    fn prefetch_far<T>(self, _address: *const T) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch never faults.
        unsafe {
            std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1);
        }
    }
}

impl Lanes for pulp::Scalar {
    fn name(self) -> &'static str {
        "no SIMD"
    }
}

#[cfg(test)]
impl Lanes for pulp::Scalar512b {
    fn name(self) -> &'static str {
        "emulated"
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::{
        asm,
        x86_64::{__m512, _mm256_cvtph_ps, _mm512_cvtph_ps},
    };

    use super::{Lanes, f16};

    macro_rules! lanes {
        ($token:ty, $name:literal, $features:literal, $widen:ident, $halves:ty $(, $more:item)?) => {
            impl Lanes for $token {
                fn name(self) -> &'static str {
                    $name
                }

                $($more)?

                #[inline(always)]
                fn enable<T>(self, work: impl FnOnce(Self) -> T) -> T {
                    #[target_feature(enable = $features)]
                    fn enabled<T>(token: $token, work: impl FnOnce($token) -> T) -> T {
                        work(token)
                    }
                    // SAFETY: the token proves these features, and `Isa` has checked F16C.
                    unsafe { enabled(self, work) }
                }

                #[inline(always)]
                unsafe fn widen_f16(self, from: *const f16) -> Self::f32s {
                    // SAFETY: as above, and the caller's promise.
                    pulp::cast!(unsafe { $widen(from.cast::<$halves>().read_unaligned()) })
                }
            }
        };
    }

    lanes!(
        pulp::x86::V3,
        "AVX2",
        "avx2,fma,f16c,bmi1,bmi2",
        _mm256_cvtph_ps,
        std::arch::x86_64::__m128i
    );
    lanes!(
        pulp::x86::V4,
        "AVX-512",
        "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx2,fma,f16c,bmi1,bmi2",
        _mm512_cvtph_ps,
        std::arch::x86_64::__m256i,
        #[inline(always)]
        fn dot_pairs(self, a: Self::f32s, b: Self::f32s, sums: Self::f32s) -> Self::f32s {
            // SAFETY: the token proves AVX-512, and only `Isa::has_bf16` lets weights be paired.
            pulp::cast!(unsafe { dot_pairs(pulp::cast!(a), pulp::cast!(b), pulp::cast!(sums)) })
        }
    );

    /// The intrinsic would not be inlined into kernels that are compiled for plain AVX-512.
    ///
    /// # Safety
    /// The CPU must have AVX-512's bf16 extension.
    #[inline]
    #[target_feature(enable = "avx512f")]
    unsafe fn dot_pairs(a: __m512, b: __m512, mut sums: __m512) -> __m512 {
        // SAFETY: the caller's promise.
        unsafe {
            asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack));
        }
        sums
    }
}

#[cfg(target_arch = "aarch64")]
impl Lanes for pulp::aarch64::Neon {
    fn name(self) -> &'static str {
        "NEON"
    }

    #[inline(always)]
    unsafe fn widen_f16(self, from: *const f16) -> Self::f32s {
        use std::arch::aarch64::{vcvt_f32_f16, vld1_u16, vreinterpret_f16_u16};
        // SAFETY: every aarch64 CPU has this conversion, and the caller promises the values.
        pulp::cast!(unsafe { vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from.cast()))) })
    }
}
