//! Finds a matrix's rotation, and rounds its rotated rows.

use half::bf16;

use super::Rotation;
use super::rotation::rotate_each;
use crate::Result;
use crate::cpu::family::Floats;
use crate::cpu::float::cut;
use crate::cpu::isa::AnyIsa;
use crate::cpu::threads::map_jobs;
use crate::format::grouped::GroupedRow;
use crate::format::rotated::blocks;
use crate::format::{LANES, RotatedLayout};
use crate::hadamard::sign;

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

/// As [`cpu::encode`](crate::cpu::encode), for filters with so many taps.
pub fn encode(
    isa: AnyIsa,
    layout: &RotatedLayout,
    taps: usize,
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    if layout.rotation_bytes() == 0 {
        return Ok(());
    }
    let (taps, levels) = (layout.fitting_taps(taps), layout.levels());
    let mut factors = channel_sizes(layout, taps, values)?;
    let mut inverses = vec![0.0; factors.len()];
    for block in blocks(factors.len()) {
        for at in block.clone() {
            let factor =
                bf16::from_f32(sign(at) * factors[at] / (block.len() as f32).sqrt()).to_f32();
            // The transform is its own inverse, but for the block's length.
            (factors[at], inverses[at]) = if factor.is_normal() {
                (factor, factor.recip() / block.len() as f32)
            } else {
                (0.0, 0.0)
            };
        }
    }
    layout.write_rotation(taps, &factors, buffer);
    let rotation = Rotation::of(layout, buffer);
    let done = map_jobs(levels.tiles_mut(buffer), |index, mut tile| {
        let rows = values(index * LANES..layout.rows.min((index + 1) * LANES))?;
        let mut rows = if taps == 1 { rows } else { rotation.by_tap(&rows) };
        let (mut own, mut scratch) = (GroupedRow::new(&levels), vec![0.0; layout.cols]);
        for (lane, row) in rows.chunks_exact_mut(layout.cols).enumerate() {
            rotate_each(isa, row, &inverses, &mut scratch);
            let peak = row.iter().fold(0f32, |peak, value| peak.max(value.abs()));
            let (scale, inverse) =
                if peak > 1e-35 { (peak / 127.0, 127.0 / peak) } else { (0.0, 0.0) };
            own.numbers[0].scale = scale;
            for (code, value) in own.codes.iter_mut().zip(row) {
                *code = (*value * inverse + 128.5) as u8;
            }
            levels.write_row(&mut tile, lane, &own);
        }
        Ok(())
    });
    done.into_iter().collect()
}
