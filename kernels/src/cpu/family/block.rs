//! GGUF's block formats, which lie in tiles as the integer kernel takes them.

use core::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::block_rounder::{BlockRounder, choose_scales};
use super::{
    CpuFamily, Floats, Move, Rounder, Row, SourceUser, Subject, Typed, fill_tiles, for_each_row,
    refuse_row,
};
use crate::Result;
use crate::cpu::float::{Source, Vector};
use crate::cpu::int8::{IntegerKernel, Weights, kernel};
use crate::cpu::isa::{AnyIsa, Dots, Isa, with_isa};
use crate::cpu::known::{HasSpec, Known, with_spec};
use crate::cpu::threads::map_jobs;
use crate::cpu::unpack::{Prefetcher, QUADS, StepOf, TileStep, narrow_offset, unroll};
use crate::format::block::search::{self, Columns, EVEN, Fits};
use crate::format::{
    Block, BlockCodec, BlockFormat, BlockLayout, Described, LANES, Lanes, Product, STEP, Spec,
    Tile, TileMut, with_block_codec,
};

impl CpuFamily for BlockLayout {
    fn encode(&self, isa: AnyIsa, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
        encode(isa, (self, false), values, buffer)
    }

    fn rounder<'a>(&'a self, isa: AnyIsa, _: Subject<'_>) -> Result<Box<dyn Rounder + 'a>> {
        Ok(Box::new(BlockRounder { isa, layout: self }))
    }

    fn place_rows(&self, rows: &[Row<'_>], buffer: &mut [u8]) -> Result<()> {
        let bad_row = fill_tiles(
            self.tiles_mut(buffer),
            rows,
            self.cols,
            &|rows, tile| with_block_codec!(self.format, C => fill_tile::<C>(rows, tile)),
        );
        refuse_row(self.format(), bad_row)
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        let spec = self.format.spec();
        fill_tiles(self.tiles_mut(buffer), rows, self.cols, &|rows, tile| {
            let mut row = Vec::new();
            for &(to, from) in rows {
                row.clear();
                source.tile(bytes, from / LANES).read_lane(&spec, from % LANES, &mut row);
                tile.write_lane(&spec, to % LANES, &row);
            }
            None
        });
    }

    fn write_file(&self, buffer: &[u8], file: &mut [u8]) {
        let rows = file.chunks_mut(self.blocks() * self.format.block_bytes());
        map_jobs(rows, |row, out| {
            with_block_codec!(self.format, C => pack_row::<C>(self, buffer, row, cast_slice_mut(out)));
        });
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        for_each_row(self.cols, rows, out, &|row, out| {
            with_block_codec!(self.format, C => decode_row::<C>(self, buffer, row, out));
        });
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        with_block_codec!(self.format, C => body(&Typed::<_, C>::new(self, buffer), true));
    }

    fn integer_kernel<'a, D: Dots>(
        &'a self,
        dots: D,
        buffer: &'a [u8],
        Product { sums_rows, .. }: Product,
        _: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        (!sums_rows).then(|| {
            let weights = Box::new(Typed::<_, ()>::new(self, buffer));
            with_block_codec!(self.format, C => {
                kernel::<D, C>(dots, weights)
            })
        })
    }
}

fn encode(
    isa: AnyIsa,
    (layout, keeps_scales): (&BlockLayout, bool),
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    let encode = |index: usize, tile| {
        let rows = values(index * LANES..layout.rows.min((index + 1) * LANES))?;
        encode_tile(isa, (layout.format, keeps_scales), &rows, layout.cols, tile);
        Ok(())
    };
    map_jobs(layout.tiles_mut(buffer), encode).into_iter().collect()
}

/// Replaces the codes of a buffer, and keeps its scales.
pub fn round_again(
    isa: AnyIsa,
    layout: &BlockLayout,
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    encode(isa, (layout, true), values, buffer)
}

/// Reads the scales of block `index` of each row, for so many columns.
fn read_scales(
    spec: &Spec,
    (headers, index): (&[u8], usize),
    columns: usize,
    blocks: &mut [Block; LANES],
) -> Fits {
    for (lane, block) in blocks.iter_mut().enumerate() {
        Tile::new(&[], headers).read_header(spec, lane, index, block);
        block.codes[columns..spec.block].fill(0);
    }
    search::fits_of(spec, blocks)
}

fn encode_tile(
    isa: AnyIsa,
    (format, keeps_scales): (BlockFormat, bool),
    rows: &[f32],
    cols: usize,
    mut tile: TileMut<'_>,
) {
    let (len, mut blocks) = (format.spec().block, [Block::EMPTY; LANES]);
    let mut columns = vec![[0.0; LANES]; len];
    for (index, first) in (0..cols).step_by(len).enumerate() {
        let columns = &mut columns[..len.min(cols - first)];
        for (lane, row) in rows.chunks_exact(cols).enumerate() {
            for (column, &value) in columns.iter_mut().zip(&row[first..]) {
                column[lane] = value;
            }
        }
        with_block_codec!(format, C => {
            let fits = match keeps_scales {
                true => read_scales(&C::SPEC, (tile.headers, index), columns.len(), &mut blocks),
                false => choose_scales::<C>(isa, Columns { values: columns, importance: EVEN }, &mut blocks),
            };
            with_isa!(isa, isa => choose_codes::<_, C>(isa, columns, &fits, &mut blocks));
            for (lane, block) in blocks[..rows.len() / cols].iter().enumerate() {
                write_block::<C>(&mut tile, lane, index, block);
            }
        })
    }
}

