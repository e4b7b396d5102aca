//! Burn's `attention`, with the scores of one band of queries in memory at a time.
//!
//! ```text
//! for each head of each sequence, on any thread:
//!     copy its keys and values into columns of vectors
//!     for each band of queries:
//!         scores = band · keysᵀ, scaled, biased and masked
//!         out = exp(scores - their largest) · values / their sum
//! ```

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use super::Strided;
use super::batched::{BAND, Columns, band, stack, store_band};
use super::rows::{exp_all, largest, total};
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::fresh::Blank;
use crate::format::LANES;

/// All are `[batch, heads, tokens, size]`, with no empty axis. The query has contiguous rows.
pub struct Attention<'a> {
    pub query: Strided<'a, f32>,
    /// These two may have fewer heads, which neighbouring queries then share.
    pub key: Strided<'a, f32>,
    pub value: Strided<'a, f32>,
    /// Shaped as the scores, and not zero where a key is hidden.
    pub mask: Option<Strided<'a, u8>>,
    pub bias: Option<Strided<'a, f32>>,
    pub scale: f32,
}

#[derive(Default)]
struct Scratch {
    keys: Columns,
    values: Columns,
    scores: Vec<Vector>,
    sums: Vec<Vector>,
}

/// A query that sees no key gives zeros.
pub fn attention(isa: AnyIsa, operands: &Attention<'_>) -> Vec<f32> {
    let Attention { query, value, .. } = operands;
    let dims = [query.matrices(), query.dims[2], value.dims[3], 2 * value.dims[2]];
    stack(dims, Scratch::default, |scratch, head, out| {
        with_isa!(isa, isa => isa.run(#[inline(always)] || operands.head(isa, head, scratch, out)));
    })
}

impl Attention<'_> {
    #[inline(always)]
    fn head<I: Isa>(&self, isa: I, head: usize, scratch: &mut Scratch, out: &mut Blank<'_>) {
        let Scratch { keys, values, scores, sums } = scratch;
        let shared = head / (self.query.dims[1] / self.key.dims[1]);
        let (query, value) = (self.query.matrix(head), self.value.matrix(shared));
        let seen = value.dims[0];
        keys.fill(self.key.matrix(shared).transposed());
        values.fill(value);
        scores.resize(BAND * keys.width(), Vector::zeroed());
        sums.resize(BAND * values.width(), Vector::zeroed());
        let mask = self.mask.as_ref().map(|mask| mask.matrix(head));
        let bias = self.bias.as_ref().map(|bias| bias.matrix(head));

        for first in (0..query.dims[0]).step_by(BAND) {
            keys.multiply(isa, band(&query, first), scores);
            let rows = cast_slice_mut::<_, f32>(scores).chunks_exact_mut(keys.width() * LANES);
            let mut inverses = [0.0; BAND];
            for ((token, padded), inverse) in (first..query.dims[0]).zip(rows).zip(&mut inverses) {
                let (row, padding) = padded.split_at_mut(seen);
                padding.fill(f32::NEG_INFINITY);
                row.iter_mut().for_each(|score| *score *= self.scale);
                if let Some(mask) = &mask {
                    let hide = |score, hidden| if hidden == 0 { score } else { f32::NEG_INFINITY };
                    mask.combine_row(token, row, hide);
                }
                if let Some(bias) = &bias {
                    bias.combine_row(token, row, |score, bias| score + bias);
                }
                let largest = largest(isa, padded).max(f32::MIN);
                padded.iter_mut().for_each(|score| *score -= largest);
                exp_all(isa, padded);
                let total = total(padded, |weight| weight);
                *inverse = if total == 0.0 { 0.0 } else { 1.0 / total };
            }
            let mut weights: [&[f32]; BAND] = [&[]; BAND];
            for (weights, row) in weights.iter_mut().zip(scores.chunks_exact(keys.width())) {
                *weights = cast_slice(row);
            }
            values.multiply(isa, weights, sums);
            for (row, inverse) in sums.chunks_exact_mut(values.width()).zip(inverses) {
                cast_slice_mut::<_, f32>(row).iter_mut().for_each(|sum| *sum *= inverse);
            }
            store_band(isa, sums, query.dims[0] - first, out);
        }
    }
}
