//! 16-bit sums for weights that take all eight bits.

use super::{Dots, Int};

/// A set with [`Dots::NARROW_SUMS`], for inputs whose values of one sign add up to at most 128 in
/// each [quartet](super::Isa::quartet_peak).
///
/// [`Dots::dot`] then takes whole unsigned bytes, with a carry after every second call. On AVX2 that
/// is five instructions where two wide products take eight.
#[derive(Clone, Copy)]
pub struct Coarse<D>(pub D);

impl<D: Dots> Dots for Coarse<D> {
    const NAME: &'static str = D::NAME;
    const WIDE_BIAS: u8 = 128;
    const NARROW_SUMS: bool = true;
    const COARSE: bool = true;
    type Isa = D::Isa;
    type Shared = Self;
    type Sum = D::Sum;

    fn detect() -> Option<Self> {
        D::detect().map(Self)
    }

    fn shared(self) -> Self {
        self
    }

    #[inline(always)]
    fn isa(self) -> D::Isa {
        self.0.isa()
    }

    #[inline(always)]
    fn run_dots<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.run_dots(body)
    }

    #[inline(always)]
    fn start_sum(self, initial: Int<D>) -> D::Sum {
        self.0.start_sum(initial)
    }

    #[inline(always)]
    fn dot(self, sum: D::Sum, levels: Int<D>, inputs: Int<D>) -> D::Sum {
        self.0.dot(sum, levels, inputs)
    }

    #[inline(always)]
    fn dot_wide(self, sum: D::Sum, levels: Int<D>, inputs: Int<D>) -> D::Sum {
        self.carry(self.dot(sum, levels, inputs))
    }

    #[inline(always)]
    fn carry(self, sum: D::Sum) -> D::Sum {
        self.0.carry(sum)
    }

    #[inline(always)]
    fn finish_sum(self, sum: D::Sum) -> Int<D> {
        self.0.finish_sum(sum)
    }
}
