//! The ops that can follow a kernel while its results are in the cache.

use super::{Curve, Strided};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Add,
    Multiply,
    Subtract,
    Divide,
    /// The operand less the value.
    SubtractFrom,
    /// The operand over the value.
    DivideInto,
}

impl Operator {
    /// The one that gives the same with its two sides swapped.
    pub fn reversed(self) -> Self {
        match self {
            Self::Add | Self::Multiply => self,
            Self::Subtract => Self::SubtractFrom,
            Self::SubtractFrom => Self::Subtract,
            Self::Divide => Self::DivideInto,
            Self::DivideInto => Self::Divide,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Half {
    F16,
    BF16,
}

/// What happens to each value. `F` stands for a tensor of floats, and `M` for a mask.
///
/// A step gives the same bits whichever kernel it follows.
#[derive(Clone, Copy, Debug)]
pub enum Step<F, M> {
    Combine(Operator, F),
    Number(Operator, f32),
    /// Times the first, plus the second.
    Affine(F, F),
    /// Between two bounds that are in order. A NaN stays.
    Clamp(f32, f32),
    /// A negative value is multiplied by this.
    Leaky(f32),
    Curve(Curve),
    /// This number wherever the mask is not zero.
    Fill(M, f32),
    /// To the nearest value of a smaller type.
    Round(Half),
    /// Sets the values aside, for the next step of the kind below.
    Keep,
    CombineWithKept(Operator),
    /// Along whole rows. With `or_zeros`, a row of minus infinity gives zeros.
    Softmax {
        or_zeros: bool,
    },
}

/// Steps whose operands have the axes of the values, in the order that those have in memory.
pub type Steps<'a> = Vec<Step<Strided<'a, f32>, Strided<'a, u8>>>;

impl<F, M> Step<F, M> {
    pub fn map_operands<'a, G, N>(
        &'a self,
        mut floats: impl FnMut(&'a F) -> G,
        mask: impl FnOnce(&'a M) -> N,
    ) -> Step<G, N> {
        match self {
            Self::Combine(operator, other) => Step::Combine(*operator, floats(other)),
            Self::Affine(scale, shift) => Step::Affine(floats(scale), floats(shift)),
            Self::Fill(hidden, filler) => Step::Fill(mask(hidden), *filler),
            &Self::Number(operator, number) => Step::Number(operator, number),
            &Self::Clamp(low, high) => Step::Clamp(low, high),
            &Self::Leaky(slope) => Step::Leaky(slope),
            &Self::Curve(curve) => Step::Curve(curve),
            &Self::Round(half) => Step::Round(half),
            Self::Keep => Step::Keep,
            &Self::CombineWithKept(operator) => Step::CombineWithKept(operator),
            &Self::Softmax { or_zeros } => Step::Softmax { or_zeros },
        }
    }

    pub fn needs_whole_rows(&self) -> bool {
        matches!(self, Self::Softmax { .. })
    }
}
