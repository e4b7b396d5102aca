//! Rounding in which later values make up for the errors of earlier ones.
//!
//! ```text
//! for each tile of sixteen rows, the most important first:
//!     for each column, the most important first:
//!         if it starts a block: search the block's scales
//!         round it, and move the later columns against its error       (GPTQ, arXiv 2210.17323)
//!     move the later rows against the tile's error                     (YAQA, arXiv 2505.22988)
//! ```

use crate::cpu::{Rounder, TileRounder, cut};
use crate::format::{LANES, Lanes, lanes};
use bytemuck::{cast_slice, cast_slice_mut};
use faer::linalg::matmul::matmul;
use faer::linalg::triangular_solve::solve_lower_triangular_in_place;
use faer::{Accum, MatMut, MatRef, Par};

use super::factor::Factor;

/// The columns whose errors reach the later ones in one product, unless a block is more.
const BATCH: usize = 32;

/// How the columns of a tile are rounded.
pub struct Feedback {
    /// The columns whose scales are chosen together.
    pub block: usize,
    /// What each one's squared error costs.
    pub costs: Vec<f32>,
    /// Without any, each is rounded on its own.
    pub factors: Vec<Factor>,
}

/// Some rows, rounded.
pub struct Rounded {
    /// Each row's, for [`Rounder::fill`].
    pub bytes: Vec<Vec<u8>>,
    /// The values less what they were rounded to, row by row.
    pub errors: Vec<f32>,
    /// The sum of `Δ H Δᵀ` under the damped `H`, if no rows have moved.
    pub cost: f64,
}

/// Replaces each column of a tile of these rows by what it is rounded to. It gives each row's bytes, and any cost.
pub type RoundTile<'a> = &'a (dyn Fn(&[usize], &mut [Lanes]) -> (Vec<Vec<u8>>, f64) + Sync);

/// Rounds `rows`, whose `values` lie one after another. `outputs` counts from the first of them.
pub fn round(
    round_tile: RoundTile<'_>,
    rows: &[usize],
    values: &[f32],
    outputs: Option<&Factor>,
) -> Rounded {
    let cols = values.len() / rows.len();
    let order: Vec<_> = match outputs {
        Some(factor) => factor.order.iter().map(|row| row - rows[0]).collect(),
        None => (0..rows.len()).collect(),
    };
    let mut targets =
        Vec::from_iter(order.iter().flat_map(|row| &values[row * cols..][..cols]).copied());
    let mut all =
        Rounded { bytes: vec![Vec::new(); rows.len()], errors: values.to_vec(), cost: 0.0 };
    for turns in cut(0..rows.len(), LANES) {
        let (own, later) = targets[turns.start * cols..].split_at_mut(turns.len() * cols);
        let mut tile = vec![[0.0; LANES]; cols];
        for (lane, row) in own.chunks_exact(cols).enumerate() {
            tile.iter_mut().zip(row).for_each(|(column, &value)| column[lane] = value);
        }
        let lanes = &order[turns.clone()];
        let indices: Vec<_> = lanes.iter().map(|&row| rows[row]).collect();
        let (bytes, cost) = round_tile(&indices, &mut tile);
        all.cost += cost;

        let finished = bytes.into_iter().zip(own.chunks_exact_mut(cols));
        for (lane, (bytes, misses)) in finished.enumerate() {
            let errors = &mut all.errors[lanes[lane] * cols..][..cols];
            for ((error, miss), column) in errors.iter_mut().zip(misses).zip(&tile) {
                (*error, *miss) = (*error - column[lane], *miss - column[lane]);
            }
            all.bytes[lanes[lane]] = bytes;
        }
        if let Some(Factor { lower, .. }) = outputs {
            let mut z = MatMut::from_row_major_slice_mut(own, turns.len(), cols);
            solve_lower_triangular_in_place(
                lower.get(turns.clone(), turns.clone()),
                z.as_mut(),
                Par::Seq,
            );
            let later = MatMut::from_row_major_slice_mut(later, rows.len() - turns.end, cols);
            matmul(later, Accum::Add, lower.get(turns.end.., turns), z, -1.0, Par::Seq);
        }
    }
    all
}

impl Feedback {
    /// As [`RoundTile`].
    pub fn round_tile(
        &self,
        rounder: &dyn Rounder,
        rows: &[usize],
        tile: &mut [Lanes],
    ) -> (Vec<Vec<u8>>, f64) {
        let (mut owned, mut cost) = (rounder.tile(rows), 0.0);
        let rounder = &mut *owned;
        let mut round = |rounder: &mut dyn TileRounder, column: usize, targets: Lanes| {
            let values = rounder.round(column, targets);
            let misses = lanes!(i => targets[i] - values[i]);
            cost +=
                f64::from(self.costs[column] * misses.iter().map(|miss| miss * miss).sum::<f32>());
            (values, misses)
        };
        for block in cut(0..tile.len(), self.block).filter(|_| self.factors.is_empty()) {
            rounder.choose_scales(block.start, &tile[block.clone()], &self.costs[block.clone()]);
            block.for_each(|column| tile[column] = round(rounder, column, tile[column]).0);
        }
        for Factor { order, lower, .. } in &self.factors {
            let mut targets: Vec<_> = order.iter().map(|&column| tile[column]).collect();
            for batch in cut(0..order.len(), BATCH.max(self.block)) {
                for turn in batch.clone() {
                    let column = order[turn];
                    if turn % self.block == 0 {
                        let first = column - column % self.block;
                        let block = first..tile.len().min(first + self.block);
                        (turn..turn + block.len())
                            .for_each(|turn| tile[order[turn]] = targets[turn]);
                        rounder.choose_scales(first, &tile[block.clone()], &self.costs[block]);
                    }
                    let (values, misses) = round(rounder, column, targets[turn]);
                    let below = &lower.col_as_slice(turn)[turn..batch.end];
                    let z = lanes!(i => misses[i] / below[0]);
                    for (target, share) in targets[turn..].iter_mut().zip(below).skip(1) {
                        *target = lanes!(i => target[i] - share * z[i]);
                    }
                    (tile[column], targets[turn]) = (values, z);
                }
                let (z, later) = targets[batch.start..].split_at_mut(batch.len());
                let z =
                    MatRef::from_column_major_slice(cast_slice::<_, f32>(z), LANES, batch.len());
                let len = later.len();
                let later = MatMut::from_column_major_slice_mut(cast_slice_mut(later), LANES, len);
                matmul(
                    later,
                    Accum::Add,
                    z,
                    lower.get(batch.end.., batch).transpose(),
                    -1.0,
                    Par::Seq,
                );
            }
        }
        (owned.finish(), cost)
    }
}
