//! Arithmetic on single values, in place.

use super::Strided;
use super::rows::for_each_part;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
}

/// Evaluates an expression with an [`Operator`] as a function, so that no loop has to choose.
macro_rules! with_function {
    ($operator:expr, $op:ident => $body:expr) => {
        with_function!($operator, $op => $body; Add +, Subtract -, Multiply *, Divide /)
    };
    ($operator:expr, $op:ident => $body:expr; $($name:ident $sign:tt),*) => {
        match $operator {
            $(Operator::$name => {
                let $op = |a: f32, b: f32| a $sign b;
                $body
            })*
        }
    };
}

/// Combines each value with one number.
pub fn combine_with_number(isa: AnyIsa, values: &mut [f32], operator: Operator, number: f32) {
    for_each_part(values, 1, 2, &|_, part| {
        with_isa!(isa, isa => isa.run(#[inline(always)] || {
            with_function!(operator, op => for value in part {
                *value = op(*value, number);
            })
        }));
    });
}

/// Combines each value with the one of `other`, which has the same shape and two axes or more.
pub fn combine(isa: AnyIsa, values: &mut [f32], operator: Operator, other: &Strided<'_, f32>) {
    with_function!(operator, op => zip_with(isa, values, other, op));
}

/// As [`combine`], putting `filler` wherever the mask is not zero.
pub fn mask_fill(isa: AnyIsa, values: &mut [f32], mask: &Strided<'_, u8>, filler: f32) {
    // LLVM turns a plain choice into masked stores, which take AMD's processors five times as long.
    let (filler, all) = (filler.to_bits(), core::hint::black_box(u32::MAX));
    zip_with(isa, values, mask, move |x, hidden| {
        let kept = if hidden == 0 { all } else { 0 };
        f32::from_bits(x.to_bits() & kept | filler & !kept)
    });
}

fn zip_with<T: Copy + Sync>(
    isa: AnyIsa,
    values: &mut [f32],
    other: &Strided<'_, T>,
    op: impl Fn(f32, T) -> f32 + Sync,
) {
    let [rows, cols] = other.matrix(0).dims;
    for_each_part(values, cols, 2, &|first, part| {
        with_isa!(isa, isa => isa.run(#[inline(always)] || {
            let (mut index, mut row) = (first / rows, first % rows);
            let mut matrix = other.matrix(index);
            for out in part.chunks_exact_mut(cols) {
                if row == rows {
                    (index, row) = (index + 1, 0);
                    matrix = other.matrix(index);
                }
                matrix.combine_row(row, out, &op);
                row += 1;
            }
        }));
    });
}
