//! Arm's 8-bit matrix products, on the vectors of NEON: Armv8.6, such as Graviton 3 and Apple's M2.
//!
//! One instruction takes eight values each of two rows and two outputs. So mixed sums have a register
//! for the first two of every four outputs, of both rows, and one for the other two.

use core::arch::aarch64::*;
use core::arch::asm;

use bytemuck::cast;

use super::neon::Neon;
use super::{Dots, each, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct I8mm(Neon);

type Int = [int32x4_t; 4];

/// Its intrinsic is not stable yet.
#[target_feature(enable = "i8mm")]
#[inline]
fn smmla(mut sums: int32x4_t, rows: int32x4_t, outputs: int32x4_t) -> int32x4_t {
    // SAFETY: the instruction only touches its operands.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) rows, in(vreg) outputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl Dots for I8mm {
    const NAME: &'static str = "i8mm";
    const WIDE_BIAS: u8 = 0;
    const TWO_ROWS: bool = true;
    type Isa = Neon;
    type Shared = Self;
    type Sum = Int;

    fn detect() -> Option<Self> {
        Neon::detect().filter(|_| std::arch::is_aarch64_feature_detected!("i8mm")).map(Self)
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> Neon {
        self.0
    }

    #[inline(always)]
    fn run_dots<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "neon,dotprod,i8mm")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` made the token, and found these features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn start_sum(self, initial: Int) -> Int {
        initial
    }
    #[inline(always)]
    fn finish_sum(self, sum: Int) -> Int {
        sum
    }
    #[inline(always)]
    fn dot_wide(self, sum: Int, levels: Int, inputs: Int) -> Int {
        self.0.dot_wide(sum, levels, inputs)
    }

    intrinsics! {
        fn dot_two_rows(sums: [Int; 2], levels: [Int; 2], inputs: [[u32; 2]; 2]) -> [Int; 2] {
            let ([early, late], rows) = (levels, cast(inputs));
            [
                each!(i => smmla(sums[0][i], rows, vzip1q_s32(early[i], late[i]))),
                each!(i => smmla(sums[1][i], rows, vzip2q_s32(early[i], late[i]))),
            ]
        }
        fn mix(sums: [Int; 2]) -> [Int; 2] {
            let [a, b]: [[int64x2_t; 4]; 2] = cast(sums);
            cast([each!(i => vzip1q_s64(a[i], b[i])), each!(i => vzip2q_s64(a[i], b[i]))])
        }
    }
}
