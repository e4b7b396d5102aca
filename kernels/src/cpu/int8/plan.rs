//! How an instruction set adds up a format's products.

use core::marker::PhantomData;

use super::activations::Term;
use crate::cpu::isa::Dots;
use crate::cpu::unpack::{QUADS, narrow_offset};
use crate::format::{Described, STEP, Scale, Spec};

/// The functions below as constants. A branch that a constant rules out is never compiled.
pub struct Plan<D, C>(PhantomData<(D, C)>);

impl<D: Dots, C: Described> Plan<D, C> {
    pub const BIAS: u8 = bias::<D>(&C::SPEC);
    pub const IS_WIDE: bool = narrow_offset(&C::SPEC).is_none();
    pub const HAS_MINIMUM: bool = C::SPEC.minimum;
    pub const HAS_TWO_GROUPS: bool = C::SPEC.group < STEP;
    pub const GROUP_QUADS: usize = group_quads(&C::SPEC);
    pub const QUADS_PER_CARRY: usize = quads_per_carry(&C::SPEC);
    pub const SUMS_ARE_FLOATS: bool = sums_are_floats::<D>(&C::SPEC);
    pub const STARTS_FROM_TERM: bool =
        matches!(term::<D>(&C::SPEC), Term::Offset(1..) | Term::FloatOffset(_));
    pub const STARTS_FROM_PAIRS: bool = matches!(term::<D>(&C::SPEC), Term::PairOffsets(_));
}

/// What is added to a level before it is multiplied.
#[inline(always)]
pub const fn bias<D: Dots>(spec: &Spec) -> u8 {
    match narrow_offset(spec) {
        Some(offset) => offset,
        None => D::WIDE_BIAS,
    }
}

/// Whether sums start from [`FLOAT_BASE`](super::activations::FLOAT_BASE), which spares their conversion. Its product with a scale has to
/// be exact, as it is with an f16 times a sub-scale.
pub const fn sums_are_floats<D: Dots>(spec: &Spec) -> bool {
    D::FLOAT_SUMS && matches!(spec.scale, Scale::F16 | Scale::One)
}

pub const fn term<D: Dots>(spec: &Spec) -> Term {
    match (narrow_offset(spec), spec.minimum) {
        (Some(0) | None, true) => Term::Minimum,
        (Some(offset), false) if D::NARROW_SUMS && group_fits(spec) => Term::PairOffsets(offset),
        (_, false) if sums_are_floats::<D>(spec) => Term::FloatOffset(bias::<D>(spec)),
        (_, false) => Term::Offset(bias::<D>(spec)),
        (_, true) => panic!("a format with a minimum must have plain unsigned codes"),
    }
}

const fn group_quads(spec: &Spec) -> usize {
    QUADS * spec.group / STEP
}

/// The quads whose products with levels up to `largest` fit a 16-bit sum.
const fn fitting_quads(largest: i32) -> usize {
    i16::MAX as usize / (2 * largest as usize * 127)
}

/// Whether a group fits a 16-bit sum. Such a sum may wrap on its way: it starts from the offset's
/// term, so only the products with the signed levels have to fit.
const fn group_fits(spec: &Spec) -> bool {
    let (low, high) = spec.level_range();
    fitting_quads(if -low > high { -low } else { high }) >= group_quads(spec)
}

/// A power of two.
const fn quads_per_carry(spec: &Spec) -> usize {
    let (low, high) = spec.level_range();
    match narrow_offset(spec).is_none() || group_fits(spec) {
        true => group_quads(spec),
        false => 1 << fitting_quads(high - low).ilog2(),
    }
}

/// The registers that a sum takes while it runs.
pub const fn sum_registers<D: Dots>(spec: &Spec) -> usize {
    let carries = quads_per_carry(spec);
    1 + (D::NARROW_SUMS && carries > 1 && carries < group_quads(spec)) as usize
}
