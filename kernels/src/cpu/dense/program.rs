//! Applies steps to a block of values that a kernel has just made.
//!
//! ```text
//! for each step, and each row of the block: one loop over the row, in the level 1 cache
//! ```

use super::curves::by_vector;
use super::rows::softmax;
use super::strided::{Operand, edit_each, keep_turns_apart, zip_each};
use super::{Half, Operator, Prefix, Step, Steps};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::Patch;
use crate::format::{LANES, lanes};

/// Steps, for values in rows of a known length.
pub struct Program<'a> {
    steps: Vec<Step<Operand<'a, f32>, Operand<'a, u8>>>,
}

/// A rectangle of the values.
pub struct Block<'a> {
    pub rows: Vec<&'a mut [f32]>,
    /// Its first row and column.
    pub corner: [usize; 2],
}

impl<'a> Block<'a> {
    pub fn of(patch: &'a mut Patch<'_, f32>) -> Self {
        Self { corner: [patch.rows().start, patch.cols().start], rows: patch.rows_mut() }
    }
}

/// Evaluates an expression with an [`Operator`] as a function, so that no loop has to choose.
macro_rules! with_function {
    ($operator:expr, $op:ident => $body:expr) => {
        with_function!($operator, $op => $body; a, b;
            Add: a + b, Multiply: a * b, Subtract: a - b, Divide: a / b, SubtractFrom: b - a, DivideInto: b / a)
    };
    ($operator:expr, $op:ident => $body:expr; $a:ident, $b:ident; $($name:ident: $value:expr),*) => {
        match $operator {
            $(Operator::$name => {
                let $op = |$a: f32, $b: f32| $value;
                $body
            })*
        }
    };
}

#[inline(always)]
fn clamp(x: f32, low: f32, high: f32) -> f32 {
    let x = if x < low { low } else { x };
    if x > high { high } else { x }
}

#[inline(always)]
fn nearest_bf16<I: Isa>(isa: I, x: I::Float) -> I::Float {
    let (bits, int) = (
        isa.bits(x),
        #[inline(always)]
        |value| isa.splat_int(value),
    );
    let half = isa.add_int(int(0x7fff), isa.and(isa.shift_right(bits, 16), int(1)));
    let rounded = isa.reinterpret(isa.and(isa.add_int(bits, half), int(0xffff_0000)));
    // A NaN's bits might carry into its sign.
    isa.if_less(x, isa.splat(f32::INFINITY), rounded, x)
}

impl<'a> Program<'a> {
    pub fn new(steps: &Steps<'a>, cols: usize) -> Self {
        let step = |step: &Step<_, _>| match *step {
            // It is exact, and several times as fast.
            Step::Number(Operator::Divide, by)
                if by.to_bits() << 9 == 0 && by.recip().is_normal() =>
            {
                Step::Number(Operator::Multiply, by.recip())
            }
            _ => step.map_operands(
                |one: &super::Strided<'a, f32>| one.in_rows(cols),
                |one: &super::Strided<'a, u8>| one.in_rows(cols),
            ),
        };
        Self { steps: steps.iter().map(step).collect() }
    }

    /// The same for a kernel that applies the first steps itself.
    pub fn with_prefix(steps: &Steps<'a>, cols: usize) -> (Prefix, Self) {
        let mut rest = Self::new(steps, cols);
        (Prefix::take(&mut rest.steps, cols), rest)
    }

    pub fn apply(&self, isa: AnyIsa, block: &mut Block<'_>) {
        if !self.steps.is_empty() {
            with_isa!(isa, isa => self.apply_with(isa, block));
        }
    }

    fn apply_with<I: Isa>(&self, isa: I, block: &mut Block<'_>) {
        let (mut steps, mut kept) = (self.steps.iter().peekable(), Vec::new());
        let is_norm = |step: &Step<Operand<'_, f32>, _>| matches!(step, Step::Affine(scale, shift) if [scale.stride(), shift.stride()] == [1, 1]);
        while let Some(step) = steps.next() {
            match step {
                // A normalization and its activation are the usual steps, and take one pass.
                Step::Affine(scale, shift) if is_norm(step) => {
                    let bounds = match steps.next_if(|next| matches!(next, Step::Clamp(..))) {
                        Some(&Step::Clamp(low, high)) => [low, high],
                        _ => [f32::NEG_INFINITY, f32::INFINITY],
                    };
                    isa.run(
                        #[inline(always)]
                        || affine(isa, [scale, shift], bounds, block),
                    );
                }
                Step::Curve(curve) => curve.apply(isa, &mut block.rows),
                Step::Keep => kept = block.rows.iter().flat_map(|row| &**row).copied().collect(),
                _ => isa.run(
                    #[inline(always)]
                    || apply_step(isa, step, &kept, block),
                ),
            }
        }
    }
}

