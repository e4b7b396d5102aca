//! Moves codes between tiles and the flat order of a file.

use rayon::prelude::*;

use super::ScaledMatrix;
use crate::format::{Block, LANES, STEP, Scaled, TileMut};

/// Calls `fill` with each tile and its rows, on all cores, and writes the tables.
pub(super) fn fill_tiles<E: Send>(
    scaled: &Scaled,
    buffer: &mut [u8],
    fill: impl Fn(TileMut<'_>, core::ops::Range<usize>) -> Result<(), E> + Sync,
) -> Result<(), E> {
    let (codes, tables) = buffer.split_at_mut(scaled.tables_at());
    tables.iter_mut().zip(scaled.tables()).for_each(|(out, byte)| *out = byte);
    let tiles = codes.par_chunks_mut(scaled.tile_bytes().max(1)).enumerate();
    let error = tiles.find_map_first(|(index, codes)| {
        fill(Scaled::tile_mut(codes), index * LANES..scaled.rows.min((index + 1) * LANES)).err()
    });
    error.map_or(Ok(()), Err)
}

pub(super) fn write_row(tile: &mut TileMut<'_>, bits: usize, lane: usize, codes: &[u8]) {
    let mut block = Block::EMPTY;
    for (step, codes) in codes.chunks(STEP).enumerate() {
        block.codes[..STEP].fill(0);
        block.codes[..codes.len()].copy_from_slice(codes);
        match bits {
            4 => tile.write(&const { Scaled::codes_spec(4) }, lane, step, &block),
            _ => tile.write(&const { Scaled::codes_spec(8) }, lane, step, &block),
        }
    }
}

/// The error is the first row that would decode to NaN or an infinity.
pub fn from_file(scaled: &Scaled, file: &[u8], buffer: &mut [u8]) -> Result<(), usize> {
    let (levels, cols) = (scaled.format.levels, scaled.cols);
    let (flat, numbers) = file.split_at(scaled.file_code_bytes());
    let (scales, zeros) = scaled.numbers(numbers);
    let reach = |block| {
        scales.get(block).abs() * levels.highest()
            + zeros.map_or(0.0, |zeros| zeros.get(block).abs())
    };
    if let Some(block) = (0..scaled.blocks()).find(|&block| !reach(block).is_finite()) {
        return Err(block * scaled.block() / cols);
    }
    buffer[scaled.scales_at()..][..numbers.len()].copy_from_slice(numbers);
    fill_tiles(scaled, buffer, |mut tile, rows| {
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
            write_row(&mut tile, levels.bits(), row % LANES, codes);
        }
        Ok(())
    })
}

/// Fills a file of zeros.
pub fn to_file(scaled: &Scaled, buffer: &[u8], file: &mut [u8]) {
    let (bits, matrix) = (scaled.format.levels.bits(), ScaledMatrix::new(scaled, buffer));
    let (flat, numbers) = file.split_at_mut(scaled.file_code_bytes());
    numbers.copy_from_slice(&buffer[scaled.scales_at()..][..numbers.len()]);
    // Two rows are whole bytes.
    flat.par_chunks_mut((scaled.cols * bits / 4).max(1)).enumerate().for_each(|(pair, out)| {
        for row in 2 * pair..scaled.rows.min(2 * pair + 2) {
            matrix.for_each_code(row, |col, code| match (bits, row % 2 * scaled.cols + col) {
                (4, at) => out[at / 2] |= code << (4 - at % 2 * 4),
                (_, at) => out[at] = code,
            });
        }
    });
}
