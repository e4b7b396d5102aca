//! AVX-VNNI: dot products on the vectors of AVX2. Alder Lake, Zen 5 and later.

use core::arch::x86_64::{__m256i, _mm256_dpbusd_avx_epi32};

use super::avx2::Avx2;
use super::{Dots, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct AvxVnni(Avx2);

type Int = [__m256i; 2];

impl Dots for AvxVnni {
    const NAME: &'static str = "avx-vnni";
    const WIDE_BIAS: u8 = 128;
    type Isa = Avx2;
    type Shared = Avx2;
    type Sum = Int;

    fn detect() -> Option<Self> {
        Avx2::detect().filter(|_| is_x86_feature_detected!("avxvnni")).map(Self)
    }

    fn shared(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn isa(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn run_dots<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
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

    intrinsics! {
        fn dot_wide(sum: Int, levels: Int, inputs: Int) -> Int {
            [
                _mm256_dpbusd_avx_epi32(sum[0], levels[0], inputs[0]),
                _mm256_dpbusd_avx_epi32(sum[1], levels[1], inputs[1]),
            ]
        }
    }
}
