//! Activation functions, from polynomials that are as exact as an f32.
//!
//! The factors are minimax fits, with the highest power first.

use crate::cpu::elementwise::exp;
use crate::cpu::isa::Isa;
use crate::format::LANES;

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

const SIGN: u32 = 1 << 31;

#[inline(always)]
fn polynomial<I: Isa, const N: usize>(isa: I, factors: [f32; N], x: I::Float) -> I::Float {
    let mut sum = isa.splat(factors[0]);
    for &factor in &factors[1..] {
        sum = isa.mul_add(sum, x, isa.splat(factor));
    }
    sum
}

#[inline(always)]
fn abs<I: Isa>(isa: I, x: I::Float) -> I::Float {
    isa.reinterpret(isa.and(isa.bits(x), isa.splat_int(!SIGN)))
}

/// `|x|`, up to the end of the tail, and the chance that a normal value lies beyond it on either side.
#[inline(always)]
fn tails<I: Isa>(isa: I, x: I::Float) -> (I::Float, I::Float) {
    let size = isa.min(isa.splat(TAIL_END), abs(isa, x));
    (size, exp(isa, polynomial(isa, LOG_TAIL, size)))
}

/// An odd function that is `1 - gap` in size, away from zero.
#[inline(always)]
fn odd<I: Isa, const N: usize>(
    isa: I,
    near_zero: [f32; N],
    x: I::Float,
    gap: I::Float,
) -> I::Float {
    let near = isa.mul(x, polynomial(isa, near_zero, isa.mul(x, x)));
    let size = isa.bits(isa.mul_add(gap, isa.splat(-1.0), isa.splat(1.0)));
    let far = isa.reinterpret(isa.xor(size, isa.and(isa.bits(x), isa.splat_int(SIGN))));
    isa.if_less(abs(isa, x), isa.splat(NEAR_ZERO), near, far)
}

#[inline(always)]
fn gelu<I: Isa>(isa: I, x: I::Float) -> I::Float {
    let (size, tails) = tails(isa, x);
    isa.mul_add(isa.mul(size, isa.splat(-0.5)), tails, isa.max(isa.splat(0.0), x))
}

#[inline(always)]
fn erf<I: Isa>(isa: I, x: I::Float) -> I::Float {
    odd(isa, ERF, x, tails(isa, isa.mul(x, isa.splat(core::f32::consts::SQRT_2))).1)
}

#[inline(always)]
fn sigmoid<I: Isa>(isa: I, x: I::Float) -> I::Float {
    // `exp` has no subnormal results, so far out it is asked for a larger one.
    let (size, far, one) = (abs(isa, x), isa.splat(64.0), isa.splat(1.0));
    let lift = isa.if_less(size, far, isa.splat(0.0), far);
    let decay = exp(isa, isa.mul_add(size, isa.splat(-1.0), lift));
    let decay = isa.mul(decay, isa.if_less(size, far, one, isa.splat(1.603_810_9e-28)));
    isa.div(isa.if_less(x, isa.splat(0.0), decay, one), isa.add(one, decay))
}

#[inline(always)]
fn tanh<I: Isa>(isa: I, x: I::Float) -> I::Float {
    let decay = exp(isa, isa.mul(abs(isa, x), isa.splat(-2.0)));
    odd(isa, TANH, x, isa.div(isa.add(decay, decay), isa.add(isa.splat(1.0), decay)))
}

impl Curve {
    pub(super) fn apply<I: Isa>(self, isa: I, rows: &mut [&mut [f32]]) {
        macro_rules! apply {
            ($curve:ident) => {
                isa.run(
                    #[inline(always)]
                    || {
                        for row in rows {
                            by_vector(
                                isa,
                                row,
                                #[inline(always)]
                                |x| $curve(isa, x),
                            );
                        }
                    },
                )
            };
        }
        match self {
            Self::Gelu => apply!(gelu),
            Self::Erf => apply!(erf),
            Self::Sigmoid => apply!(sigmoid),
            Self::Tanh => apply!(tanh),
        }
    }
}

#[inline(always)]
pub(super) fn by_vector<I: Isa>(isa: I, values: &mut [f32], curve: impl Fn(I::Float) -> I::Float) {
    // What does not fill a vector is taken with the values before it, or with zeros.
    let (len, mut last) = (values.len(), [0.0; LANES]);
    let is_ragged = !len.is_multiple_of(LANES);
    if is_ragged {
        match values.last_chunk() {
            Some(end) => last = *end,
            None => last[..len].copy_from_slice(values),
        }
        last = isa.store(curve(isa.load(&last)));
    }
    // A curve is one long chain of steps, so the processor is given two at once.
    let (pairs, odd) = values.as_chunks_mut::<LANES>().0.as_chunks_mut::<2>();
    for [a, b] in pairs {
        (*a, *b) = (isa.store(curve(isa.load(a))), isa.store(curve(isa.load(b))));
    }
    for a in odd {
        *a = isa.store(curve(isa.load(a)));
    }
    match values.last_chunk_mut() {
        _ if !is_ragged => {}
        Some(end) => *end = last,
        None => values.copy_from_slice(&last[..len]),
    }
}
