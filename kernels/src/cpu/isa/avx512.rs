//! AVX-512 F, BW, VL and DQ: Skylake Xeons and later.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::avx2::Avx2;
use super::{Dots, Entries, Halves, Isa, intrinsics, look_up_singly};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(Avx2);

#[derive(Clone, Copy)]
pub struct Sum {
    /// Two 16-bit sums in each lane.
    pairs: __m512i,
    total: __m512i,
}

/// Keeps a running sum where it is written, for the reason that AVX2's does.
#[target_feature(enable = "avx512f")]
#[inline]
fn pin(mut sum: __m512i) -> __m512i {
    // SAFETY: the assembly is empty.
    unsafe {
        core::arch::asm!("/* {0} */", inout(zmm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

impl Isa for Avx512 {
    const VECTORS: usize = 32;

    type Int = __m512i;
    type Float = __m512;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq")]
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
        fn clamp(a: __m512, low: __m512, high: __m512) -> __m512 {
            _mm512_min_ps(high, _mm512_max_ps(low, a))
        }
        fn swapped(a: __m512, bit: usize) -> __m512 {
            match bit {
                1 => _mm512_permute_ps::<0xb1>(a),
                2 => _mm512_permute_ps::<0x4e>(a),
                4 => _mm512_shuffle_f32x4::<0xb1>(a, a),
                _ => _mm512_shuffle_f32x4::<0x4e>(a, a),
            }
        }
        fn butterflies(a: __m512) -> __m512 {
            // A mask has the lanes that take a difference.
            let other = _mm512_permute_ps::<0xb1>(a);
            let a = _mm512_mask_sub_ps(_mm512_add_ps(a, other), 0xaaaa, other, a);
            let other = _mm512_permute_ps::<0x4e>(a);
            let a = _mm512_mask_sub_ps(_mm512_add_ps(a, other), 0xcccc, other, a);
            let other = _mm512_shuffle_f32x4::<0xb1>(a, a);
            let a = _mm512_mask_sub_ps(_mm512_add_ps(a, other), 0xf0f0, other, a);
            let other = _mm512_shuffle_f32x4::<0x4e>(a, a);
            _mm512_mask_sub_ps(_mm512_add_ps(a, other), 0xff00, other, a)
        }
        fn nearest_f16(a: __m512) -> __m512 {
            _mm512_cvtph_ps(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a))
        }
        fn splat_int(value: u32) -> __m512i { _mm512_set1_epi32(value as i32) }
        fn load_i8(bytes: &[u8; LANES]) -> __m512i { _mm512_cvtepi8_epi32(cast(*bytes)) }
        fn load_columns(rows: [&[u8; 16]; LANES]) -> [__m512i; 4] {
            let mut fours = [_mm512_setzero_si512(); 4];
            for (i, four) in fours.iter_mut().enumerate() {
                *four = cast([*rows[i], *rows[i + 4], *rows[i + 8], *rows[i + 12]]);
            }
            let [a, b, c, d] = fours;
            let (ab, cd) = (_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d));
            let (first, second) = (_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let (ab, cd) = (_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d));
            [first, second, _mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd)]
        }
        fn sums(vectors: [__m512; 4]) -> [f32; 4] {
            let [a, b, c, d] = vectors;
            let ab = _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
            let cd = _mm512_add_ps(_mm512_unpacklo_ps(c, d), _mm512_unpackhi_ps(c, d));
            let all = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
            let [low, high]: [__m256; 2] = cast(all);
            let [low, high]: [__m128; 2] = cast(_mm256_add_ps(low, high));
            cast(_mm_add_ps(low, high))
        }
        fn add_int(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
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
        fn byte_signs(a: __m512i) -> __m512i { _mm512_movm_epi8(_mm512_movepi8_mask(a)) }
        fn look_up_entries(entries: &Entries, len: usize, indices: &mut [Halves]) {
            // One instruction looks among 64 entries. Sixteen of them are still faster than loads.
            if len > 16 * 64 {
                return look_up_singly(entries, indices);
            }
            for halves in indices {
                let (indices, mut found) = (cast(*halves), [_mm512_setzero_si512(); 16]);
                for (found, part) in found.iter_mut().zip(entries[..len].as_chunks::<64>().0) {
                    let [low, high]: [__m512i; 2] = cast(*part);
                    *found = _mm512_permutex2var_epi16(low, indices, high);
                }
                for bit in 6..len.ilog2() {
                    let is_set = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit));
                    for i in 0..len >> (bit + 1) {
                        found[i] = _mm512_mask_blend_epi16(is_set, found[2 * i], found[2 * i + 1]);
                    }
                }
                *halves = cast(found[0]);
            }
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
    const NAME: &'static str = "avx512";
    const WIDE_BIAS: u8 = 0;
    const NARROW_SUMS: bool = true;
    type Isa = Self;
    type Shared = Avx2;
    type Sum = Sum;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512dq");
        Avx2::detect().filter(|_| present).map(Self)
    }

    fn shared(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }
    #[inline(always)]
    fn start_sum(self, initial: __m512i) -> Sum {
        Sum { pairs: self.splat_int(0), total: initial }
    }
    #[inline(always)]
    fn start_pairs(self, pairs: __m512i) -> Sum {
        Sum { pairs, total: self.splat_int(0) }
    }
    #[inline(always)]
    fn finish_sum(self, sum: Sum) -> __m512i {
        sum.total
    }

    intrinsics! {
        fn dot(sum: Sum, codes: __m512i, inputs: __m512i) -> Sum {
            let pairs = _mm512_maddubs_epi16(codes, inputs);
            Sum { pairs: pin(_mm512_add_epi16(sum.pairs, pairs)), ..sum }
        }
        fn dot_wide(sum: Sum, levels: __m512i, inputs: __m512i) -> Sum {
            // The instruction wants one unsigned operand, so the signs move to the other.
            let (negative, zero) = (_mm512_movepi8_mask(levels), _mm512_setzero_si512());
            let signed = _mm512_mask_sub_epi8(inputs, negative, zero, inputs);
            let pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(levels), signed);
            let wide = _mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
            Sum { total: pin(_mm512_add_epi32(sum.total, wide)), ..sum }
        }
        fn carry(sum: Sum) -> Sum {
            let wide = _mm512_madd_epi16(sum.pairs, _mm512_set1_epi16(1));
            Sum { pairs: _mm512_setzero_si512(), total: pin(_mm512_add_epi32(sum.total, wide)) }
        }
    }
}
