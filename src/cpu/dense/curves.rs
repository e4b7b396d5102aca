//! Activation functions, from polynomials that are as exact as an f32.
//!
//! The factors are minimax fits, with the highest power first.

use super::rows::for_each_part;
use crate::cpu::elementwise::exp;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::format::{LANES, Lanes, lanes};

#[derive(Clone, Copy, Debug)]
pub enum Curve {
    Gelu,
    Erf,
    Sigmoid,
    Tanh,
}

/// From here on the normal distribution's tail is below 1e-9.
const TAIL_END: f32 = 6.0;
/// The logarithm of twice the tail.
const LOG_TAIL: [f32; 9] = [
    -1.188_914_7e-6,
    1.853_857e-5,
    -9.032_481e-5,
    -1.805_658_5e-4,
    4.996_036_6e-3,
    -0.036_447_335,
    -0.318_282_78,
    -0.797_886_7,
    0.0,
];

/// Below this, one minus something would lose an odd function's leading digits.
const NEAR_ZERO: f32 = 0.6;
/// There, each function over `x`, in powers of `x²`.
const ERF: [f32; 5] =
    [0.004_516_111, -0.026_649_7, 0.112_810_53, -0.376_125_16, core::f32::consts::FRAC_2_SQRT_PI];
const TANH: [f32; 6] =
    [-0.005_863_145_5, 0.020_763_528, -0.053_771_83, 0.133_317_29, -0.333_332_84, 1.0];

#[inline(always)]
fn polynomial<I: Isa, const N: usize>(isa: I, factors: [f32; N], x: Lanes) -> Lanes {
    let (x, mut sum) = (isa.load(&x), isa.splat(factors[0]));
    for &factor in &factors[1..] {
        sum = isa.mul_add(sum, x, isa.splat(factor));
    }
    isa.store(sum)
}

/// `|x|`, up to the end of the tail, and the chance that a normal value lies beyond it on either side.
#[inline(always)]
fn tails<I: Isa>(isa: I, x: Lanes) -> (Lanes, Lanes) {
    let size = lanes!(i => if x[i].abs() > TAIL_END { TAIL_END } else { x[i].abs() });
    (size, exp(isa, polynomial(isa, LOG_TAIL, size)))
}

/// An odd function that is `1 - gap` in size, away from zero.
#[inline(always)]
fn odd<I: Isa, const N: usize>(isa: I, near_zero: [f32; N], x: Lanes, gap: Lanes) -> Lanes {
    let slope = polynomial(isa, near_zero, lanes!(i => x[i] * x[i]));
    lanes!(i => if x[i].abs() < NEAR_ZERO { x[i] * slope[i] } else { (1.0 - gap[i]).copysign(x[i]) })
}

#[inline(always)]
fn gelu<I: Isa>(isa: I, x: Lanes) -> Lanes {
    let (size, tails) = tails(isa, x);
    lanes!(i => (if x[i] < 0.0 { 0.0 } else { x[i] }) - 0.5 * size[i] * tails[i])
}

#[inline(always)]
fn erf<I: Isa>(isa: I, x: Lanes) -> Lanes {
    odd(isa, ERF, x, tails(isa, lanes!(i => x[i] * core::f32::consts::SQRT_2)).1)
}

#[inline(always)]
fn sigmoid<I: Isa>(isa: I, x: Lanes) -> Lanes {
    let decay = exp(isa, lanes!(i => -x[i].abs()));
    lanes!(i => (if x[i] < 0.0 { decay[i] } else { 1.0 }) / (1.0 + decay[i]))
}

#[inline(always)]
fn tanh<I: Isa>(isa: I, x: Lanes) -> Lanes {
    let decay = exp(isa, lanes!(i => -2.0 * x[i].abs()));
    odd(isa, TANH, x, lanes!(i => 2.0 * decay[i] / (1.0 + decay[i])))
}

pub fn apply_curve(isa: AnyIsa, curve: Curve, values: &mut [f32]) {
    macro_rules! apply {
        ($curve:ident) => {
            for_each_part(values, 1, 16, |_, part| {
                with_isa!(isa, isa => by_vector(isa, part, #[inline(always)] |x| $curve(isa, x)))
            })
        };
    }
    match curve {
        Curve::Gelu => apply!(gelu),
        Curve::Erf => apply!(erf),
        Curve::Sigmoid => apply!(sigmoid),
        Curve::Tanh => apply!(tanh),
    }
}

fn by_vector<I: Isa>(isa: I, values: &mut [f32], curve: impl Fn(Lanes) -> Lanes) {
    let ((whole, rest), mut last) = (values.as_chunks_mut(), [[0.0; LANES]]);
    last[0][..rest.len()].copy_from_slice(rest);
    for vectors in [whole, &mut last] {
        isa.run(
            #[inline(always)]
            || {
                for x in vectors {
                    *x = curve(*x);
                }
            },
        );
    }
    rest.copy_from_slice(&last[0][..rest.len()]);
}
