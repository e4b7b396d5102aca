//! The last two axes of a grid as a source of the float kernel.

use core::ops::Range;

use super::Reader;
use crate::cpu::float::{Source, Vector};
use crate::cpu::isa::Isa;
use crate::format::grid::{Axis, Place, locate_code};
use crate::format::scheme::QuantValue;
use crate::format::{Grid, LANES};

/// Twice the level of each E2M1 code.
pub(super) const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The vectors whose scales are read at once.
const BATCH: usize = 64;

/// A matrix whose lanes run along the axis that is contiguous in memory, if one is.
pub struct GridMatrix<'a> {
    pub(super) reader: Reader<'a>,
    pub(super) origin: Place,
    pub(super) lines: Axis,
    pub(super) lanes: Axis,
}

impl<'a> GridMatrix<'a> {
    /// Also says whether the product sums over the matrix's lines.
    pub fn new(grid: &'a Grid, bytes: &'a [u8], sums_rows: bool) -> (Self, bool) {
        let (leading, cols) = grid.lines();
        let rows = *leading.last().unwrap_or(&Axis::UNIT);
        let turned = rows.code_stride == 1 && rows.len > 1;
        let (lines, lanes) = if turned { (cols, rows) } else { (rows, cols) };
        (
            Self { reader: Reader::new(grid, bytes), origin: grid.origin, lines, lanes },
            sums_rows != turned,
        )
    }

    /// Whether every line starts a run of sixteen codes.
    pub(super) fn is_aligned(&self) -> bool {
        let lines_aligned = self.lines.len == 1 || self.lines.code_stride.is_multiple_of(LANES);
        self.lanes.code_stride == 1 && self.origin.code.is_multiple_of(LANES) && lines_aligned
    }

    /// The sixteen bytes with codes `index..`, and the shift of those codes.
    #[inline(always)]
    pub(super) fn run(&self, index: usize, bits: usize) -> (&[u8; LANES], usize) {
        let (at, shift) = locate_code(index / LANES * LANES, bits);
        (self.reader.codes[at..].first_chunk().expect("the codes are padded to whole runs"), shift)
    }

    /// Decodes with `levels(bytes, shift)`, whose results are `1 / unit` of the true levels.
    #[inline(always)]
    fn decode_aligned<I: Isa, const BITS: usize>(
        &self,
        isa: I,
        Piece { lines, vectors, out, stride }: Piece<'_>,
        unit: f32,
        levels: impl Fn(&[u8; LANES], u32) -> I::Float,
    ) {
        let (reader, lanes) = (&self.reader, &self.lanes);
        let span = vectors.start * LANES..lanes.len.min(vectors.end * LANES);
        let ahead = lines.len() * self.lines.code_stride * BITS / 8;
        let scales_ahead =
            lines.len() / self.lines.block * self.lines.scale_stride * reader.coding.scale_bytes();

        // Most schemes give a vector one scale, from a run of them. The others need one a lane.
        let first_block = span.start / lanes.block;
        let blocks = (span.end - 1) / lanes.block + 1 - first_block;
        let whole = blocks == 1 || (lanes.block.is_multiple_of(LANES) && lanes.scale_stride == 1);
        let mut block_of = [0; BATCH];
        for (vector, block) in vectors.clone().zip(&mut block_of) {
            *block = (vector * LANES / lanes.block - first_block) as u8;
        }
        let mut block_scales = [0.0; BATCH];
        let mut lane_scales = if whole { Vec::new() } else { vec![[0.0; LANES]; vectors.len()] };
        let (global, mut scales_end) = (isa.splat(reader.global), 0);

        for (line, out) in lines.zip(out.chunks_mut(stride)) {
            if line >= scales_end {
                scales_end = self.lines.block_end(line);
                let start = self.origin.along(&self.lines, line);
                let first = start.scale + first_block * lanes.scale_stride;
                let stored = &reader.scales[first * reader.coding.scale_bytes()..];
                isa.prefetch(stored.as_ptr().wrapping_add(scales_ahead));
                let each_lane = lane_scales.as_flattened_mut();
                if whole {
                    reader.coding.read_scales(stored, &mut block_scales[..blocks]);
                    if reader.coding.two_level {
                        block_scales[..blocks].iter_mut().for_each(|scale| *scale *= reader.global);
                    }
                } else if lanes.block == 1 && lanes.scale_stride == 1 {
                    reader.coding.read_scales(stored, &mut each_lane[..blocks]);
                    lane_scales
                        .iter_mut()
                        .for_each(|scales| *scales = isa.store(isa.mul(global, isa.load(scales))));
                } else {
                    reader.line(
                        start,
                        lanes,
                        span.start,
                        &mut each_lane[..span.len()],
                        |scale, _| scale,
                    );
                }
            }

            let first = self.origin.code + line * self.lines.code_stride + span.start;
            let out = &mut out[..vectors.len()];
            isa.prefetch_all(&reader.codes[first * BITS / 8..][..span.len() * BITS / 8], ahead);
            for (index, out) in out.iter_mut().enumerate() {
                let (bytes, shift) = self.run(first + index * LANES, BITS);
                let mut levels = levels(bytes, shift as u32);
                if unit != 1.0 {
                    levels = isa.mul(levels, isa.splat(unit));
                }
                let scale = match whole {
                    true => isa.splat(block_scales[usize::from(block_of[index % BATCH]) % BATCH]),
                    false => isa.load(&lane_scales[index]),
                };
                out.0 = isa.store(isa.mul(scale, levels));
            }
            if !span.len().is_multiple_of(LANES) {
                bytemuck::cast_slice_mut(out)[span.len()..].fill(0.0f32);
            }
        }
    }

