//! One side of a layer's statistics, taken apart for feedback.
//!
//! If errors `Δ` cost `Δ H Δᵀ` and `H⁻¹ = L Lᵀ`, then `Δ = z Lᵀ` costs `|z|²`. Each value that is
//! rounded fixes one `z`, and the column of `L` below it says how the later values should give way.

use core::ops::Range;

use crate::cpu::cut;
use faer::dyn_stack::{MemBuffer, MemStack};
use faer::linalg::cholesky::llt::factor::{cholesky_in_place, cholesky_in_place_scratch};
use faer::linalg::triangular_inverse::invert_lower_triangular;
use faer::{Mat, Par};

use super::Moments;
use crate::{Error, Result};

/// The most typical squares that one counts for when the others give way to it. To make up for all
/// of a huge channel's error they would go so far as to be useless on any input without it.
pub const LARGEST: f32 = 1e3;

/// Moments in units of their largest, so that no sum of them overflows.
pub struct Side {
    pub unit: f32,
    pub diagonal: Vec<f32>,
    pub damped: Vec<f32>,
    /// The same before it is drawn toward an even one. Correlations are taken against it.
    spreads: Vec<f32>,
    typical: f32,
    pub span: usize,
    /// None if there is only the diagonal.
    pub squares: Vec<Mat<f32>>,
}

impl Side {
    /// Each square gains the share `own` of itself, which weakens every correlation, and the share
    /// `floor` of a typical one, so that none counts for nothing.
    ///
    /// `chance` is the square of the correlation that two unrelated values would show in so few samples.
    /// What is no more than that is dropped, and what is little more is weakened (Ledoit and Wolf, 2004).
    pub fn new(moments: &Moments, own: f32, floor: f32, chance: f32) -> Result<Self> {
        let unit = moments.diagonal.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let diagonal: Vec<_> = moments.diagonal.iter().map(|square| square / unit).collect();
        // A few huge channels must not set what is typical, nor must those that are always zero.
        let mut used: Vec<_> = diagonal.iter().copied().filter(|&square| square > 0.0).collect();
        used.sort_by(f32::total_cmp);
        let typical = used.get(used.len() / 2).map_or(1.0, |median| {
            (used.iter().sum::<f32>() / used.len() as f32).min(4.0 * median).max(1e-20)
        });
        let mut squares = moments.squares(unit)?;
        let by_chance = chance / mean_square_correlation(&squares, &diagonal);
        let own = if by_chance < 1.0 { own.max(by_chance / (1.0 - by_chance)) } else { own };
        if by_chance >= 1.0 {
            squares.clear();
        }
        let damp = |square: &f32| square * (1.0 + own) + typical * floor;
        let spreads: Vec<_> = diagonal.iter().map(damp).collect();
        // A square's logarithm varies two to five times as much by chance as a correlation does, and
        // more in a handful of samples, which may all be zero.
        let damped = drawn_together(&spreads, 3.0 * chance * (1.0 + 4.0 * chance));
        Ok(Self {
            unit,
            diagonal,
            damped,
            spreads,
            typical: typical * (1.0 + own),
            span: moments.span,
            squares,
        })
    }

    /// That of two different values, as far as it is believed.
    pub fn correlation(&self, a: usize, b: usize) -> f32 {
        match a / self.span == b / self.span {
            true => {
                self.squares[a / self.span][(a % self.span, b % self.span)]
                    / (self.spreads[a].sqrt() * self.spreads[b].sqrt())
            }
            false => 0.0,
        }
    }

