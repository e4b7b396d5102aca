//! AVX2 with FMA and F16C: Haswell, Zen and later. A vector is two registers.

use core::arch::x86_64::*;

use bytemuck::cast;

use super::{Dots, Halves, Isa, intrinsics};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

type Int = [__m256i; 2];
type Float = [__m256; 2];

#[derive(Clone, Copy)]
pub struct Sum {
    /// Two 16-bit sums in each lane.
    pairs: Int,
    total: Int,
}

/// Evaluates an expression for each register `i` of a vector.
macro_rules! both {
    ($i:ident => $value:expr) => {
        [
            {
                let $i = 0;
                $value
            },
            {
                let $i = 1;
                $value
            },
        ]
    };
}

/// Keeps a running sum where it is written. Left alone, LLVM regroups the additions of a whole
/// step into trees, which need far more than sixteen registers.
#[target_feature(enable = "avx2")]
#[inline]
fn pin(mut sum: __m256i) -> __m256i {
    // SAFETY: the assembly is empty.
    unsafe {
        core::arch::asm!("/* {0} */", inout(ymm_reg) sum, options(nomem, nostack, preserves_flags))
    };
    sum
}

/// One lane of a gather. On most processors, single loads are faster than the instruction.
#[inline(always)]
fn named<T: Copy>(table: &[T], indices: &Halves, half: usize, lane: usize) -> T {
    table[usize::from(indices[2 * lane + half]) % table.len()]
}

impl Isa for Avx2 {
    const VECTORS: usize = 8;
    const PARTS: usize = 2;
    const GATHERS: bool = true;

