//! Rounds a matrix's rotated rows.

use super::Rotation;
use super::rotation::rotate_each;
use crate::Result;
use crate::cpu::family::Floats;
use crate::cpu::isa::AnyIsa;
use crate::cpu::threads::map_jobs;
use crate::cpu::trellis::Encoder;
use crate::format::grouped::GroupedRow;
use crate::format::rotated::LevelsLayout;
use crate::format::{LANES, RotatedLayout};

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
    let LevelsLayout::Bytes(levels) = layout.levels() else {
        let encoder = Encoder::new(isa, (layout, taps), values, None)?;
        return encoder.plain_rows(layout.rows, values).map(|rows| encoder.fill(&rows, buffer));
    };
    let rotation = Rotation::find(layout, taps, values, None)?;
    let (taps, inverses) = (rotation.taps, rotation.inverses());
    layout.write_rotation(taps, &rotation.factors, buffer);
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
