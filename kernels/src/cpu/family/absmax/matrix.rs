//! Reads a matrix for decoding, for the float kernel and for the integer kernel.

use core::ops::Range;

use bytemuck::{Zeroable, cast_slice};

use crate::cpu::float::{Source, Vector};
use crate::cpu::int8::Weights;
use crate::cpu::isa::Isa;
use crate::cpu::unpack::{Prefetcher, StepOf, e4m3_over_256, unroll};
use crate::format::absmax::Numbers;
use crate::format::absmax::{FloatLevels, INTEGER_NF4};
use crate::format::{
    AbsmaxLayout, BareCodes, Block, Described, LANES, Lanes, STEP, Spec, Tile, lanes,
};

pub struct AbsmaxMatrix<'a> {
    layout: &'a AbsmaxLayout,
    bytes: &'a [u8],
    scales: Numbers<'a>,
    zeros: Option<Numbers<'a>>,
    block: usize,
    run: usize,
}

impl<'a> AbsmaxMatrix<'a> {
    pub fn new(layout: &'a AbsmaxLayout, bytes: &'a [u8]) -> Self {
        let (scales, zeros) = layout.numbers(&bytes[layout.scales_at()..]);
        Self { layout, bytes, scales, zeros, block: layout.block(), run: layout.run() }
    }

    #[inline(always)]
    pub(super) fn for_each_code(&self, row: usize, mut visit: impl FnMut(usize, u8)) {
        let (tile, cols, mut block) =
            (self.layout.tile(self.bytes, row / LANES), self.layout.cols, Block::EMPTY);
        for step in 0..cols.div_ceil(STEP) {
            match self.layout.format.levels.bits() {
                4 => tile.read(&BareCodes::<4>::SPEC, row % LANES, step, &mut block),
                _ => tile.read(&BareCodes::<8>::SPEC, row % LANES, step, &mut block),
            }
            (step * STEP..cols).zip(&block.codes[..STEP]).for_each(|(col, &code)| visit(col, code));
        }
    }

    /// The scale and the zero point of a value.
    pub(super) fn numbers_at(&self, row: usize, col: usize) -> (f32, Option<f32>) {
        let index = (row * self.layout.cols + col) / self.block;
        (self.scales.get(index), self.zeros.map(|zeros| zeros.get(index)))
    }

    /// The reference decoding.
    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        let (levels, mut end, mut scale, mut zero) =
            (self.layout.format.levels.table(), 0, 0.0, None);
        self.for_each_code(row, |col, code| {
            if col == end {
                (end, (scale, zero)) = (col + self.run, self.numbers_at(row, col));
            }
            let value = levels[usize::from(code)] * scale;
            out[col] = zero.map_or(value, |zero| value + zero);
        });
    }

    /// The block of each row of a tile in one column. Rows beyond the last repeat it.
    #[inline(always)]
    fn blocks_at(&self, tile: usize, col: usize) -> [usize; LANES] {
        let (cols, mut blocks) = (self.layout.cols, [0; LANES]);
        let (per_row, within) = (cols / self.block, col / self.block);
        for (lane, block) in blocks.iter_mut().enumerate() {
            let row = (tile * LANES + lane).min(self.layout.rows - 1);
            *block = if self.run == self.block {
                row * per_row + within
            } else {
                (row * cols + col) / self.block
            };
        }
        blocks
    }

    #[inline(always)]
    fn decode_tile<I: Isa, const BITS: usize>(
        &self,
        isa: I,
        index: usize,
        cols: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let tile = self.layout.tile(self.bytes, index);
        let table: &Lanes =
            self.layout.format.levels.table().first_chunk().expect("there are 16 levels or more");
        let valid = (self.layout.rows - index * LANES).min(LANES);
        let (mut scale, mut zero, mut end) = (isa.splat(0.0), isa.splat(0.0), cols.start);

        let ahead = (stride * self.layout.tile_bytes(), 0);
        let mut prefetcher =
            Prefetcher::<BareCodes<BITS>>::new(&tile, ahead, 1).skip(cols.start / STEP);
        for first in cols.clone().step_by(STEP) {
            let step = StepOf::<BareCodes<BITS>>::new(&tile, first / STEP);
            prefetcher.request(isa);
            let out = &mut out[(first - cols.start) * stride..];
            let mut levels = [isa.splat(0.0); STEP];
            unroll!(I, quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                let four = step.codes(isa, quad);
                for byte in 0..4 {
                    let codes = isa.shift_right(four, 8 * byte as u32);
                    levels[4 * quad + byte] = match BITS {
                        4 => isa.look_up_float(table, codes),
                        _ => e4m3(isa, codes),
                    };
                }
            });
            for (col, (levels, out)) in
                (first..cols.end).zip(levels.into_iter().zip(out.iter_mut().step_by(stride)))
            {
                if col == end {
                    let blocks = self.blocks_at(index, col);
                    let of = |all| in_lanes(all, &blocks, valid);
                    scale = isa.load(&of(self.scales));
                    zero = isa.load(&self.zeros.map_or([0.0; LANES], of));
                    end = (col / self.run + 1) * self.run;
                }
                out.0 = isa.store(isa.mul_add(levels, scale, zero));
            }
        }
    }

    /// Integers need NF4's levels alone, and one scale for each step of a row.
    pub fn in_integers<I: Isa>(self, isa: I) -> Option<IntegerNf4<'a, I>> {
        let fits = self.layout.format.levels == FloatLevels::NF4
            && self.zeros.is_none()
            && (self.run.is_multiple_of(STEP) || self.run == self.layout.cols);
        fits.then_some(IntegerNf4(isa, self))
    }
}