    type Int = Int;
    type Float = Float;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` made the token, and found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn load_int(self, line: &Line) -> Int {
        cast(*line)
    }

    #[inline(always)]
    fn store_int(self, a: Int) -> Line {
        cast(a)
    }

    #[inline(always)]
    fn load(self, values: &Lanes) -> Float {
        cast(*values)
    }

    #[inline(always)]
    fn store(self, a: Float) -> Lanes {
        cast(a)
    }

    #[inline(always)]
    fn gather(self, words: &[u32], indices: &Halves, half: usize) -> Int {
        let mut lanes = [0; LANES];
        for (lane, word) in lanes.iter_mut().enumerate() {
            *word = named(words, indices, half, lane);
        }
        cast(lanes)
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
        fn splat_int(value: u32) -> Int { both!(_i => _mm256_set1_epi32(value as i32)) }
        fn load_i8(bytes: &[u8; LANES]) -> Int {
            let halves: [i64; 2] = cast(*bytes);
            both!(i => _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(halves[i])))
        }
        fn load_columns(rows: [&[u8; 16]; LANES]) -> [Int; 4] {
            let mut fours = [[_mm256_setzero_si256(); 2]; 4];
            for (row, four) in fours.iter_mut().enumerate() {
                *four = both!(i => cast([*rows[8 * i + row], *rows[8 * i + row + 4]]));
            }
            let [a, b, c, d] = fours;
            let low = [[a, b], [c, d]];
            let high = both!(j => both!(i => _mm256_unpackhi_epi32(low[j][0][i], low[j][1][i])));
            let low = both!(j => both!(i => _mm256_unpacklo_epi32(low[j][0][i], low[j][1][i])));
            [
                both!(i => _mm256_unpacklo_epi64(low[0][i], low[1][i])),
                both!(i => _mm256_unpackhi_epi64(low[0][i], low[1][i])),
                both!(i => _mm256_unpacklo_epi64(high[0][i], high[1][i])),
                both!(i => _mm256_unpackhi_epi64(high[0][i], high[1][i])),
            ]
        }
        fn add_int(a: Int, b: Int) -> Int { both!(i => _mm256_add_epi32(a[i], b[i])) }
        fn and(a: Int, b: Int) -> Int { both!(i => _mm256_and_si256(a[i], b[i])) }
        fn xor(a: Int, b: Int) -> Int { both!(i => _mm256_xor_si256(a[i], b[i])) }
        fn shift_left(a: Int, bits: u32) -> Int {
            both!(i => _mm256_sllv_epi32(a[i], _mm256_set1_epi32(bits as i32)))
        }
        fn shift_right(a: Int, bits: u32) -> Int {
            both!(i => _mm256_srav_epi32(a[i], _mm256_set1_epi32(bits as i32)))
        }
        fn triple_bytes(a: Int) -> [Int; 2] {
            // Bytes compare as signed ones, so both sides are lowered by 128.
            let lowered = both!(i => _mm256_xor_si256(a[i], _mm256_set1_epi8(i8::MIN)));
            let [once, twice] = both!(j => {
                both!(i => _mm256_cmpgt_epi8(lowered[i], _mm256_set1_epi8([-43, 42][j])))
            });
            // Tripled, they stay lowered. So between two calls, raising and lowering cancel.
            let rest = both!(i => _mm256_add_epi8(lowered[i], pin(_mm256_add_epi8(lowered[i], lowered[i]))));
            [
                both!(i => _mm256_xor_si256(rest[i], _mm256_set1_epi8(i8::MIN))),
                both!(i => _mm256_abs_epi8(pin(_mm256_add_epi8(once[i], twice[i])))),
            ]
        }
        fn look_up(table: &[u8; 16], indices: Int) -> Int {
            let table = _mm256_broadcastsi128_si256(cast(*table));
            both!(i => _mm256_shuffle_epi8(table, indices[i]))
        }
        fn byte_signs(a: Int) -> Int { both!(i => _mm256_cmpgt_epi8(_mm256_setzero_si256(), a[i])) }
        fn gather_pairs(pairs: &[u64], indices: &Halves, half: usize) -> [Int; 2] {
            // As floats, two of the four go straight from memory into their places.
            let pair = |lane| f64::from_bits(named(pairs, indices, half, lane));
            let fours: [Float; 2] = both!(i => both!(j => {
                let lane = 8 * i + 2 * j;
                _mm256_castpd_ps(_mm256_setr_pd(pair(lane), pair(lane + 1), pair(lane + 4), pair(lane + 5)))
            }));
            cast([
                both!(i => _mm256_shuffle_ps::<0b10_00_10_00>(fours[i][0], fours[i][1])),
                both!(i => _mm256_shuffle_ps::<0b11_01_11_01>(fours[i][0], fours[i][1])),
            ])
        }
        fn look_up_float(table: &Lanes, indices: Int) -> Float {
            let [low, high]: Float = cast(*table);
            both!(i => _mm256_blendv_ps(
                _mm256_permutevar8x32_ps(low, indices[i]),
                _mm256_permutevar8x32_ps(high, indices[i]),
                _mm256_castsi256_ps(_mm256_slli_epi32::<28>(indices[i])),
            ))
        }
        fn peak(values: &[f32; 2 * LANES]) -> f32 {
            let [a, b, c, d]: [__m256i; 4] = cast(*values);
            let mask = _mm256_set1_epi32(i32::MAX);
            let ab = _mm256_max_epi32(_mm256_and_si256(a, mask), _mm256_and_si256(b, mask));
            let cd = _mm256_max_epi32(_mm256_and_si256(c, mask), _mm256_and_si256(d, mask));
            let [low, high]: [__m128i; 2] = cast(_mm256_max_epi32(ab, cd));
            let four = _mm_max_epi32(low, high);
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0b01_00_11_10>(four));
            cast(_mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32::<1>(two))))
        }
        fn swapped(a: Float, bit: usize) -> Float {
            both!(i => match bit {
                1 => _mm256_permute_ps::<0xb1>(a[i]),
                2 => _mm256_permute_ps::<0x4e>(a[i]),
                4 => _mm256_permute2f128_ps::<1>(a[i], a[i]),
                _ => a[1 - i],
            })
        }
        fn butterflies(a: Float) -> Float {
            let signs = |half: usize| cast([0, 1, 2, 3, 4, 5, 6, 7].map(|i| if i & half == 0 { 1f32 } else { -1.0 }));
            let a = both!(i => _mm256_fmadd_ps(a[i], signs(1), _mm256_permute_ps::<0xb1>(a[i])));
            let a = both!(i => _mm256_fmadd_ps(a[i], signs(2), _mm256_permute_ps::<0x4e>(a[i])));
            let [a, b] = both!(i => _mm256_fmadd_ps(a[i], signs(4), _mm256_permute2f128_ps::<1>(a[i], a[i])));
            [_mm256_add_ps(a, b), _mm256_sub_ps(a, b)]
        }
        fn nearest_f16(a: Float) -> Float {
            both!(i => _mm256_cvtph_ps(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(a[i])))
        }
        fn round_to_bytes(values: &[f32; 2 * LANES], factor: f32) -> [i8; 2 * LANES] {
            let [first, second]: [Float; 2] = cast(*values);
            let factor = _mm256_set1_ps(factor);
            let [a, b] = both!(i => _mm256_cvtps_epi32(_mm256_mul_ps(first[i], factor)));
            let [c, d] = both!(i => _mm256_cvtps_epi32(_mm256_mul_ps(second[i], factor)));
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            // Packing works within each half of a register.
            cast(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
        fn pair_sums(bytes: &[i8; 2 * LANES]) -> [[i16; 2]; 2] {
            let four = _mm256_maddubs_epi16(_mm256_set1_epi8(1), cast(*bytes));
            let two = _mm256_add_epi16(four, _mm256_shuffle_epi32::<0b01_00_11_10>(four));
            let one = _mm256_add_epi16(two, _mm256_shuffle_epi32::<1>(two));
            cast([_mm256_extract_epi32::<0>(one), _mm256_extract_epi32::<4>(one)])
        }
        fn min(a: Float, b: Float) -> Float { both!(i => _mm256_min_ps(a[i], b[i])) }
        fn max(a: Float, b: Float) -> Float { both!(i => _mm256_max_ps(a[i], b[i])) }
        fn clamp(a: Float, low: Float, high: Float) -> Float {
            both!(i => _mm256_min_ps(high[i], _mm256_max_ps(low[i], a[i])))
        }
        fn add(a: Float, b: Float) -> Float { both!(i => _mm256_add_ps(a[i], b[i])) }
        fn div(a: Float, b: Float) -> Float { both!(i => _mm256_div_ps(a[i], b[i])) }
        fn if_less(a: Float, b: Float, then: Float, otherwise: Float) -> Float {
            let less = both!(i => _mm256_cmp_ps::<_CMP_LT_OQ>(a[i], b[i]));
            both!(i => _mm256_blendv_ps(otherwise[i], then[i], less[i]))
        }
        fn to_float(a: Int) -> Float { both!(i => _mm256_cvtepi32_ps(a[i])) }
        fn splat(value: f32) -> Float { both!(_i => _mm256_set1_ps(value)) }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> Float {
            let halves: [__m128i; 2] = cast(*bytes);
            both!(i => _mm256_cvtph_ps(halves[i]))
        }
        fn mul(a: Float, b: Float) -> Float { both!(i => _mm256_mul_ps(a[i], b[i])) }
        fn mul_add(a: Float, b: Float, c: Float) -> Float {
            both!(i => _mm256_fmadd_ps(a[i], b[i], c[i]))
        }
        fn add_products(part: usize, a: Float, b: Float, total: Float) -> Float {
            [_mm256_fmadd_ps(a[part], b[part], total[0]), total[1]]
        }
        fn sums(vectors: [Float; 4]) -> [f32; 4] {
            let pairs = both!(i => {
                let [a, b] = both!(j => _mm256_add_ps(vectors[2 * i + j][0], vectors[2 * i + j][1]));
                _mm256_hadd_ps(a, b)
            });
            let [low, high]: [__m128; 2] = cast(_mm256_hadd_ps(pairs[0], pairs[1]));
            cast(_mm_add_ps(low, high))
        }
    }
}

impl Dots for Avx2 {
    const NAME: &'static str = "avx2";
    const WIDE_BIAS: u8 = 0;
    const NARROW_SUMS: bool = true;
    type Isa = Self;
    type Shared = Self;
    type Sum = Sum;

    fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }
    #[inline(always)]
    fn start_sum(self, initial: Int) -> Sum {
        Sum { pairs: self.splat_int(0), total: initial }
    }

    #[inline(always)]
    fn start_pairs(self, pairs: Int) -> Sum {
        Sum { pairs, total: self.splat_int(0) }
    }

    #[inline(always)]
    fn finish_sum(self, sum: Sum) -> Int {
        sum.total
    }

    intrinsics! {
        fn dot(sum: Sum, codes: Int, inputs: Int) -> Sum {
            let pairs = both!(i => _mm256_maddubs_epi16(codes[i], inputs[i]));
            Sum { pairs: both!(i => pin(_mm256_add_epi16(sum.pairs[i], pairs[i]))), ..sum }
        }
        fn dot_wide(sum: Sum, levels: Int, inputs: Int) -> Sum {
            // The instruction wants one unsigned operand, so the signs move to the other.
            let signed = both!(i => _mm256_sign_epi8(inputs[i], levels[i]));
            let pairs = both!(i => _mm256_maddubs_epi16(_mm256_abs_epi8(levels[i]), signed[i]));
            Sum { total: Self(()).carry(Sum { pairs, ..sum }).total, ..sum }
        }
        fn carry(sum: Sum) -> Sum {
            let wide = both!(i => _mm256_madd_epi16(sum.pairs[i], _mm256_set1_epi16(1)));
            Self(()).start_sum(both!(i => pin(_mm256_add_epi32(sum.total[i], wide[i]))))
        }
    }
}
