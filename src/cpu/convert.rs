//! Converts between a packed buffer, a file's bytes and floats, on all cores.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::grid::{self, Reader, Scales};
use super::isa::{AnyIsa, Isa, with_isa};
use super::patches::{for_each_patch, threads_for};
use super::scaled::{self, ScaledMatrix};
use crate::Error;
use crate::format::{
    Block, BlockCodec, LANES, Layout, Parts, Plain, PlainCodec, TileMut, Tiles, search,
    with_plain_codec, with_tiled_codec,
};

/// Encodes a matrix into a buffer of zeros, asking `values` for a few rows at a time.
///
/// The values must be ones that the format can hold. The error is that of the first rows refused.
pub fn encode<E: Send>(
    isa: AnyIsa,
    layout: &Layout,
    values: impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync,
    buffer: &mut [u8],
) -> Result<(), E> {
    let [rows, cols] = layout.matrix();
    let part = |index: usize| values(index * LANES..rows.min((index + 1) * LANES));
    let error = match layout {
        Layout::Tiled(_) | Layout::Plain(_) if rows == 0 || cols == 0 => None,
        Layout::Tiled(tiles) => {
            let all = Vec::from_iter(tiles.tiles_mut(buffer));
            all.into_par_iter().enumerate().find_map_first(|(index, tile)| {
                part(index).map(|values| encode_any_tile(isa, tiles, &values, tile)).err()
            })
        }
        Layout::Plain(plain) => {
            let parts = buffer[..layout.file_bytes()].par_chunks_mut(LANES * plain.row_bytes());
            parts.enumerate().find_map_first(|(index, out)| {
                part(index).map(|values| encode_plain(plain, &values, out)).err()
            })
        }
        Layout::Scaled(layout) => scaled::encode(layout, values, buffer).err(),
        Layout::Coded(_) => unreachable!("callers check that the format has an encoder"),
        Layout::Grid(view) => {
            values(0..rows).map(|values| grid::encode(view, &values, Scales::Dynamic, buffer)).err()
        }
    };
    error.map_or(Ok(()), Err)
}

fn encode_plain(plain: &Plain, values: &[f32], out: &mut [u8]) {
    with_plain_codec!(plain.format, C => C::encode(values, cast_slice_mut(out)));
}

fn encode_any_tile(isa: AnyIsa, tiles: &Tiles, rows: &[f32], tile: TileMut<'_>) {
    with_tiled_codec!(tiles.format, C => {
        with_isa!(isa, isa => encode_tile::<_, C>(isa, rows, tiles.cols, tile))
    });
}

fn encode_tile<I: Isa, C: BlockCodec>(isa: I, rows: &[f32], cols: usize, mut tile: TileMut<'_>) {
    let mut columns = vec![[0.0; LANES]; C::SPEC.block];
    let mut blocks = [Block::EMPTY; LANES];
    for (index, first) in (0..cols).step_by(C::SPEC.block).enumerate() {
        let columns = &mut columns[..C::SPEC.block.min(cols - first)];
        for (lane, row) in rows.chunks_exact(cols).enumerate() {
            for (column, &value) in columns.iter_mut().zip(&row[first..]) {
                column[lane] = value;
            }
        }
        isa.run(
            #[inline(always)]
            || search::encode_blocks(&C::SPEC, columns, &mut blocks),
        );
        for (lane, block) in blocks.iter().enumerate().take(rows.len() / cols) {
            tile.write(&C::SPEC, lane, index, block);
        }
    }
}

/// Moves a file's bytes into a buffer of zeros, unless they would decode to NaN or an infinity.
pub fn from_file(layout: &Layout, file: &[u8], buffer: &mut [u8]) -> crate::Result<()> {
    match layout {
        Layout::Grid(view) => {
            let parts = Parts::read(view, file)?;
            parts.check_finite(view)?;
            grid::write_parts(view, &parts, buffer);
            Ok(())
        }
        Layout::Scaled(matrix) => scaled::from_file(matrix, file, buffer)
            .map_err(|row| Error::NotFiniteData { format: layout.format(), row }),
        _ if file.is_empty() => Ok(()),
        _ => {
            let rows = file.chunks_exact(file.len() / layout.matrix()[0]);
            place_rows(layout, rows.enumerate().collect(), buffer)
        }
    }
}

/// As [`from_file`] for some rows, each with its index, of a format that stores rows one by one.
pub fn place_rows(
    layout: &Layout,
    mut rows: Vec<(usize, &[u8])>,
    buffer: &mut [u8],
) -> crate::Result<()> {
    rows.sort_unstable_by_key(|&(row, _)| row);
    let mut copy = || {
        rows.iter().for_each(|&(row, bytes)| {
            buffer[row * bytes.len()..][..bytes.len()].copy_from_slice(bytes)
        })
    };
    let bad_row = match layout {
        Layout::Tiled(tiles) => {
            with_tiled_codec!(tiles.format, C => tile_rows::<C>(tiles, &rows, buffer))
        }
        Layout::Plain(plain) => {
            copy();
            with_plain_codec!(plain.format, C => first_bad_row::<C>(plain, &rows, buffer))
        }
        Layout::Coded(coded) => {
            copy();
            let spec = coded.format.spec();
            buffer[coded.codebook_at()..][..spec.codebook().len()].copy_from_slice(spec.codebook());
            let finite =
                |bytes: &[u8]| bytes.chunks_exact(spec.bytes).all(|block| spec.is_finite(block));
            rows.iter().find(|(_, bytes)| !finite(bytes)).map(|&(row, _)| row)
        }
        Layout::Scaled(_) | Layout::Grid(_) => unreachable!("their rows share scales"),
    };
    bad_row.map_or(Ok(()), |row| Err(Error::NotFiniteData { format: layout.format(), row }))
}