    /// The factor of one square. The values in each `block` stay together, so that its scales can be
    /// chosen once all that comes before it is known. The most important go first.
    pub fn factor(&self, square: usize, block: usize) -> Result<Factor> {
        let (first, products) = (square * self.span, &self.squares[square]);
        let (len, damped) = (products.nrows(), &self.damped[first..]);
        let sum = |block: &Range<usize>| damped[block.clone()].iter().sum::<f32>();
        let mut blocks: Vec<_> = cut(0..len, block).collect();
        // A short last block stays last, which keeps the others in step with the batches.
        blocks[..len / block].sort_by(|a, b| sum(b).total_cmp(&sum(a)));
        let in_order = |block: Range<usize>| {
            let mut block = Vec::from_iter(block);
            block.sort_by(|&a, &b| damped[b].total_cmp(&damped[a]));
            block
        };
        let order: Vec<_> = blocks.into_iter().flat_map(in_order).collect();

        // Correlations are well within f32 whatever the channels' sizes. They go in backwards, since
        // the inverse of that factor is the factor of the inverse, turned.
        let shrink: Vec<_> =
            self.spreads[first..][..len].iter().map(|square| square.sqrt().recip()).collect();
        let mut backwards = Mat::from_fn(len, len, |row, col| {
            let (a, b) = (order[len - 1 - row], order[len - 1 - col]);
            if row == col { 1.0 } else { products[(a, b)] * shrink[a] * shrink[b] }
        });
        cholesky(&mut backwards)?;
        let mut lower = Mat::zeros(len, len);
        invert_lower_triangular(lower.as_mut(), backwards.as_ref(), Par::Seq);
        let spread = |index: &usize| damped[*index].min(LARGEST * self.typical).sqrt().recip();
        let spread: Vec<_> = order.iter().map(spread).collect();
        for col in 0..len {
            for row in 0..len {
                backwards[(row, col)] = lower[(len - 1 - col, len - 1 - row)] * spread[row];
            }
        }
        let cost = |(index, turn): (&usize, usize)| damped[*index] / lower[(turn, turn)].powi(2);
        let costs = order.iter().zip((0..len).rev()).map(cost).collect();
        Ok(Factor {
            order: order.iter().map(|index| first + index).collect(),
            costs,
            lower: backwards,
        })
    }
}

/// Replaces the lower half of a matrix by its factor.
pub fn cholesky(matrix: &mut Mat<f32>) -> Result<()> {
    let mut scratch = MemBuffer::new(cholesky_in_place_scratch::<f32>(
        matrix.nrows(),
        Par::Seq,
        Default::default(),
    ));
    let (stack, exact) = (MemStack::new(&mut scratch), Default::default());
    cholesky_in_place(matrix.as_mut(), exact, Par::Seq, stack, Default::default())
        .map_err(|_| Error::Statistics("its matrix is no sum of products".to_owned()))?;
    Ok(())
}

/// Over the pairs of values that are ever used. With none it is zero.
fn mean_square_correlation(squares: &[Mat<f32>], mut diagonal: &[f32]) -> f32 {
    let (mut sum, mut pairs) = (0.0, 0usize);
    for square in squares {
        let own = diagonal.split_off(..square.nrows()).expect("the squares cover the diagonal");
        let used = Vec::from_iter((0..own.len()).filter(|&index| own[index] > 0.0));
        for (before, &col) in used.iter().enumerate() {
            let share = |&row: &usize| f64::from(square[(row, col)]).powi(2) / f64::from(own[row]);
            sum += used[..before].iter().map(share).sum::<f64>() / f64::from(own[col]);
            pairs += before;
        }
    }
    (sum / pairs.max(1) as f64) as f32
}

/// Takes the variance `noise` out of the values' logarithms.
fn drawn_together(values: &[f32], noise: f32) -> Vec<f32> {
    let logs = Vec::from_iter(values.iter().map(|&value| f64::from(value).ln()));
    let mean = logs.iter().sum::<f64>() / logs.len() as f64;
    let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / logs.len() as f64;
    let kept = (1.0 - f64::from(noise) / variance).max(0.0);
    logs.iter().map(|log| (mean + kept * (log - mean)).exp() as f32).collect()
}

pub struct Factor {
    /// The order in which the square's inputs or outputs are rounded.
    pub order: Vec<usize>,
    /// In that order, what each one's squared error costs once the later ones have given way.
    costs: Vec<f32>,
    /// `L`, in that order.
    pub lower: Mat<f32>,
}

impl Factor {
    /// Puts its costs in their places among those of all inputs or outputs.
    pub fn place_costs(&self, all: &mut [f32]) {
        self.order.iter().zip(&self.costs).for_each(|(&index, &cost)| all[index] = cost);
    }
}
