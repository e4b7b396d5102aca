//! Keeps a row's one very large activation in float.
//!
//! Transformers have a few channels that are fifty times the size of the others. One of those leaves
//! its 31 neighbours two bits each.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Pair;
use crate::cpu::isa::Isa;
use crate::cpu::known::HasSpec;
use crate::cpu::unpack::{TileStep, narrow_offset};
use crate::format::{STEP, Tile};

/// How far a step's scale must stand above its row's mean.
const FACTOR: f32 = 2.0;

/// A row's column and value, which is zero if it has none. The thread that rounds the row sets it.
#[derive(Default)]
pub struct Outlier(AtomicU64);

impl Clone for Outlier {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}

impl Outlier {
    /// The step that holds one, given the scales of a row.
    #[inline(always)]
    pub fn step_among(scales: impl ExactSizeIterator<Item = f32>) -> Option<usize> {
        let (count, mut sum, mut largest) = (scales.len(), 0.0, (0, 0.0));
        for (index, scale) in scales.enumerate() {
            sum += scale;
            if scale > largest.1 {
                largest = (index, scale);
            }
        }
        (largest.1 > FACTOR * sum / count as f32).then_some(largest.0)
    }

    /// Takes the largest of a step's values, whose magnitude is `peak`.
    #[inline(always)]
    pub fn take(&self, step: usize, values: &mut [f32; STEP], peak: f32) {
        let index = values.iter().position(|value| value.abs() == peak).expect("one is the peak");
        let value = core::mem::take(&mut values[index]);
        self.0.store(((step * STEP + index) as u64) << 32 | u64::from(value.to_bits()), Relaxed);
    }

    #[inline(always)]
    fn get(&self) -> (usize, f32) {
        let bits = self.0.load(Relaxed);
        ((bits >> 32) as usize, f32::from_bits(bits as u32))
    }
}

/// Adds each row's outlier, times its column of the tiles, to the row's sums.
#[inline(never)]
pub fn add<I: Isa>(
    isa: I,
    spec: impl HasSpec,
    tiles: &[Tile<'_>; 2],
    outliers: &[Outlier],
    sums: &mut [Pair],
) {
    debug_assert!(narrow_offset(&spec).is_none() && !spec.minimum);
    isa.run(
        #[inline(always)]
        || {
            for (outlier, sums) in outliers.iter().zip(sums) {
                let (col, value) = outlier.get();
                if value == 0.0 {
                    continue;
                }
                for (tile, sum) in tiles.iter().zip(sums) {
                    let step = TileStep::of(spec, tile, col / STEP);
                    let four = step.levels(isa, col % STEP / 4, 0);
                    let level =
                        isa.shift_right(isa.shift_left(four, 24 - 8 * (col % 4) as u32), 24);
                    let scale = step.scale(isa, col % STEP / spec.group);
                    let weight = isa.mul(isa.to_float(level), scale);
                    sum.0 = isa.store(isa.mul_add(weight, isa.splat(value), isa.load(&sum.0)));
                }
            }
        },
    );
}