#[inline(never)]
fn write_block<C: Described>(tile: &mut TileMut<'_>, lane: usize, index: usize, block: &Block) {
    tile.write(&C::SPEC, lane, index, block);
}

fn choose_codes<I: Isa, C: Described>(
    isa: I,
    columns: &[Lanes],
    fits: &Fits,
    blocks: &mut [Block; LANES],
) {
    #[inline(never)]
    fn choose(
        isa: impl Isa,
        spec: impl HasSpec,
        columns: &[Lanes],
        fits: &Fits,
        blocks: &mut [Block; LANES],
    ) {
        isa.run(
            #[inline(always)]
            || search::choose_codes(&spec, columns, fits, blocks),
        )
    }
    with_spec!(I, Known::<C>::SPEC, spec => choose(isa, spec, columns, fits, blocks))
}

/// Gives the first row that is not finite.
fn fill_tile<C: BlockCodec>(rows: &[Row<'_>], tile: &mut TileMut<'_>) -> Option<usize> {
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

fn pack_row<C: BlockCodec>(layout: &BlockLayout, buffer: &[u8], row: usize, out: &mut [C]) {
    for_each_block::<C>(layout, buffer, row, &mut |index, block| out[index] = C::pack(block));
}

fn for_each_block<C: BlockCodec>(
    layout: &BlockLayout,
    buffer: &[u8],
    row: usize,
    visit: &mut dyn FnMut(usize, &Block),
) {
    let (tile, mut block) = (layout.tile(buffer, row / LANES), Block::EMPTY);
    for index in 0..layout.blocks() {
        tile.read(&C::SPEC, row % LANES, index, &mut block);
        visit(index, &block);
    }
}

fn decode_row<C: BlockCodec>(layout: &BlockLayout, buffer: &[u8], row: usize, out: &mut [f32]) {
    for_each_block::<C>(layout, buffer, row, &mut |index, block| {
        let first = index * C::SPEC.block;
        block.decode(&C::SPEC, &mut out[first..layout.cols.min(first + C::SPEC.block)]);
    });
}

impl Weights for Typed<'_, BlockLayout, ()> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.rows, self.layout.cols]
    }

    fn pair<'a>(&'a self, first: usize, _: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        [first, first + 1]
            .map(|index| self.layout.tile(self.bytes, index.min(self.layout.tiles() - 1)))
    }

    fn ahead(&self) -> (usize, usize) {
        let (codes, headers) = self.layout.tile_bytes();
        (2 * codes, 2 * headers)
    }
}

/// A line is a column of the matrix.
impl<I: Isa, C: Described> Source<I> for Typed<'_, BlockLayout, C> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.cols, self.layout.rows]
    }

    fn runs_down(&self) -> bool {
        true
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let (codes, headers) = self.layout.tile_bytes();
        let ahead = (stride * codes, stride * headers);
        let steps = lines.start / STEP..lines.end.div_ceil(STEP);
        for (column, index) in vectors.enumerate() {
            let (tile, out) = (self.layout.tile(self.bytes, index), &mut out[column..]);
            let mut prefetcher = Prefetcher::<C>::new(&tile, ahead, 1).skip(steps.start);
            isa.run(
                #[inline(always)]
                || {
                    for (step, out) in steps.clone().zip(out.chunks_mut(STEP * stride)) {
                        prefetcher.request(isa);
                        if const { I::ONE_COPY } {
                            decode_any_step(isa, TileStep::of(&C::SPEC, &tile, step), out, stride);
                        } else {
                            decode_step(isa, StepOf::<C>::new(&tile, step), out, stride);
                        }
                    }
                },
            );
        }
    }
}

#[inline(never)]
fn decode_any_step<I: Isa>(isa: I, step: TileStep<'_, &Spec>, out: &mut [Vector], stride: usize) {
    decode_step(isa, step, out, stride);
}

#[inline(always)]
fn decode_step<I: Isa>(
    isa: I,
    step: TileStep<'_, impl HasSpec>,
    out: &mut [Vector],
    stride: usize,
) {
    let offset = narrow_offset(&step.spec);
    let (mut scale, mut shift) = (isa.splat(0.0), isa.splat(0.0));
    let group_quads = QUADS * step.spec.group / STEP;
    unroll!(I, quad in [0, 1, 2, 3, 4, 5, 6, 7] {
        if quad.is_multiple_of(group_quads) {
            // Both products of a value are exact in f32, so this rounds as the reference does.
            scale = step.scale(isa, quad / group_quads);
            shift = match step.spec.minimum {
                true => isa.mul(step.minimum(isa, quad / group_quads), isa.splat(-1.0)),
                false => isa.mul(scale, isa.splat(-f32::from(offset.unwrap_or(0)))),
            };
        }
        let four = step.levels(isa, quad, offset.unwrap_or(0));
        for byte in 0..4 {
            let level = isa.shift_right(isa.shift_left(four, 24 - 8 * byte as u32), 24);
            let value = isa.to_float(level);
            out[(4 * quad + byte) * stride].0 = isa.store(isa.mul_add(value, scale, shift));
        }
    });
}
