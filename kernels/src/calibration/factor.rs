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
const LARGEST: f32 = 1e3;

/// Moments in units of their largest, so that no sum of them overflows.
pub struct Side {
    pub unit: f32,
    pub diagonal: Vec<f32>,
    pub damped: Vec<f32>,
    typical: f32,
    pub span: usize,
    /// None if there is only the diagonal.
    pub squares: Vec<Mat<f32>>,
}

impl Side {
    /// Each square gains the share `own` of itself, which weakens every correlation, and the share
    /// `floor` of a typical one, so that none counts for nothing.
    pub fn new(moments: &Moments, own: f32, floor: f32) -> Result<Self> {
        let unit = moments.diagonal.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
        let diagonal: Vec<_> = moments.diagonal.iter().map(|square| square / unit).collect();
        // A few huge channels must not set what is typical, nor must those that are always zero.
        let mut used: Vec<_> = diagonal.iter().copied().filter(|&square| square > 0.0).collect();
        used.sort_by(f32::total_cmp);
        let typical = used.get(used.len() / 2).map_or(1.0, |median| {
            (used.iter().sum::<f32>() / used.len() as f32).min(4.0 * median).max(1e-20)
        });
        let damp = |square: &f32| square * (1.0 + own) + typical * floor;
        let (damped, squares) = (diagonal.iter().map(damp).collect(), moments.squares(unit)?);
        Ok(Self { unit, diagonal, damped, typical, span: moments.span, squares })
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
        let shrink: Vec<_> = damped[..len].iter().map(|square| square.sqrt().recip()).collect();
        let mut backwards = Mat::from_fn(len, len, |row, col| {
            let (a, b) = (order[len - 1 - row], order[len - 1 - col]);
            if row == col { 1.0 } else { products[(a, b)] * shrink[a] * shrink[b] }
        });
        let mut scratch =
            MemBuffer::new(cholesky_in_place_scratch::<f32>(len, Par::Seq, Default::default()));
        let (stack, exact) = (MemStack::new(&mut scratch), Default::default());
        cholesky_in_place(backwards.as_mut(), exact, Par::Seq, stack, Default::default())
            .map_err(|_| Error::Statistics("its matrix is no sum of products".to_owned()))?;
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
