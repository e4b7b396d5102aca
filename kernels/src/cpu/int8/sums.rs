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
#![allow(clippy::needless_range_loop)]

use super::Pair;
use super::Step;
use super::activations::FLOAT_BASE;
use super::plan::Plan;
use crate::cpu::isa::{Dots, Int, Isa};
use crate::cpu::known::HasSpec;
use crate::cpu::unpack::{TileStep, unroll};
use crate::format::Described;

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

type Float<D> = <<D as Dots>::Isa as Isa>::Float;
type Sums<D, const ROWS: usize, const WIDTH: usize> = [[<D as Dots>::Sum; WIDTH]; ROWS];
pub type Totals<D, const ROWS: usize, const WIDTH: usize> = [[Float<D>; WIDTH]; ROWS];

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
    let (isa, len) = (dots.isa(), Plan::<D, C>::GROUP_QUADS);
    let mut sums = [[dots.start_sum(isa.splat_int(0)); WIDTH]; ROWS];
    let mut first_halves = [[isa.splat(0.0); WIDTH]; ROWS];
    unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        add_quad::<D, C, O, ROWS, WIDTH>(dots, quad, input, &mut steps, &mut sums);
        if quad % len == len - 1 {
            for t in 0..WIDTH {
                add_group::<D, C, O, ROWS, WIDTH>(dots, quad / len, t, (input, &steps[t]), &sums, &mut first_halves, totals);
            }
        }
    });
}

#[inline(always)]
fn add_quad<D: Dots, C: Described, O: Operand<D::Isa>, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    quad: usize,
    input: &[Step; ROWS],
    steps: &mut [O; WIDTH],
    sums: &mut Sums<D, ROWS, WIDTH>,
) {
    let (isa, bias, len) = (dots.isa(), Plan::<D, C>::BIAS, Plan::<D, C>::GROUP_QUADS);
    // Two quads go in at once where an instruction takes them.
    let in_twos = const { D::TWO_ROWS && ROWS > 1 };
    if in_twos && quad & 1 == 0 {
        return;
    }
    let starts = quad % len == usize::from(in_twos);
    let zero = isa.splat_int(0);
    let mut weights = [[zero, zero]; WIDTH];
    for t in 0..WIDTH {
        if in_twos {
            weights[t][0] = steps[t].levels(isa, quad - 1, bias);
        }
        weights[t][1] = steps[t].levels(isa, quad, bias);
    }
    for r in 0..ROWS {
        if starts {
            sums[r] = [start_sum::<D, C>(dots, input[r].terms[quad / len]); WIDTH];
        }
        if const { D::TWO_ROWS && ROWS > 1 } {
            if r & 1 == 1 {
                add_two_rows::<D, C, ROWS, WIDTH>(dots, quad, r & !1, input, &weights, sums);
            }
        } else {
            add_row::<D, C, WIDTH>(dots, quad, &input[r], &weights, &mut sums[r]);
        }
    }
}

/// The sum that a group starts from, given the bits of its term.
#[inline(always)]
fn start_sum<D: Dots, C: Described>(dots: D, term: u32) -> D::Sum {
    let isa = dots.isa();
    if Plan::<D, C>::STARTS_FROM_TERM {
        dots.start_sum(isa.splat_int(term))
    } else if Plan::<D, C>::STARTS_FROM_PAIRS {
        dots.start_pairs(isa.splat_int(term))
    } else if Plan::<D, C>::SUMS_ARE_FLOATS {
        dots.start_sum(isa.splat_int(FLOAT_BASE.to_bits()))
    } else {
        dots.start_sum(isa.splat_int(0))
    }
}

/// Each tile's `weights` are those of the quad before, which only two rows take, and of this one.
#[inline(always)]
fn add_row<D: Dots, C: Described, const WIDTH: usize>(
    dots: D,
    quad: usize,
    input: &Step,
    weights: &[[Int<D>; 2]; WIDTH],
    sums: &mut [D::Sum; WIDTH],
) {
    let isa = dots.isa();
    let four = isa.splat_int(input.quads[quad]);
    for t in 0..WIDTH {
        let (sum, weights) = (&mut sums[t], &weights[t]);
        if Plan::<D, C>::IS_WIDE {
            *sum = dots.dot_wide(*sum, weights[1], four);
        } else {
            *sum = dots.dot(*sum, weights[1], four);
            if D::NARROW_SUMS && (quad + 1) & (Plan::<D, C>::QUADS_PER_CARRY - 1) == 0 {
                *sum = dots.carry(*sum);
            }
        }
    }
}

