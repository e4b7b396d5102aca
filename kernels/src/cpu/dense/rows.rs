//! Ops that take a tensor row by row.

use super::curves::by_vector;
use super::strided::edit_each;
use crate::cpu::elementwise::exp;
use crate::cpu::isa::{AnyIsa, Isa, sum, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::{LANES, lanes};

/// The values that one thread takes at a time.
const PART: usize = 4 * 1024;

#[inline(always)]
pub(super) fn softmax<I: Isa>(isa: I, row: &mut [f32], or_zeros: bool) {
    let largest = largest(isa, row);
    let shift = isa.splat(-if or_zeros { largest.max(f32::MIN) } else { largest });
    by_vector(
        isa,
        row,
        #[inline(always)]
        |x| exp(isa, isa.add(x, shift)),
    );
    let total = total(row, |x| x);
    let inverse = if total == 0.0 { 0.0 } else { total.recip() };
    edit_each(row, |x| x * inverse);
}

/// The largest value, or any if one is NaN.
#[inline(always)]
fn largest<I: Isa>(isa: I, values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    let Some(last) = values.last_chunk() else {
        return values.iter().copied().fold(f32::NEG_INFINITY, larger);
    };
    // Four at once, since one would wait on itself.
    let ((fours, rest), mut best) =
        (values.as_chunks::<LANES>().0.as_chunks::<4>(), [isa.load(last); 4]);
    for four in fours {
        for (best, x) in best.iter_mut().zip(four) {
            *best = isa.max(*best, isa.load(x));
        }
    }
    let mut best = isa.max(isa.max(best[0], best[1]), isa.max(best[2], best[3]));
    for x in rest {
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
fn total(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let ((pairs, odd), [mut sums, mut others]) = (whole.as_chunks::<2>(), [[0.0; LANES]; 2]);
    for [x, y] in pairs {
        (sums, others) = (lanes!(i => sums[i] + term(x[i])), lanes!(i => others[i] + term(y[i])));
    }
    for x in odd {
        sums = lanes!(i => sums[i] + term(x[i]));
    }
    rest.iter().fold(sum(lanes!(i => sums[i] + others[i])), |total, &x| total + term(x))
}

/// Gives each row a mean of zero and a variance of one, and then `gamma`'s scale and `beta`'s shift.
///
/// The `values` are first copied from any `source`.
pub fn layer_norm(
    isa: AnyIsa,
    source: Option<&[f32]>,
    (gamma, beta): (&[f32], Option<&[f32]>),
    epsilon: f32,
    values: &mut [f32],
) {
    let (cols, len) = (gamma.len(), values.len());
    for_each_patch(
        values,
        len,
        [1, PART.next_multiple_of(cols)],
        threads_for(8 * len),
        || (),
        |(), mut patch| {
            let source = source.map(|source| &source[patch.cols()]);
            let part = patch.row_mut(0);
            source.inspect(|source| part.copy_from_slice(source));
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
        },
    );
}
