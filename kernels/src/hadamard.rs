//! A Hadamard transform with fixed random signs, which spreads an outlier over its block.
//!
//! It keeps lengths and dot products. Without the signs, a constant offset would gather in one channel.

use crate::cpu::isa::Isa;
use crate::format::LANES;

const LONGEST: usize = 128;

/// A bit for each place in a block: the first of the fraction of π.
const SIGNS: u128 = 0x243f_6a88_85a3_08d3_1319_8a2e_0370_7344;

/// The sign of a place, in a row of any length.
pub(crate) fn sign(place: usize) -> f32 {
    if SIGNS >> (place % LONGEST) & 1 == 0 { 1.0 } else { -1.0 }
}

#[derive(Clone, Debug)]
pub struct Hadamard {
    /// Each place's sign, over the root of the block's length.
    factors: Vec<f32>,
}

impl Hadamard {
    /// The one with the longest block that divides rows of `len` values.
    pub fn for_rows(len: usize) -> Self {
        let block = 1usize << (len | LONGEST).trailing_zeros();
        let unit = (block as f32).sqrt().recip();
        Self { factors: (0..block).map(|place| sign(place) * unit).collect() }
    }

    /// Takes whole rows.
    pub fn apply(&self, values: &mut [f32]) {
        for block in values.chunks_exact_mut(self.factors.len()) {
            self.scale(block);
            butterflies(block);
        }
    }

    /// Takes whole rows.
    pub fn undo(&self, values: &mut [f32]) {
        for block in values.chunks_exact_mut(self.factors.len()) {
            butterflies(block);
            self.scale(block);
        }
    }

    fn scale(&self, block: &mut [f32]) {
        block.iter_mut().zip(&self.factors).for_each(|(value, factor)| *value *= factor);
    }
}

/// The transform of one block, without signs and without keeping lengths. `input` gives each vector of it.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
pub(crate) fn transform<I: Isa, const N: usize>(
    isa: I,
    input: impl Fn(usize) -> I::Float,
    out: &mut [f32],
) {
    let mut vectors = [isa.splat(0.0); N];
    for n in 0..N {
        vectors[n] = isa.butterflies(input(n));
    }
    for half in [1, 2] {
        for n in 0..N {
            if n & half == 0 && n + half < N {
                let (a, b) = (vectors[n], vectors[n + half]);
                (vectors[n], vectors[n + half]) =
                    (isa.add(a, b), isa.mul_add(b, isa.splat(-1.0), a));
            }
        }
    }
    let out = out[..N * LANES].as_chunks_mut().0;
    for n in 0..N {
        out[n] = isa.store(vectors[n]);
    }
}

/// The same for a block of any length, in place.
#[inline]
pub(crate) fn butterflies(block: &mut [f32]) {
    // The first two stages lie inside a vector, so only constant places let them be vectorized.
    for quad in block.as_chunks_mut::<4>().0 {
        let [a, b, c, d] =
            [quad[0] + quad[1], quad[0] - quad[1], quad[2] + quad[3], quad[2] - quad[3]];
        *quad = [a + c, b + d, a - c, b - d];
    }
    stages(block, if block.len() < 4 { 1 } else { 4 });
}

/// The stages from the one that pairs values `half` apart. That is the whole transform of a block of rows so long.
#[inline(always)]
pub(crate) fn stages(block: &mut [f32], mut half: usize) {
    while half < block.len() {
        for pair in block.chunks_exact_mut(2 * half) {
            let (low, high) = pair.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
        half *= 2;
    }
}