fn tile_rows<C: BlockCodec>(
    tiles: &Tiles,
    rows: &[(usize, &[u8])],
    buffer: &mut [u8],
) -> Option<usize> {
    let by_tile = rows.chunk_by(|a, b| a.0 / LANES == b.0 / LANES);
    let mut all = tiles.tiles_mut(buffer).enumerate();
    let mut work: Vec<_> = by_tile
        .filter_map(|rows| {
            all.find(|(index, _)| *index == rows[0].0 / LANES).map(|(_, tile)| (rows, tile, None))
        })
        .collect();
    // A load comes here with one small chunk after another, too often for a hand-off to rayon.
    let threads = threads_for(rows.len() * tiles.cols);
    for_each_patch(
        &mut work,
        1,
        [1, 1],
        threads,
        || (),
        |(), mut patch| {
            let (rows, tile, bad_row) = &mut patch.row_mut(patch.rows().start)[0];
            *bad_row = fill_tile::<C>(rows, tile);
        },
    );
    work.into_iter().find_map(|(.., bad_row)| bad_row)
}

/// Gives the first row that is not finite.
fn fill_tile<C: BlockCodec>(rows: &[(usize, &[u8])], tile: &mut TileMut<'_>) -> Option<usize> {
    let mut block = Block::EMPTY;
    for &(row, bytes) in rows {
        for (index, stored) in cast_slice::<_, C>(bytes).iter().enumerate() {
            stored.unpack(&mut block);
            if !block.is_finite(&C::SPEC) {
                return Some(row);
            }
            tile.write(&C::SPEC, row % LANES, index, &block);
        }
    }
    None
}

fn first_bad_row<C: PlainCodec>(
    plain: &Plain,
    rows: &[(usize, &[u8])],
    buffer: &[u8],
) -> Option<usize> {
    let if_bad = |values: &mut Vec<f32>, &(row, _): &(usize, _)| {
        C::decode(plain.row(buffer, row), values);
        values.iter().fold(false, |bad, value| bad | !value.is_finite()).then_some(row)
    };
    rows.par_iter().map_init(|| vec![0.0; plain.cols], if_bad).find_map_first(|row| row)
}

/// The bytes that a file holds for a buffer.
pub fn to_file(layout: &Layout, buffer: &[u8]) -> Vec<u8> {
    let mut file = vec![0; layout.file_bytes()];
    match layout {
        Layout::Grid(view) => {
            file.copy_from_slice(Reader::new(view, buffer).parts().into_data(view).as_bytes())
        }
        _ if file.is_empty() => {}
        Layout::Tiled(tiles) => with_tiled_codec!(tiles.format, C => {
            let rows = cast_slice_mut::<_, C>(&mut file).par_chunks_mut(tiles.blocks());
            rows.enumerate().for_each(|(row, out)| {
                for_each_block::<C>(tiles, buffer, row, |index, block| out[index] = C::pack(block));
            });
        }),
        Layout::Plain(_) | Layout::Coded(_) => file.copy_from_slice(&buffer[..layout.file_bytes()]),
        Layout::Scaled(matrix) => scaled::to_file(matrix, buffer, &mut file),
    }
    file
}

fn for_each_block<C: BlockCodec>(
    tiles: &Tiles,
    buffer: &[u8],
    row: usize,
    mut visit: impl FnMut(usize, &Block),
) {
    let (tile, mut block) = (tiles.tile(buffer, row / LANES), Block::EMPTY);
    for index in 0..tiles.blocks() {
        tile.read(&C::SPEC, row % LANES, index, &mut block);
        visit(index, &block);
    }
}

/// Decodes everything, or the given positions of the first axis.
pub fn decode(layout: &Layout, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
    let for_each_row = |out: &mut [f32], decode: &(dyn Fn(usize, &mut [f32]) + Sync)| {
        let (cols, threads) = (layout.matrix()[1], threads_for(16 * out.len()));
        for_each_patch(
            out,
            cols,
            [LANES, cols],
            threads,
            || (),
            |(), mut patch| {
                for index in patch.rows() {
                    decode(rows.map_or(index, |rows| rows[index]), patch.row_mut(index));
                }
            },
        );
    };
    match layout {
        Layout::Tiled(tiles) => with_tiled_codec!(tiles.format, C => {
            for_each_row(out, &|row, out| decode_row::<C>(tiles, buffer, row, out));
        }),
        Layout::Plain(plain) => with_plain_codec!(plain.format, C => {
            for_each_row(out, &|row, out| C::decode(plain.row(buffer, row), out));
        }),
        Layout::Coded(coded) => for_each_row(out, &|row, out| coded.decode(buffer, row, 0, out)),
        Layout::Scaled(layout) => {
            let matrix = ScaledMatrix::new(layout, buffer);
            for_each_row(out, &|row, out| matrix.decode_row(row, out));
        }
        Layout::Grid(view) => Reader::new(view, buffer).values(rows, out),
    }
}

fn decode_row<C: BlockCodec>(tiles: &Tiles, buffer: &[u8], row: usize, out: &mut [f32]) {
    for_each_block::<C>(tiles, buffer, row, |index, block| {
        let first = index * C::SPEC.block;
        block.decode(&C::SPEC, &mut out[first..tiles.cols.min(first + C::SPEC.block)]);
    });
}
