//! The arithmetic of the integer kernel: a band of rows times a span of one or two tiles.
//!
//! A vector has a lane for each of a tile's sixteen outputs.
//!
//! ```text
//! for each step:
//!     sums[row] = -offset * sum(activations)         since the codes are unsigned
//!     for each quad:
//!         sums[row] += dot(the quad of each output, the row's four activations)
//!     totals[row] += sums[row] * weight scales * the row's scale - minimums * sum(activations)
//! ```
//!
//! A format with a scale for each sixteen values has two sums a step. Each meets its weight scales,
//! and they meet the row's scale together.

use super::Pair;
use super::Step;
use super::activations::{FLOAT_BASE, Term};
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::known::HasSpec;
use crate::cpu::unpack::{QUADS, TileStep, narrow_offset, unroll};
use crate::format::{Described, STEP, Scale, Spec};

/// The steps summed before the sum joins the output, which keeps rounding errors from piling up.
pub const SPAN: usize = 32;

/// One step of a tile.
pub trait Operand<I: Isa> {
    /// Four levels of each output, each plus `bias`. One row asks for each quad of narrow levels once, in order.
    fn levels(&mut self, isa: I, quad: usize, bias: u8) -> I::Int;
    fn scale(&self, isa: I, group: usize) -> I::Float;
    fn minimum(&self, _isa: I, _group: usize) -> I::Float {
        unreachable!("the format has no minimum")
    }
}

impl<I: Isa, S: HasSpec> Operand<I> for TileStep<'_, S> {
    #[inline(always)]
    fn levels(&mut self, isa: I, quad: usize, bias: u8) -> I::Int {
        TileStep::levels(self, isa, quad, bias)
    }

    #[inline(always)]
    fn scale(&self, isa: I, group: usize) -> I::Float {
        TileStep::scale(self, isa, group)
    }

    #[inline(always)]
    fn minimum(&self, isa: I, group: usize) -> I::Float {
        TileStep::minimum(self, isa, group)
    }
}

/// What is added to a level before it is multiplied.
#[inline(always)]
pub const fn bias<D: Dots>(spec: &Spec) -> u8 {
    match narrow_offset(spec) {
        Some(offset) => offset,
        None => D::WIDE_BIAS,
    }
}

/// Whether sums start from [`FLOAT_BASE`], which spares their conversion. Its product with a scale has to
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

/// The quads whose products with levels up to `largest` fit a 16-bit sum.
const fn fitting_quads(largest: i32) -> usize {
    i16::MAX as usize / (2 * largest as usize * 127)
}

/// Whether a group fits a 16-bit sum. Such a sum may wrap on its way: it starts from the offset's
/// term, so only the products with the signed levels have to fit.
const fn group_fits(spec: &Spec) -> bool {
    let (low, high) = spec.level_range();
    fitting_quads(if -low > high { -low } else { high }) >= QUADS * spec.group / STEP
}

/// A power of two.
const fn quads_per_carry(spec: &Spec) -> usize {
    let (low, high) = spec.level_range();
    match narrow_offset(spec).is_none() || group_fits(spec) {
        true => QUADS * spec.group / STEP,
        false => 1 << fitting_quads(high - low).ilog2(),
    }
}

/// The registers that a sum takes while it runs.
pub const fn sum_registers<D: Dots>(spec: &Spec) -> usize {
    let carries = quads_per_carry(spec);
    1 + (D::NARROW_SUMS && carries > 1 && carries < QUADS * spec.group / STEP) as usize
}

pub type Totals<D, const ROWS: usize, const WIDTH: usize> =
    [[<<D as Dots>::Isa as Isa>::Float; WIDTH]; ROWS];

/// The product of `ROWS` rows with `WIDTH` tiles.
#[inline(always)]
pub fn multiply<
    D: Dots,
    C: Described,
    O: Operand<D::Isa>,
    const ROWS: usize,
    const WIDTH: usize,
>(
    dots: D,
    input: &[[Step; ROWS]],
    mut operands: impl FnMut(usize) -> [O; WIDTH],
) -> Totals<D, ROWS, WIDTH> {
    let mut totals = [[dots.isa().splat(0.0); WIDTH]; ROWS];
    for (index, input) in input.iter().enumerate() {
        add_step::<D, C, O, ROWS, WIDTH>(dots, input, operands(index), &mut totals);
    }
    totals
}

/// Each output sees the same operations in the same order whatever `ROWS` and `WIDTH` are, so a row's
/// result does not depend on its neighbours.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub fn add_step<
    D: Dots,
    C: Described,
    O: Operand<D::Isa>,
    const ROWS: usize,
    const WIDTH: usize,
