//! AVX-512 VNNI: Cascade Lake, Ice Lake, Zen 4 and later.

use core::arch::x86_64::{__m512i, _mm512_dpbusd_epi32};

use super::amx::Amx;
use super::avx512::Avx512;
use super::{Dots, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx512Vnni {
    isa: Avx512,
    amx: bool,
    /// It takes a cycle for each product of 512 bits, where others do two.
    is_zen_4: bool,
}

impl Dots for Avx512Vnni {
    const NAME: &'static str = "avx512-vnni";
    const WIDE_BIAS: u8 = 128;
    const FLOAT_SUMS: bool = true;
    type Isa = Avx512;
    type Shared = Self;
    type Sum = __m512i;

    fn detect() -> Option<Self> {
        // Only AMD has the first, and from Zen 5 on it has the second.
        let is_zen_4 = is_x86_feature_detected!("sse4a") && !is_x86_feature_detected!("avxvnni");
        Avx512::detect().filter(|_| is_x86_feature_detected!("avx512vnni")).map(|isa| Self {
            isa,
            amx: false,
            is_zen_4,
        })
    }

    fn with_matrix_unit(self) -> Option<Self> {
        Amx::is_present().then_some(Self { amx: true, ..self })
    }

    fn name(self) -> &'static str {
        if self.amx { "amx" } else { Self::NAME }
    }

    fn has_matrix_unit(self) -> bool {
        self.amx
    }

    #[inline(always)]
    fn has_loads_to_spare(self) -> bool {
        self.is_zen_4
    }

    fn amx(self) -> Option<Amx> {
        self.amx.then(|| Amx::request(self.isa))?
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> Avx512 {
        self.isa
    }

    #[inline(always)]
    fn run_dots<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` made the token, and found these features.
        unsafe { enabled(body) }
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