    /// Two's complement codes.
    fn decode_integers<I: Isa, const BITS: usize>(&self, isa: I, piece: Piece<'_>) {
        isa.run(
            #[inline(always)]
            || {
                self.decode_aligned::<I, BITS>(
                    isa,
                    piece,
                    1.0,
                    #[inline(always)]
                    |bytes, shift| {
                        isa.to_float(signed_field::<I, BITS>(isa, isa.load_i8(bytes), shift))
                    },
                );
            },
        );
    }

    /// Eight-bit floats, by way of the f16 that `widen` makes of each.
    fn decode_fp8<I: Isa>(&self, isa: I, piece: Piece<'_>, unit: f32, widen: impl Fn(u16) -> u16) {
        isa.run(
            #[inline(always)]
            || {
                self.decode_aligned::<I, 8>(
                    isa,
                    piece,
                    unit,
                    #[inline(always)]
                    |bytes, _| {
                        let mut halves = [0; LANES];
                        for (half, &byte) in halves.iter_mut().zip(bytes) {
                            *half = widen(byte.into());
                        }
                        isa.load_f16(&bytemuck::cast(halves))
                    },
                );
            },
        );
    }

    fn decode_fp4<I: Isa>(&self, isa: I, piece: Piece<'_>) {
        isa.run(
            #[inline(always)]
            || {
                self.decode_aligned::<I, 4>(
                    isa,
                    piece,
                    0.5,
                    #[inline(always)]
                    |bytes, shift| {
                        let codes =
                            isa.and(isa.shift_right(isa.load_i8(bytes), shift), isa.splat_int(0xf));
                        let levels = isa.look_up(bytemuck::cast_ref(&DOUBLED_E2M1), codes);
                        isa.to_float(isa.shift_right(isa.shift_left(levels, 24), 24))
                    },
                );
            },
        );
    }
}

#[inline(always)]
fn signed_field<I: Isa, const BITS: usize>(isa: I, bytes: I::Int, shift: u32) -> I::Int {
    let spare = 32 - BITS as u32;
    if BITS == 8 { bytes } else { isa.shift_right(isa.shift_left(bytes, spare - shift), spare) }
}

struct Piece<'a> {
    lines: Range<usize>,
    vectors: Range<usize>,
    out: &'a mut [Vector],
    stride: usize,
}

impl<I: Isa> Source<I> for GridMatrix<'_> {
    fn extent(&self) -> [usize; 2] {
        [self.lines.len, self.lanes.len]
    }

    fn runs_down(&self) -> bool {
        false
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        if !self.is_aligned() || vectors.len() > BATCH {
            let (levels, first) = (self.reader.coding.levels(), vectors.start * LANES);
            for (line, out) in lines.zip(out.chunks_mut(stride)) {
                let out: &mut [f32] = bytemuck::cast_slice_mut(&mut out[..vectors.len()]);
                let (values, padding) = out.split_at_mut(out.len().min(self.lanes.len - first));
                let start = self.origin.along(&self.lines, line);
                self.reader.line(start, &self.lanes, first, values, |scale, code| {
                    scale * levels[usize::from(code)]
                });
                padding.fill(0.0);
            }
            return;
        }
        let piece = Piece { lines, vectors, out, stride };
        match self.reader.coding.value {
            QuantValue::Q8F | QuantValue::Q8S => self.decode_integers::<I, 8>(isa, piece),
            QuantValue::Q4F | QuantValue::Q4S => self.decode_integers::<I, 4>(isa, piece),
            QuantValue::Q2F | QuantValue::Q2S => self.decode_integers::<I, 2>(isa, piece),
            QuantValue::E2M1 => self.decode_fp4(isa, piece),
            QuantValue::E5M2 => self.decode_fp8(isa, piece, 1.0, |code| code << 8),
            // An f16 has one more exponent bit, and 8 more bias. All ones is NaN in both.
            QuantValue::E4M3 => self.decode_fp8(isa, piece, 256.0, |code| {
                let nan = if code & 0x7f == 0x7f { 0x4000 } else { 0 };
                (code & 0x80) << 8 | (code & 0x7f) << 7 | nan
            }),
        }
    }
}
