//! Copies rows whose blocks stay whole.

use core::convert::Infallible;

use super::file::fill_tiles;
use super::matrix::AbsmaxMatrix;
use crate::format::{AbsmaxLayout, LANES};

/// Fills a buffer of zeros, whose scales are f32. Each of `rows` names a source and a row of it.
pub fn join_rows(
    layout: &AbsmaxLayout,
    sources: &[(&AbsmaxLayout, &[u8])],
    rows: &[(usize, usize)],
    buffer: &mut [u8],
) {
    let sources = Vec::from_iter(sources.iter().map(|(own, bytes)| AbsmaxMatrix::new(own, bytes)));
    let (scales, zeros) = buffer[layout.scales_at()..].split_at_mut(layout.scale_bytes());
    for (block, out) in scales.as_chunks_mut().0.iter_mut().enumerate() {
        let first = block * layout.block();
        let (source, row) = rows[first / layout.cols];
        let (scale, zero) = sources[source].numbers_at(row, first % layout.cols);
        *out = scale.to_le_bytes();
        if let Some(zero) = zero {
            zeros.as_chunks_mut().0[block] = zero.to_le_bytes();
        }
    }
    let Ok(()) = fill_tiles::<Infallible>(layout, buffer, |mut tile, own_rows| {
        let mut codes = vec![0; layout.cols];
        for index in own_rows {
            let (source, row) = rows[index];
            sources[source].for_each_code(row, |col, code| codes[col] = code);
            tile.write_codes(layout.format.levels.bits(), index % LANES, &codes);
        }
        Ok(())
    });
}
