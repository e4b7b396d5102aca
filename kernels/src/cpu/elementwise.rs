//! The small steps of a transformer between its products, each in one pass.

use super::AnyIsa;
use super::float::Vector;
use super::isa::{Isa, sum, with_isa};
use super::threads::{for_each_item, for_each_patch, threads_for};
use crate::format::{LANES, lanes};

/// The values that one thread takes at a time.
const PATCH: usize = 8 * 1024;

/// `e^x` within two units in the last place from -87 to 88, zero below -88, and NaN for NaN.
#[inline(always)]
pub fn exp<I: Isa>(isa: I, x: I::Float) -> I::Float {
    // 1.5 * 2^23 + 127: a sum with it has no fraction, and a biased exponent in its low bits.
    const SHIFTER: f32 = 12_583_039.0;
    const LN_2: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    // At -88 that exponent is zero, and so is the power.
    let held = isa.min(isa.splat(88.0), isa.max(isa.splat(-88.0), x));
    let shifted = isa.mul_add(held, isa.splat(core::f32::consts::LOG2_E), isa.splat(SHIFTER));
    let whole = isa.add(shifted, isa.splat(-SHIFTER));
    let rest =
        isa.mul_add(whole, isa.splat(-LN_2[1]), isa.mul_add(whole, isa.splat(-LN_2[0]), held));
    let mut series = isa.splat(1.0 / 720.0);
    for factor in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = isa.mul_add(series, rest, isa.splat(factor));
    }
    isa.mul(series, isa.reinterpret(isa.shift_left(isa.bits(shifted), 23)))
}

/// Multiplies each value by the SiLU of its gate.
pub fn gate<I: Isa>(isa: I, gates: &[Vector], values: &mut [Vector]) {
    isa.run(
        #[inline(always)]
        || {
            for (Vector(gate), Vector(value)) in gates.iter().zip(values) {
                let gate = isa.load(gate);
                let decay = exp(isa, isa.mul(gate, isa.splat(-1.0)));
                let silu = isa.div(gate, isa.add(isa.splat(1.0), decay));
                *value = isa.store(isa.mul(silu, isa.load(value)));
            }
        },
    );
}

/// As [`gate`], for any number of values.
pub fn gated(isa: AnyIsa, gates: &[f32], values: &[f32]) -> Vec<f32> {
    let mut out = values.to_vec();
    let mut patches = Vec::from_iter(gates.chunks(PATCH).zip(out.chunks_mut(PATCH)));
    let threads = threads_for(8 * values.len());
    for_each_item(
        &mut patches,
        threads,
        || (),
        |(), (gates, values)| {
            let vectors = |values: &[f32]| {
                let mut vectors = vec![Vector([0.0; LANES]); values.len().div_ceil(LANES)];
                bytemuck::cast_slice_mut(&mut vectors)[..values.len()].copy_from_slice(values);
                vectors
            };
            let mut own = vectors(values);
            with_isa!(isa, isa => gate(isa, &vectors(gates), &mut own));
            values.copy_from_slice(&bytemuck::cast_slice(&own)[..values.len()]);
        },
    );
    out
}

/// Calls `fill` with the index and the values of each row of `out`.
fn for_each_row(
    isa: AnyIsa,
    out: &mut [f32],
    cols: usize,
    fill: impl Fn(usize, &mut [f32]) + Sync,
) {
    let threads = threads_for(4 * out.len());
    for_each_patch(
        out,
        cols,
        [PATCH.div_ceil(cols.max(1)), cols],
        threads,
        || (),
        |(), mut patch| {
            with_isa!(isa, isa => isa.run(
                #[inline(always)]
                || for row in patch.rows() {
                    fill(row, patch.row_mut(row));
                }
            ));
        },
    );
}

/// Divides each row by its root mean square, and multiplies it by `gamma`.
pub fn rms_norm(isa: AnyIsa, input: &[f32], gamma: &[f32], epsilon: f32, out: &mut [f32]) {
    let cols = gamma.len();
    for_each_row(
        isa,
        out,
        cols,
        #[inline(always)]
        |row, out| {
            let row = &input[row * cols..][..cols];
            let ((whole, rest), mut squares) = (row.as_chunks::<LANES>(), [0.0; LANES]);
            for x in whole {
                squares = lanes!(i => squares[i] + x[i] * x[i]);
            }
            let squares = sum(squares) + rest.iter().map(|x| x * x).sum::<f32>();
            let inverse = 1.0 / (squares / cols as f32 + epsilon).sqrt();
            for ((out, x), gamma) in out.iter_mut().zip(row).zip(gamma) {
                *out = x * inverse * gamma;
            }
        },
    );
}

/// Turns the pairs of each head of `[batch, tokens, heads, size]` values by its token's angles.
///
/// `cos` and `sin` have `size` values a token. `sin` is negated for the first value of each pair.
pub fn rotate(
    isa: AnyIsa,
    input: &[f32],
    [tokens, heads, size]: [usize; 3],
    [cos, sin]: [&[f32]; 2],
    neighbours: bool,
    out: &mut [f32],
) {
    let half = size / 2;
    for_each_row(
        isa,
        out,
        heads * size,
        #[inline(always)]
        |row, out| {
            let [cos, sin] =
                [&cos[row % tokens * size..][..size], &sin[row % tokens * size..][..size]];
            for (x, out) in
                input[row * heads * size..].chunks_exact(size).zip(out.chunks_exact_mut(size))
            {
                if neighbours {
                    for i in 0..size {
                        out[i] = x[i] * cos[i] + x[i ^ 1] * sin[i];
                    }
                } else {
                    for (own, other) in [(0, half), (half, 0)] {
                        let terms = x[own..]
                            .iter()
                            .zip(&cos[own..])
                            .zip(x[other..].iter().zip(&sin[own..]));
                        for (out, ((own, cos), (other, sin))) in
                            out[own..][..half].iter_mut().zip(terms)
                        {
                            *out = own * cos + other * sin;
                        }
                    }
                }
            }
        },
    );
}
