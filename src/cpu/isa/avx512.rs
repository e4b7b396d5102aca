//! AVX-512 with VNNI: Ice Lake, Cascade Lake, Zen 4 and later.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::Avx2;
use super::{Dots, Isa, intrinsics};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

impl Isa for Avx512 {
    const VECTORS: usize = 32;

    type Int = __m512i;
    type Float = __m512;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` made the token, and found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn load_int(self, line: &Line) -> __m512i {
        cast(*line)
    }

    #[inline(always)]
    fn store_int(self, a: __m512i) -> Line {
        cast(a)
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, a: __m512) -> Lanes {
        cast(a)
    }

    #[inline(always)]
    fn peak(self, values: &[f32; 2 * LANES]) -> f32 {
        self.0.peak(values)
    }

    #[inline(always)]
    fn round_to_bytes(self, values: &[f32; 2 * LANES], factor: f32) -> [i8; 2 * LANES] {
        self.0.round_to_bytes(values, factor)
    }

    #[inline(always)]
    fn pair_sums(self, bytes: &[i8; 2 * LANES]) -> [[i16; 2]; 2] {
        self.0.pair_sums(bytes)
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn splat_int(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn load_i8(bytes: &[u8; LANES]) -> __m512i { _mm512_cvtepi8_epi32(cast(*bytes)) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(a: __m512i, bits: u32) -> __m512i {
            _mm512_sllv_epi32(a, _mm512_set1_epi32(bits as i32))
        }
        fn shift_right(a: __m512i, bits: u32) -> __m512i {
            _mm512_srav_epi32(a, _mm512_set1_epi32(bits as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(cast(*table)), indices)
        }
        fn look_up_float(table: &Lanes, indices: __m512i) -> __m512 {
            _mm512_permutexvar_ps(indices, cast(*table))
        }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 {
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then)
        }
        fn to_float(a: __m512i) -> __m512 { _mm512_cvtepi32_ps(a) }
        fn splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> __m512 { _mm512_cvtph_ps(cast(*bytes)) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
    }
}

impl Dots for Avx512 {
    const NAME: &'static str = "avx512-vnni";
    const WIDE_BIAS: u8 = 128;
    type Isa = Self;
    type Sum = __m512i;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }
    #[inline(always)]
    fn start_sum(self, initial: __m512i) -> __m512i {
        initial
    }
    #[inline(always)]
    fn finish_sum(self, sum: __m512i) -> __m512i {
        sum
    }

    intrinsics! {
        fn dot_wide(sum: __m512i, levels: __m512i, inputs: __m512i) -> __m512i {
            _mm512_dpbusd_epi32(sum, levels, inputs)
        }
    }
}
