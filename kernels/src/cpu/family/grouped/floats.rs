//! Decodes tiles for the float kernel.

use core::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use crate::cpu::family::Typed;
use crate::cpu::float::{Source, Vector, WIDEST, cut};
use crate::cpu::isa::Isa;
use crate::cpu::unpack::{Prefetcher, StepOf, unroll};
use crate::format::grouped::{Codes, Offset, ScaleType};
use crate::format::{BareCodes, Grouped, GroupedLayout, LANES, Line, STEP, Tile, lanes};

/// A group's scale, zero point and bias for each row of a tile.
#[inline(always)]
pub fn load_header<I: Isa>(isa: I, format: Grouped, header: &[u8]) -> [I::Float; 3] {
    #[inline(always)]
    fn load<I: Isa>(isa: I, scale: ScaleType, bytes: &[u8]) -> I::Float {
        match scale {
            ScaleType::F16 => isa.load_f16(&bytes.as_chunks().0[0]),
            ScaleType::F32 => isa.reinterpret(isa.load_int(&bytes.as_chunks().0[0])),
            ScaleType::BF16 => {
                let halves: [u16; LANES] = bytemuck::pod_read_unaligned(&bytes[..2 * LANES]);
                isa.load(&lanes!(i => f32::from_bits(u32::from(halves[i]) << 16)))
            }
        }
    }

    let (scale, rest) = (load(isa, format.scale, header), &header[LANES * format.scale.bytes()..]);
    let (zero, bias) = (isa.splat(format.usual_zero().into()), isa.splat(0.0));
    match format.offset() {
        Offset::Middle => [scale, zero, bias],
        Offset::Bias => [scale, zero, load(isa, format.scale, rest)],
        Offset::ZeroPoint => {
            let zeros = isa.and(isa.load_i8(&rest.as_chunks().0[0]), isa.splat_int(0xff));
            [scale, isa.to_float(zeros), bias]
        }
    }
}

/// Finite E4M3 floats over 256, as f16. There their fields lie one bit lower, subnormals and all.
#[inline(always)]
fn widen_e4m3(codes: &[u8], halves: &mut [u16]) {
    for (half, &code) in halves.iter_mut().zip(codes) {
        *half = (code as i8 as u16) << 7 & 0xbf80;
    }
}

#[inline(always)]
fn e4m3_column<I: Isa>(isa: I, codes: &[u8; LANES]) -> I::Float {
    let mut halves = [0; LANES];
    widen_e4m3(codes, &mut halves);
    isa.load_f16(bytemuck::cast_ref(&halves))
}

/// As [`Source::add_lines`], for FP8 columns that are whole steps with one scale each.
#[inline(always)]
fn add_fp8<I: Isa>(
    isa: I,
    layout: &GroupedLayout,
    tiles: [Tile<'_>; WIDEST],
    (first, input): (usize, &[[f32; STEP]]),
    sums: &mut [Vector; WIDEST],
) {
    let (mut totals, mut scales) = ([isa.splat(0.0); WIDEST], [isa.splat(0.0); WIDEST]);
    let (mut halves, mut end) = ([[Vector::zeroed(); STEP / 2]; WIDEST], first);
    for (total, sum) in totals.iter_mut().zip(&*sums) {
        *total = isa.load(&sum.0);
    }
    for (col, input) in (first..).step_by(STEP).zip(input) {
        if col >= end {
            let group = col / layout.group();
            for (scale, tile) in scales.iter_mut().zip(&tiles) {
                let header = &tile.headers[group * layout.header_bytes()..];
                isa.prefetch(header.as_ptr().wrapping_add(WIDEST * tile.headers.len()));
                *scale = isa.mul(load_header(isa, layout.format, header)[0], isa.splat(256.0));
            }
            end = (group + 1) * layout.group();
        }
        // Through memory, a whole register is widened at once, and its halves need no shuffle.
        for (tile, halves) in tiles.iter().zip(&mut halves) {
            let codes = &tile.lines.as_flattened()[col * LANES..][..STEP * LANES];
            widen_e4m3(codes, cast_slice_mut(halves));
        }
        for (quad, input) in input.as_chunks::<4>().0.iter().enumerate() {
            for t in 0..WIDEST {
                let line = tiles[t].lines.as_ptr().wrapping_add(col / 4 + quad);
                isa.prefetch(line.wrapping_add(WIDEST * tiles[t].lines.len()).cast());
                let columns: &[[u8; 2 * LANES]] = cast_slice(&halves[t][2 * quad..][..2]);
                for (column, &value) in columns.iter().zip(input) {
                    let weight = isa.mul(isa.load_f16(column), scales[t]);
                    totals[t] = isa.mul_add(isa.splat(value), weight, totals[t]);
                }
            }
        }
    }
    for (sum, total) in sums.iter_mut().zip(totals) {
        sum.0 = isa.store(total);
    }
}

/// Some columns of one tile, and where they go.
struct Piece<'a> {
    layout: &'a GroupedLayout,
    tile: Tile<'a>,
    cols: Range<usize>,
    out: &'a mut [Vector],
    stride: usize,
}

