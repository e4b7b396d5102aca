//! Rounds activations to eight bits, as the CPU does.

use cubecl::prelude::*;

use super::outliers::is_outlier;
use crate::cube::matmul::band::Four;
use crate::cube::numbers::MAGNITUDE;

/// 1.5 * 2^23: a sum of this size has no fraction, and an integer in its low bits.
pub const NO_FRACTION: f32 = 12_582_912.0;

/// Gives the scale of the step at `first`. The low byte of each of `levels` is a rounded value, or zero for one beyond `limit`.
#[cube]
pub fn round_step<F: Float>(
    input: &[Four<F>],
    first: usize,
    limit: u32,
    levels: &mut Array<Four<f32>>,
) -> f32 {
    // Compared as integers, a NaN is the largest magnitude and so reaches the scale.
    let mut peaks = Four::new(0u32);
    #[unroll]
    for quad in 0..8usize {
        let mut values = Four::<f32>::cast_from(input[first + quad]);
        #[unroll]
        for lane in 0..4usize {
            let value = values.extract(lane);
            values.insert(lane, select(is_outlier(value, limit), 0f32, value));
        }
        levels[quad] = values;
        peaks = max(peaks, Four::<u32>::reinterpret(levels[quad]) & Four::new(MAGNITUDE));
    }
    let peak = max(
        max(peaks.extract(0usize), peaks.extract(1usize)),
        max(peaks.extract(2usize), peaks.extract(3usize)),
    );
    let inverse =
        select(peak < comptime!(1e-35f32.to_bits()), 0f32, 127f32 / f32::reinterpret(peak));
    #[unroll]
    for quad in 0..8usize {
        levels[quad] = levels[quad] * Four::new(inverse) + Four::new(NO_FRACTION);
    }
    f32::reinterpret(peak) / 127f32
}
