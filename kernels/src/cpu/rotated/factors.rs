//! Chooses the factor of each channel.

use half::bf16;

use super::Rotation;
use crate::Result;
use crate::cpu::family::Floats;
use crate::cpu::float::cut;
use crate::cpu::threads::map_jobs;
use crate::format::rotated::blocks;
use crate::format::{LANES, RotatedLayout};
use crate::hadamard::sign;

/// The most of a block's variance that one channel takes, in those of usual ones.
const MOST_SHARE: f32 = 64.0;

/// What the errors of a layer's inputs cost.
#[derive(Clone, Copy)]
pub struct Importance<'a> {
    /// For each column.
    pub costs: &'a [f32],
    /// The part of an uneven cost that feedback will not take care of. It is below one.
    pub left: f32,
}

/// The parts that the columns are measured in, whatever the number of threads.
const PARTS: usize = 16;

/// Each channel's root mean square, with every row counting the same, over the largest.
fn channel_sizes(layout: &RotatedLayout, taps: usize, values: Floats<'_>) -> Result<Vec<f32>> {
    let channels = layout.cols / taps;
    let parts = map_jobs(cut(0..layout.rows, layout.rows.div_ceil(PARTS)), |_, part| {
        let mut sums = vec![0.0; channels];
        for rows in cut(part, LANES) {
            for row in values(rows)?.chunks_exact(layout.cols) {
                let squares =
                    |values: &[f32]| values.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
                let share = squares(row).max(f64::MIN_POSITIVE).recip();
                sums.iter_mut()
                    .zip(row.chunks_exact(taps))
                    .for_each(|(sum, own)| *sum += squares(own) * share);
            }
        }
        Ok(sums)
    });
    let mut sums = vec![0.0; channels];
    for part in parts {
        let part: Result<Vec<f64>> = part;
        sums.iter_mut().zip(part?).for_each(|(sum, own)| *sum += own);
    }
    let largest = sums.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    Ok(sums.iter().map(|sum| (sum / largest).sqrt() as f32).collect())
}

/// The variance that each channel is given in its block. One that costs more gets more, and so a smaller error.
fn shares(sizes: &[f32], taps: usize, importance: Option<Importance<'_>>) -> Vec<f32> {
    let Some(Importance { costs, left }) = importance else { return vec![1.0; sizes.len()] };
    let harm = |(size, costs): (&f32, &[f32])| size * size * costs.iter().sum::<f32>();
    let harms = Vec::from_iter(sizes.iter().zip(costs.chunks_exact(taps)).map(harm));
    let mut used = Vec::from_iter(harms.iter().copied().filter(|&harm| harm > 0.0));
    used.sort_by(f32::total_cmp);
    let usual = used.get(used.len() / 2).copied().unwrap_or(1.0);
    harms.iter().map(|harm| (1.0 - left + left * harm / usual).sqrt().min(MOST_SHARE)).collect()
}

impl Rotation {
    /// The one after which all blocks of the matrix have one variance. The matrix is not empty.
    pub fn find(
        layout: &RotatedLayout,
        taps: usize,
        values: Floats<'_>,
        importance: Option<Importance<'_>>,
    ) -> Result<Self> {
        let taps = layout.fitting_taps(taps);
        let mut factors = channel_sizes(layout, taps, values)?;
        let shares = shares(&factors, taps, importance);
        for block in blocks(factors.len()) {
            let total: f32 =
                block.clone().filter(|&at| factors[at] > 0.0).map(|at| shares[at]).sum();
            let len = block.len() as f32;
            block.for_each(|at| factors[at] *= sign(at) * (total / shares[at]).sqrt() / len);
        }
        let largest = factors.iter().fold(1f32, |largest, factor| largest.max(factor.abs()));
        let stored = |factor: &f32| {
            Some(bf16::from_f32(factor / largest).to_f32()).filter(|factor| factor.is_normal())
        };
        Ok(Self::new(taps, factors.iter().map(|factor| stored(factor).unwrap_or(0.0)).collect()))
    }
}
