//! Arm NEON with dot products: Armv8.2 and later. A vector is four registers.

use core::arch::aarch64::*;
use core::arch::asm;

use bytemuck::cast;

use super::{Dots, Isa, each, intrinsics};
use crate::format::{LANES, Lanes, Line};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

type Int = [int32x4_t; 4];
type Float = [float32x4_t; 4];

/// Its intrinsic is not stable yet.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot(mut sum: int32x4_t, a: int32x4_t, b: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction only touches its operands.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// Its intrinsic needs the `f16` type, which is not stable yet.
#[inline(always)]
fn widen_f16(halves: uint16x4_t) -> float32x4_t {
    let floats;
    // SAFETY: every AArch64 processor has the instruction, and it only touches its operands.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {1:v}.4h",
            lateout(vreg) floats, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    floats
}

impl Isa for Neon {
    const VECTORS: usize = 8;
    type Int = Int;
    type Float = Float;

    #[inline(always)]
    fn run<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod")]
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
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Float {
        let halves: [uint16x4_t; 4] = cast(*bytes);
        each!(i => widen_f16(halves[i]))
    }

    intrinsics! {
        fn prefetch(address: *const u8) {
            asm!(
                "prfm pldl2keep, [{0}]",
                in(reg) address,
                options(readonly, nostack, preserves_flags),
            )
        }
        fn splat_int(value: u32) -> Int { [vdupq_n_s32(value as i32); 4] }
        fn load_i8(bytes: &[u8; LANES]) -> Int {
            let bytes: int8x16_t = cast(*bytes);
            let (low, high) = (vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
            [
                vmovl_s16(vget_low_s16(low)),
                vmovl_high_s16(low),
                vmovl_s16(vget_low_s16(high)),
                vmovl_high_s16(high),
            ]
        }
        fn add_int(a: Int, b: Int) -> Int { each!(i => vaddq_s32(a[i], b[i])) }
        fn and(a: Int, b: Int) -> Int { each!(i => vandq_s32(a[i], b[i])) }
        fn xor(a: Int, b: Int) -> Int { each!(i => veorq_s32(a[i], b[i])) }
        fn shift_left(a: Int, bits: u32) -> Int {
            each!(i => vshlq_s32(a[i], vdupq_n_s32(bits as i32)))
        }
        fn shift_right(a: Int, bits: u32) -> Int {
            each!(i => vshlq_s32(a[i], vdupq_n_s32(-(bits as i32))))
        }
        fn look_up(table: &[u8; 16], indices: Int) -> Int {
            each!(i => cast(vqtbl1q_u8(cast(*table), cast(indices[i]))))
        }
        fn look_up_float(table: &Lanes, indices: Int) -> Float {
            let [a, b, c, d]: [uint8x16_t; 4] = cast(*table);
            each!(i => {
                // The places of the entry's four bytes.
                let index = vandq_s32(indices[i], vdupq_n_s32(15));
                let bytes = vmlaq_n_s32(vdupq_n_s32(0x0302_0100), index, 0x0404_0404);
                cast(vqtbl4q_u8(uint8x16x4_t(a, b, c, d), cast(bytes)))
            })
        }
        fn to_float(a: Int) -> Float { each!(i => vcvtq_f32_s32(a[i])) }
        fn splat(value: f32) -> Float { [vdupq_n_f32(value); 4] }
        fn min(a: Float, b: Float) -> Float { each!(i => vminq_f32(a[i], b[i])) }
        fn max(a: Float, b: Float) -> Float { each!(i => vmaxq_f32(a[i], b[i])) }
        fn add(a: Float, b: Float) -> Float { each!(i => vaddq_f32(a[i], b[i])) }
        fn div(a: Float, b: Float) -> Float { each!(i => vdivq_f32(a[i], b[i])) }
        fn if_less(a: Float, b: Float, then: Float, otherwise: Float) -> Float {
            each!(i => vbslq_f32(vcltq_f32(a[i], b[i]), then[i], otherwise[i]))
        }
        fn mul(a: Float, b: Float) -> Float { each!(i => vmulq_f32(a[i], b[i])) }
        fn mul_add(a: Float, b: Float, c: Float) -> Float {
            each!(i => vfmaq_f32(c[i], a[i], b[i]))
        }
    }
}

impl Dots for Neon {
    const NAME: &'static str = "neon";
    const WIDE_BIAS: u8 = 0;
    type Isa = Self;
    type Shared = Self;
    type Sum = Int;

    fn detect() -> Option<Self> {
        std::arch::is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> Self {
        self
    }
    #[inline(always)]
    fn start_sum(self, initial: Int) -> Int {
        initial
    }
    #[inline(always)]
    fn finish_sum(self, sum: Int) -> Int {
        sum
    }

    intrinsics! {
        fn dot_wide(sum: Int, levels: Int, inputs: Int) -> Int {
            each!(i => sdot(sum[i], levels[i], inputs[i]))
        }
    }
}