/// The numbers of `blocks` in the first `valid` lanes, and zeros in the others.
#[inline(always)]
fn in_lanes(numbers: Numbers<'_>, blocks: &[usize; LANES], valid: usize) -> Lanes {
    lanes!(i => if i < valid { numbers.get(blocks[i]) } else { 0.0 })
}

/// The finite E4M3 floats in the lanes' low bytes.
#[inline(always)]
fn e4m3<I: Isa>(isa: I, codes: I::Int) -> I::Float {
    let sign = isa.and(isa.shift_left(codes, 24), isa.splat_int(1 << 31));
    isa.mul(
        e4m3_over_256(isa, codes),
        isa.reinterpret(isa.xor(sign, isa.splat_int(256f32.to_bits()))),
    )
}

/// A line is a column of the matrix.
impl<I: Isa> Source<I> for AbsmaxMatrix<'_> {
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
        for (column, tile) in vectors.enumerate() {
            let (cols, out) = (lines.clone(), &mut out[column..]);
            isa.run(
                #[inline(always)]
                || match self.layout.format.levels.bits() {
                    4 => self.decode_tile::<I, 4>(isa, tile, cols, out, stride),
                    _ => self.decode_tile::<I, 8>(isa, tile, cols, out, stride),
                },
            );
        }
    }
}

/// NF4 with its levels rounded to multiples of 1/127, as the integer kernel takes it.
pub struct IntegerNf4<'a, I>(I, AbsmaxMatrix<'a>);

#[derive(Clone, Copy)]
pub struct IntegerNf4Format;

impl Described for IntegerNf4Format {
    const SPEC: Spec = INTEGER_NF4;
}

impl<I: Isa> IntegerNf4<'_, I> {
    /// The scales of each step of a tile.
    #[inline(always)]
    fn headers(&self, tile: usize, out: &mut [Vector]) {
        let (matrix, steps) = (&self.1, self.1.run.div_ceil(STEP));
        if matrix.run == matrix.block {
            self.transpose_scales(tile, steps, out);
        } else {
            for (run, out) in out.chunks_mut(steps).enumerate() {
                let blocks = matrix.blocks_at(tile, run * matrix.run);
                out[0].0 = lanes!(i => matrix.scales.get(blocks[i]));
            }
        }
        for out in out.chunks_mut(steps) {
            let scales = Vector(lanes!(i => out[0].0[i] * (1.0 / 127.0)));
            out.fill(scales);
        }
    }

    /// Where blocks stay within rows, each row's scales lie side by side. They go to every `steps`th vector.
    #[inline(always)]
    fn transpose_scales(&self, tile: usize, steps: usize, out: &mut [Vector]) {
        let (scales, per_row) = (self.1.scales, self.1.layout.cols / self.1.block);
        for (lane, first) in self.1.blocks_at(tile, 0).into_iter().enumerate() {
            let out = out.chunks_exact_mut(steps).map(|out| &mut out[0].0[lane]);
            if scales.offset.is_some() {
                self.0.prefetch_all(&scales.codes[first..][..per_row], 2 * LANES * per_row);
                out.zip(first..).for_each(|(out, block)| *out = scales.get(block));
            } else {
                let floats = &scales.floats[4 * first..][..4 * per_row];
                self.0.prefetch_all(floats, 2 * LANES * floats.len());
                out.zip(floats.as_chunks().0)
                    .for_each(|(out, bytes)| *out = f32::from_le_bytes(*bytes));
            }
        }
    }
}

impl<I: Isa> Weights for IntegerNf4<'_, I> {
    fn extent(&self) -> [usize; 2] {
        [self.1.layout.rows, self.1.layout.cols]
    }

    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        let layout = self.1.layout;
        let steps = layout.cols.div_ceil(STEP);
        let tiles = [first, first + 1].map(|tile| tile.min((layout.rows - 1) / LANES));
        scratch.resize(2 * steps, Vector::zeroed());
        self.0.run(
            #[inline(always)]
            || {
                for (tile, out) in tiles.into_iter().zip(scratch.chunks_mut(steps)) {
                    self.headers(tile, out);
                }
            },
        );
        let scratch = &*scratch;
        [0, 1].map(|which| Tile {
            headers: cast_slice(&scratch[which * steps..][..steps]),
            ..layout.tile(self.1.bytes, tiles[which])
        })
    }

    fn ahead(&self) -> (usize, usize) {
        (2 * self.1.layout.tile_bytes(), 0)
    }
}