impl Piece<'_> {
    /// The header of a column's group, with a request for that of a later tile.
    #[inline(always)]
    fn header<I: Isa>(&self, isa: I, group: usize) -> [I::Float; 3] {
        let header = &self.tile.headers[group * self.layout.header_bytes()..];
        isa.prefetch(header.as_ptr().wrapping_add(self.stride * self.tile.headers.len()));
        load_header(isa, self.layout.format, header)
    }

    #[inline(always)]
    fn decode_fp8<I: Isa>(self, isa: I) {
        let (group, bytes) = (self.layout.group(), self.tile.lines.as_flattened());
        let (columns, mut first) = (bytes.as_chunks::<LANES>().0, self.cols.start);
        while first < self.cols.end {
            let end = self.cols.end.min((first / group + 1) * group);
            let scale = isa.mul(self.header(isa, first / group)[0], isa.splat(256.0));
            let mut at = (first - self.cols.start) * self.stride;
            for line in columns[first..end].chunks(size_of::<Line>() / LANES) {
                isa.prefetch(line.as_ptr().cast::<u8>().wrapping_add(self.stride * bytes.len()));
                for column in line {
                    self.out[at].0 = isa.store(isa.mul(e4m3_column(isa, column), scale));
                    at += self.stride;
                }
            }
            first = end;
        }
    }

    #[inline(always)]
    fn decode_integers<I: Isa, const BITS: usize>(self, isa: I) {
        let (group, ahead) = (self.layout.group(), self.stride * size_of_val(self.tile.lines));
        let mut prefetcher = Prefetcher::<BareCodes<BITS>>::new(&self.tile, (ahead, 0), 1)
            .skip(self.cols.start / STEP);
        let ([mut scale, mut shift, mut bias], mut end) = ([isa.splat(0.0); 3], self.cols.start);
        for cols in cut(self.cols.clone(), STEP) {
            let step = StepOf::<BareCodes<BITS>>::new(&self.tile, cols.start / STEP);
            prefetcher.request(isa);
            let mut codes = [isa.splat(0.0); STEP];
            unroll!(I, quad in [0, 1, 2, 3, 4, 5, 6, 7] {
                let four = step.codes(isa, quad);
                for byte in 0..4 {
                    let code = isa.and(isa.shift_right(four, 8 * byte as u32), isa.splat_int(0xff));
                    codes[4 * quad + byte] = isa.to_float(code);
                }
            });
            for (col, code) in cols.zip(codes) {
                if col == end {
                    [scale, shift, bias] = self.header(isa, col / group);
                    (shift, end) = (isa.mul(shift, isa.splat(-1.0)), (col / group + 1) * group);
                }
                self.out[(col - self.cols.start) * self.stride].0 =
                    isa.store(isa.mul_add(isa.add(code, shift), scale, bias));
            }
        }
    }
}

/// A line is a column of the matrix. The format is only known at run time.
impl<I: Isa> Source<I> for Typed<'_, GroupedLayout, ()> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.cols, self.layout.rows]
    }

    fn runs_down(&self) -> bool {
        true
    }

    fn add_lines(
        &self,
        isa: I,
        lines: Range<usize>,
        input: &[f32],
        first: usize,
        sums: &mut [Vector],
    ) -> bool {
        let Ok(sums) = sums.try_into() else { return false };
        let (layout, (steps, rest)) = (self.layout, input.as_chunks());
        let fits = layout.format.codes == Codes::E4M3
            && layout.group().is_multiple_of(STEP)
            && rest.is_empty();
        if fits {
            let last = (layout.rows - 1) / LANES;
            let tiles = core::array::from_fn(|t| layout.tile(self.bytes, last.min(first + t)));
            isa.run(
                #[inline(always)]
                || add_fp8(isa, layout, tiles, (lines.start, steps), sums),
            );
        }
        fits
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let layout = self.layout;
        for (column, index) in vectors.enumerate() {
            let (tile, out) = (layout.tile(self.bytes, index), &mut out[column..]);
            let piece = Piece { layout, tile, cols: lines.clone(), out, stride };
            isa.run(
                #[inline(always)]
                || match layout.format.codes {
                    Codes::E4M3 => piece.decode_fp8(isa),
                    Codes::Integers(2, _) => piece.decode_integers::<I, 2>(isa),
                    Codes::Integers(3, _) => piece.decode_integers::<I, 3>(isa),
                    Codes::Integers(4, _) => piece.decode_integers::<I, 4>(isa),
                    Codes::Integers(5, _) => piece.decode_integers::<I, 5>(isa),
                    Codes::Integers(6, _) => piece.decode_integers::<I, 6>(isa),
                    Codes::Integers(..) => piece.decode_integers::<I, 8>(isa),
                },
            );
        }
    }
}
