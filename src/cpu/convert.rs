//! Converts between a packed buffer, a file's bytes and floats, on all cores.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::grid::{self, Reader, Scales};
use super::isa::{AnyIsa, Isa, with_isa};
use crate::Error;
use crate::format::{
    Block, BlockCodec, LANES, Layout, Parts, Plain, PlainCodec, TileMut, Tiles, search,
    with_plain_codec, with_tiled_codec,
};

/// The values that are worth a task of their own.
const TASK: usize = 64 * 1024;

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
        Layout::Tiled(tiles) => tiles.tiles_mut(buffer).into_par_iter().enumerate().find_map_first(|(index, tile)| {
            let encode = |values: Vec<f32>| {
                with_tiled_codec!(tiles.format, C => with_isa!(isa, isa => encode_tile::<_, C>(isa, &values, cols, tile)));
            };
            part(index).map(encode).err()
        }),
        Layout::Plain(plain) => {
            let parts = buffer[..layout.file_bytes()].par_chunks_mut(LANES * plain.row_bytes());
            parts.enumerate().find_map_first(|(index, out)| {
                let encode = |values: Vec<f32>| with_plain_codec!(plain.format, C => C::encode(&values, cast_slice_mut(out)));
                part(index).map(encode).err() }) }
Layout::Grid(view) => values(0..rows).map(|values| grid::encode(view, &values, Scales::Dynamic, buffer)).err(),
};
    error.map_or(Ok(()), Err)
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
    let bad_row = match layout {
        Layout::Grid(view) => {
            let parts = Parts::read(view, file)?;
            parts.check_finite(view)?;
            grid::write_parts(view, &parts, buffer);
            None
        }
        _ if file.is_empty() => None,
        Layout::Tiled(tiles) => {
            with_tiled_codec!(tiles.format, C => tile_blocks::<C>(tiles, cast_slice(file), buffer))
        }
        Layout::Plain(plain) => {
            buffer[..file.len()].copy_from_slice(file);
            with_plain_codec!(plain.format, C => first_bad_row::<C>(plain, buffer))
        }
    };
    bad_row.map_or(Ok(()), |row| Err(Error::NotFiniteData { format: layout.format(), row }))
}

fn tile_blocks<C: BlockCodec>(tiles: &Tiles, file: &[C], buffer: &mut [u8]) -> Option<usize> {
    let per_row = tiles.blocks();
    let work = file.par_chunks(LANES * per_row).zip(tiles.tiles_mut(buffer)).enumerate();
    work.find_map_first(|(number, (rows, mut tile))| {
        let mut block = Block::EMPTY;
        for (lane, row) in rows.chunks_exact(per_row).enumerate() {
            for (index, stored) in row.iter().enumerate() {
                stored.unpack(&mut block);
                if !block.is_finite() {
                    return Some(number * LANES + lane);
                }
                tile.write(&C::SPEC, lane, index, &block);
            }
        }
        None
    })
}

fn first_bad_row<C: PlainCodec>(plain: &Plain, buffer: &[u8]) -> Option<usize> {
    let finite = |values: &mut Vec<f32>, row| {
        C::decode(plain.row(buffer, row), values);
        values.iter().fold(true, |all, value| all & value.is_finite())
    };
    (0..plain.rows)
        .into_par_iter()
        .map_init(|| vec![0.0; plain.cols], finite)
        .position_first(|finite| !finite)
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
        Layout::Plain(_) => file.copy_from_slice(&buffer[..layout.file_bytes()]),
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
        let cols = layout.matrix()[1].max(1);
        let lines = out.par_chunks_mut(cols).enumerate().with_min_len(TASK.div_ceil(cols));
        lines.for_each(|(index, out)| decode(rows.map_or(index, |rows| rows[index]), out));
    };
    match layout {
        Layout::Tiled(tiles) => with_tiled_codec!(tiles.format, C => {
            for_each_row(out, &|row, out| decode_row::<C>(tiles, buffer, row, out));
        }),
        Layout::Plain(plain) => with_plain_codec!(plain.format, C => {
            for_each_row(out, &|row, out| C::decode(plain.row(buffer, row), out));
        }),
        Layout::Grid(view) => Reader::new(view, buffer).values(rows, out),
    }
}

fn decode_row<C: BlockCodec>(tiles: &Tiles, buffer: &[u8], row: usize, out: &mut [f32]) {
    for_each_block::<C>(tiles, buffer, row, |index, block| {
        let first = index * C::SPEC.block;
        block.decode(&C::SPEC, &mut out[first..tiles.cols.min(first + C::SPEC.block)]);
    });
}
