//! Ops that take a tensor row by row, in place.

use crate::cpu::elementwise::exp;
use crate::cpu::isa::{AnyIsa, Isa, sum, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::{LANES, lanes};

/// The values that one thread takes at a time.
const PART: usize = 4 * 1024;

/// Calls `edit` with runs of whole rows, and the index of the first. A value is worth `cost`
/// multiplications of a product.
pub(super) fn for_each_part(
    values: &mut [f32],
    cols: usize,
    cost: usize,
    edit: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    let (len, part) = (values.len(), PART.next_multiple_of(cols));
    let edit = |(): &mut (), mut patch: crate::cpu::threads::Patch<'_, f32>| {
        edit(patch.cols().start / cols, patch.row_mut(0));
    };
    for_each_patch(values, len, [1, part], threads_for(cost * len), || (), edit);
}

pub fn softmax(isa: AnyIsa, values: &mut [f32], cols: usize) {
    for_each_part(
        values,
        cols,
        16,
        &|_, part| with_isa!(isa, isa => softmax_rows(isa, part, cols)),
    );
}

/// One pass over all rows for each step, so that short rows fill whole vectors.
fn softmax_rows<I: Isa>(isa: I, values: &mut [f32], cols: usize) {
    isa.run(
        #[inline(always)]
        || {
            for row in values.chunks_exact_mut(cols) {
                let largest = largest(isa, row);
                for value in row {
                    *value -= largest;
                }
            }
            exp_all(isa, values);
            for row in values.chunks_exact_mut(cols) {
                let inverse = 1.0 / total(row, |x| x);
                for value in row {
                    *value *= inverse;
                }
            }
        },
    );
}

#[inline(always)]
pub(super) fn exp_all<I: Isa>(isa: I, values: &mut [f32]) {
    let (whole, rest) = values.as_chunks_mut();
    for x in whole {
        *x = isa.store(exp(isa, isa.load(x)));
    }
    if !rest.is_empty() {
        let mut last = [0.0; LANES];
        last[..rest.len()].copy_from_slice(rest);
        rest.copy_from_slice(&isa.store(exp(isa, isa.load(&last)))[..rest.len()]);
    }
}

/// The largest value, or any if one is NaN.
#[inline(always)]
pub(super) fn largest<I: Isa>(isa: I, values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let Some(last) = values.last_chunk() else {
        return values.iter().copied().fold(f32::NEG_INFINITY, larger);
    };
    let mut best = isa.load(last);
    for x in values.as_chunks().0 {
        best = isa.max(best, isa.load(x));
    }
    let mut best = isa.store(best);
    for half in [8, 4, 2, 1] {
        for i in 0..half {
            best[i] = larger(best[i], best[half + i]);
        }
    }
    best[0]
}

/// The sum of `term` over the values.
#[inline(always)]
pub(super) fn total(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let ((whole, rest), mut sums) = (values.as_chunks::<LANES>(), [0.0; LANES]);
    for x in whole {
        sums = lanes!(i => sums[i] + term(x[i]));
    }
    rest.iter().fold(sum(sums), |total, &x| total + term(x))
}

/// Gives each row a mean of zero and a variance of one, and then `gamma`'s scale and `beta`'s shift.
pub fn layer_norm(
    isa: AnyIsa,
    values: &mut [f32],
    gamma: &[f32],
    beta: Option<&[f32]>,
    epsilon: f32,
) {
    let cols = gamma.len();
    for_each_part(values, cols, 8, &|_, part| {
        with_isa!(isa, isa => isa.run(#[inline(always)] || for row in part.chunks_exact_mut(cols) {
            let mean = total(row, |x| x) / cols as f32;
            let variance = total(row, |x| (x - mean) * (x - mean)) / cols as f32;
            let inverse = 1.0 / (variance + epsilon).sqrt();
            for (value, gamma) in row.iter_mut().zip(gamma) {
                *value = (*value - mean) * inverse * gamma;
            }
            for (value, beta) in row.iter_mut().zip(beta.unwrap_or_default()) {
                *value += beta;
            }
        }));
    });
}