#[inline(always)]
fn affine<I: Isa>(
    isa: I,
    [scale, shift]: [&Operand<'_, f32>; 2],
    [low, high]: [f32; 2],
    block: &mut Block<'_>,
) {
    let ([first, col], len) = (block.corner, block.rows[0].len());
    let vectors = |row| {
        (
            scale.at(row, col)[..len].as_chunks::<LANES>(),
            shift.at(row, col)[..len].as_chunks::<LANES>(),
        )
    };
    let (mut own, varies) = (vectors(first), !(scale.has_one_row() && shift.has_one_row()));
    for (index, values) in block.rows.iter_mut().enumerate() {
        if varies {
            own = vectors(first + index);
        }
        let ((scales, last_scales), (shifts, last_shifts)) = own;
        let (whole, rest) = values[..len].as_chunks_mut::<LANES>();
        for ((x, scale), shift) in whole.iter_mut().zip(scales).zip(shifts) {
            let sums = isa.store(isa.add(isa.mul(isa.load(x), isa.load(scale)), isa.load(shift)));
            keep_turns_apart();
            *x = lanes!(i => clamp(sums[i], low, high));
        }
        for ((x, scale), shift) in rest.iter_mut().zip(last_scales).zip(last_shifts) {
            *x = clamp(*x * scale + shift, low, high);
        }
    }
}

#[inline(always)]
fn apply_step<I: Isa>(
    isa: I,
    step: &Step<Operand<'_, f32>, Operand<'_, u8>>,
    kept: &[f32],
    Block { rows, corner: [first, col] }: &mut Block<'_>,
) {
    macro_rules! each_row {
        ($place:pat, $values:ident => $body:expr) => {
            for (row, $values) in (*first..).zip(rows) {
                let $place = [row, *col];
                $body;
            }
        };
    }
    match *step {
        Step::Combine(operator, ref other) => {
            with_function!(operator, op => each_row!(place, values => other.combine(place, values, op)));
        }
        Step::Number(operator, number) => {
            with_function!(operator, op => each_row!(_, values => edit_each(values, |x| op(x, number))));
        }
        Step::CombineWithKept(operator) => with_function!(operator, op => {
            each_row!([row, _], values => zip_each(values, &kept[(row - *first) * values.len()..], op));
        }),
        Step::Affine(ref scale, ref shift) => each_row!(place, values => {
            scale.combine(place, values, |x, scale| x * scale);
            shift.combine(place, values, |x, shift| x + shift);
        }),
        Step::Clamp(low, high) => {
            each_row!(_, values => edit_each(values, |x| clamp(x, low, high)))
        }
        Step::Leaky(slope) => {
            each_row!(_, values => edit_each(values, |x| x * if x >= 0.0 { 1.0 } else { slope }));
        }
        Step::Fill(ref mask, filler) => {
            // LLVM turns a plain choice into masked stores, which take AMD's processors five times as long.
            let (filler, all) = (filler.to_bits(), core::hint::black_box(u32::MAX));
            let fill = |x: f32, hidden| {
                let kept = if hidden == 0 { all } else { 0 };
                f32::from_bits(x.to_bits() & kept | filler & !kept)
            };
            each_row!(place, values => mask.combine(place, values, fill));
        }
        Step::Round(Half::F16) => {
            each_row!(_, values => by_vector(isa, values, #[inline(always)] |x| isa.nearest_f16(x)));
        }
        Step::Round(Half::BF16) => {
            each_row!(_, values => by_vector(isa, values, #[inline(always)] |x| nearest_bf16(isa, x)));
        }
        Step::Softmax { or_zeros } => each_row!(_, values => softmax(isa, values, or_zeros)),
        Step::Curve(_) | Step::Keep => unreachable!("the program applies those"),
    }
}