>(
    dots: D,
    input: &[Step; ROWS],
    mut steps: [O; WIDTH],
    totals: &mut Totals<D, ROWS, WIDTH>,
) {
    let isa = dots.isa();
    let (bias, term) = const { (bias::<D>(&C::SPEC), term::<D>(&C::SPEC)) };
    let narrow = const { narrow_offset(&C::SPEC).is_some() };
    let as_floats = const { sums_are_floats::<D>(&C::SPEC) };
    let group_quads = const { QUADS * C::SPEC.group / STEP };
    let carry_quads = const { quads_per_carry(&C::SPEC) };

    let zero = isa.splat_int(0);
    let mut sums = [[dots.start_sum(zero); WIDTH]; ROWS];
    let mut first_halves = [[isa.splat(0.0); WIDTH]; ROWS];
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        let group = quad / group_quads;
        let mut weights = [zero; WIDTH];
        for t in 0..WIDTH {
            weights[t] = steps[t].levels(isa, quad, bias);
        }
        for r in 0..ROWS {
            if quad.is_multiple_of(group_quads) {
                let initial = isa.splat_int(input[r].terms[group]);
                sums[r] = [match term {
                    Term::Offset(1..) | Term::FloatOffset(_) => dots.start_sum(initial),
                    Term::PairOffsets(_) => dots.start_pairs(initial),
                    _ if as_floats => dots.start_sum(isa.splat_int(FLOAT_BASE.to_bits())),
                    _ => dots.start_sum(zero),
                }; WIDTH];
            }
            if D::TWO_ROWS && ROWS > 1 {
                if r % 2 == 1 && quad % 2 == 1 {
                    let inputs = [input[r - 1].two_quads(quad / 2), input[r].two_quads(quad / 2)];
                    for t in 0..WIDTH {
                        let mut both = [sums[r - 1][t], sums[r][t]];
                        if quad % group_quads == 1 {
                            both = dots.mix(both);
                        }
                        let levels = [steps[t].levels(isa, quad & !1, bias), weights[t]];
                        both = dots.dot_two_rows(both, levels, inputs);
                        if (quad + 1).is_multiple_of(group_quads) {
                            both = dots.mix(both);
                        }
                        [sums[r - 1][t], sums[r][t]] = both;
                    }
                }
                continue;
            }
            // Both quads of a 16-bit sum go in at once, so that it holds no register between.
            if D::COARSE && quad.is_multiple_of(2) {
                continue;
            }
            let four = isa.splat_int(input[r].quads[quad]);
            for t in 0..WIDTH {
                if D::COARSE {
                    let earlier = isa.splat_int(input[r].quads[quad & !1]);
                    let levels = steps[t].levels(isa, quad & !1, bias);
                    sums[r][t] = dots.dot(sums[r][t], levels, earlier);
                }
                sums[r][t] = match narrow {
                    true => dots.dot(sums[r][t], weights[t], four),
                    false => dots.dot_wide(sums[r][t], weights[t], four),
                };
                if narrow && D::NARROW_SUMS && (quad + 1).is_multiple_of(carry_quads) {
                    sums[r][t] = dots.carry(sums[r][t]);
                }
            }
        }
        if (quad + 1).is_multiple_of(group_quads) {
            for t in 0..WIDTH {
                let scale = steps[t].scale(isa, group);
                let base = isa.mul(scale, isa.splat(-FLOAT_BASE));
                for r in 0..ROWS {
                    let (sum, row_scale) = (dots.finish_sum(sums[r][t]), isa.splat(input[r].scale));
                    let (float, scaled) = match as_floats {
                        true => {
                            let raised = isa.reinterpret(sum);
                            (isa.add(raised, isa.splat(-FLOAT_BASE)), isa.mul_add(raised, scale, base))
                        }
                        false => (isa.to_float(sum), isa.mul(isa.to_float(sum), scale)),
                    };
                    let [a, b] = match (group_quads < QUADS, group) {
                        (true, 0) => {
                            first_halves[r][t] = scaled;
                            continue;
                        }
                        (true, _) => [isa.mul_add(float, scale, first_halves[r][t]), row_scale],
                        (false, _) if as_floats => [scaled, row_scale],
                        (false, _) => [float, isa.mul(scale, row_scale)],
                    };
                    totals[r][t] = isa.mul_add(a, b, totals[r][t]);
                }
                if C::SPEC.minimum {
                    let mut minimum = steps[t].minimum(isa, group);
                    // Here no term takes the bias out of the sums.
                    if bias > 0 {
                        minimum = isa.mul_add(scale, isa.splat(bias.into()), minimum);
                    }
                    for r in 0..ROWS {
                        let sum = isa.splat(f32::from_bits(input[r].terms[group]));
                        totals[r][t] = isa.mul_add(minimum, sum, totals[r][t]);
                    }
                }
            }
        }
    });
}

/// Adds the totals of a span to the outputs of the tiles from `first` on.
#[inline(always)]
pub fn add_to<I: Isa, const ROWS: usize, const WIDTH: usize>(
    isa: I,
    out: &mut [Pair; ROWS],
    first: usize,
    span: usize,
    totals: [[I::Float; WIDTH]; ROWS],
) {
    for (out, totals) in out.iter_mut().zip(totals) {
        for (out, total) in out[first..].iter_mut().zip(totals) {
            out.0 = isa.store(match span {
                0 => total,
                _ => isa.mul_add(total, isa.splat(1.0), isa.load(&out.0)),
            });
        }
    }
}
