//! Moves codes between tiles and the flat order of a file.

use super::matrix::AbsmaxMatrix;
use crate::cpu::threads::map_jobs;
use crate::format::{AbsmaxLayout, LANES, TileMut};

/// Calls `fill` with each tile and its rows, on all cores, and writes the tables.
pub(super) fn fill_tiles<E: Send>(
    layout: &AbsmaxLayout,
    buffer: &mut [u8],
    fill: impl Fn(TileMut<'_>, core::ops::Range<usize>) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (codes, tables) = buffer.split_at_mut(layout.tables_at());
    tables.iter_mut().zip(layout.tables()).for_each(|(out, byte)| *out = byte);
    let results = map_jobs(codes.chunks_mut(layout.tile_bytes().max(1)), |index, codes| {
        fill(AbsmaxLayout::tile_mut(codes), index * LANES..layout.rows.min((index + 1) * LANES))
    });
    results.into_iter().collect()
}

/// The error is the first row that would decode to NaN or an infinity.
pub fn from_file(layout: &AbsmaxLayout, file: &[u8], buffer: &mut [u8]) -> Result<(), usize> {
    let (levels, cols) = (layout.format.levels, layout.cols);
    let (flat, numbers) = file.split_at(layout.file_code_bytes());
    let (scales, zeros) = layout.numbers(numbers);
    let reach = |block| {
        scales.get(block).abs() * levels.highest()
            + zeros.map_or(0.0, |zeros| zeros.get(block).abs())
    };
    if let Some(block) = (0..layout.blocks()).find(|&block| !reach(block).is_finite()) {
        return Err(block * layout.block() / cols);
    }
    buffer[layout.scales_at()..][..numbers.len()].copy_from_slice(numbers);
    fill_tiles(layout, buffer, |mut tile, rows| {
        let mut nibbles = Vec::new();
        for row in rows {
            let first = row * cols;
            let codes = if levels.bits() == 4 {
                nibbles.clear();
                nibbles.extend(
                    flat[first / 2..(first + cols).div_ceil(2)]
                        .iter()
                        .flat_map(|byte| [byte >> 4, byte & 0xf]),
                );
                &nibbles[first % 2..][..cols]
            } else {
                &flat[first..][..cols]
            };
            if codes.iter().fold(false, |nan, code| nan | (code & 0x7f == 0x7f)) {
                return Err(row);
            }
            tile.write_codes(levels.bits(), row % LANES, codes);
        }
        Ok(())
    })
}

/// Fills a file of zeros.
pub fn to_file(layout: &AbsmaxLayout, buffer: &[u8], file: &mut [u8]) {
    let (bits, matrix) = (layout.format.levels.bits(), AbsmaxMatrix::new(layout, buffer));
    let (flat, numbers) = file.split_at_mut(layout.file_code_bytes());
    let own = AbsmaxLayout::new(layout.format, &layout.matrix()).scale_bytes();
    let stored = buffer[layout.scales_at()..].chunks(layout.scale_bytes());
    for (out, stored) in numbers.chunks_mut(own).zip(stored) {
        out.copy_from_slice(&stored[4 * layout.first_block()..][..own]);
    }
    // Two rows are whole bytes.
    map_jobs(flat.chunks_mut((layout.cols * bits / 4).max(1)), |pair, out| {
        for row in 2 * pair..layout.rows.min(2 * pair + 2) {
            matrix.for_each_code(row, |col, code| match (bits, row % 2 * layout.cols + col) {
                (4, at) => out[at / 2] |= code << (4 - at % 2 * 4),
                (_, at) => out[at] = code,
            });
        }
    });
}