/// Adds an odd `quad` and the one before it, for the row `first` and the next. Within a group their sums stay mixed.
#[inline(always)]
fn add_two_rows<D: Dots, C: Described, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    quad: usize,
    first: usize,
    input: &[Step; ROWS],
    weights: &[[Int<D>; 2]; WIDTH],
    sums: &mut Sums<D, ROWS, WIDTH>,
) {
    let len = Plan::<D, C>::GROUP_QUADS;
    let inputs = [input[first].two_quads(quad / 2), input[first + 1].two_quads(quad / 2)];
    for t in 0..WIDTH {
        let mut both = [sums[first][t], sums[first + 1][t]];
        if quad % len == 1 {
            both = dots.mix(both);
        }
        both = dots.dot_two_rows(both, weights[t], inputs);
        if quad % len == len - 1 {
            both = dots.mix(both);
        }
        [sums[first][t], sums[first + 1][t]] = both;
    }
}

/// Scales tile `t`'s sums of a group, and adds them to the totals. The first of two waits in `first_halves`.
#[inline(always)]
fn add_group<D: Dots, C: Described, O: Operand<D::Isa>, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    group: usize,
    t: usize,
    (input, step): (&[Step; ROWS], &O),
    sums: &Sums<D, ROWS, WIDTH>,
    first_halves: &mut Totals<D, ROWS, WIDTH>,
    totals: &mut Totals<D, ROWS, WIDTH>,
) {
    let (isa, scale) = (dots.isa(), step.scale(dots.isa(), group));
    let scale = [scale, isa.mul(scale, isa.splat(-FLOAT_BASE))];
    for r in 0..ROWS {
        let (first_half, total) = (&mut first_halves[r][t], &mut totals[r][t]);
        add_scaled::<D, C>(dots, group, sums[r][t], &scale, input[r].scale, first_half, total);
    }
    if Plan::<D, C>::HAS_MINIMUM {
        let mut minimum = step.minimum(isa, group);
        // Here no term takes the bias out of the sums.
        if Plan::<D, C>::BIAS > 0 {
            minimum = isa.mul_add(scale[0], isa.splat(Plan::<D, C>::BIAS.into()), minimum);
        }
        for r in 0..ROWS {
            let sum = isa.splat(f32::from_bits(input[r].terms[group]));
            totals[r][t] = isa.mul_add(minimum, sum, totals[r][t]);
        }
    }
}

/// Takes the weights' scale, and its product with `-FLOAT_BASE`.
#[inline(always)]
fn add_scaled<D: Dots, C: Described>(
    dots: D,
    group: usize,
    sum: D::Sum,
    &[scale, base]: &[Float<D>; 2],
    row_scale: f32,
    first_half: &mut Float<D>,
    total: &mut Float<D>,
) {
    let isa = dots.isa();
    let (sum, row_scale) = (dots.finish_sum(sum), isa.splat(row_scale));
    let as_floats = Plan::<D, C>::SUMS_ARE_FLOATS;
    let sum = if as_floats { isa.reinterpret(sum) } else { isa.to_float(sum) };
    if Plan::<D, C>::HAS_TWO_GROUPS {
        if group == 0 {
            *first_half =
                if as_floats { isa.mul_add(sum, scale, base) } else { isa.mul(sum, scale) };
        } else {
            let sum = if as_floats { isa.add(sum, isa.splat(-FLOAT_BASE)) } else { sum };
            *total = isa.mul_add(isa.mul_add(sum, scale, *first_half), row_scale, *total);
        }
    } else if as_floats {
        *total = isa.mul_add(isa.mul_add(sum, scale, base), row_scale, *total);
    } else {
        *total = isa.mul_add(sum, isa.mul(scale, row_scale), *total);
    }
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
