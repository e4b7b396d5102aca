//! The last two axes of a tensor as a source of the float kernel.

use core::ops::Range;

use super::Reader;
use super::line_scales::{BATCH, LineScales, Sharing};
use crate::cpu::float::{Source, Vector};
use crate::cpu::isa::Isa;
use crate::cpu::unpack::unroll;
use crate::format::scheme::QuantValue;
use crate::format::scheme::{Axis, Place, locate_code};
use crate::format::{DOUBLED_E2M1, LANES, SchemeLayout};

/// How far codes are prefetched. Lines often lie a power of two apart, and then few fit the cache.
pub const LINES_AHEAD: usize = 16;

/// A matrix whose lanes run along the axis that is contiguous in memory, if one is.
pub struct SchemeMatrix<'a> {
    pub(super) reader: Reader<'a>,
    pub(super) origin: Place,
    pub(super) lines: Axis,
    pub(super) lanes: Axis,
}

impl<'a> SchemeMatrix<'a> {
    /// Also says whether the product sums over the matrix's lines.
    pub fn new(layout: &'a SchemeLayout, bytes: &'a [u8], sums_rows: bool) -> (Self, bool) {
        let (leading, cols) = layout.lines();
        let rows = *leading.last().unwrap_or(&Axis::UNIT);
        let turned = rows.code_stride == 1 && rows.len > 1;
        let (lines, lanes) = if turned { (cols, rows) } else { (rows, cols) };
        (
            Self { reader: Reader::new(layout, bytes), origin: layout.origin, lines, lanes },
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

    /// Decodes with `levels(bytes, shift)`.
    #[inline(always)]
    fn decode_aligned<I: Isa, const BITS: usize>(
        &self,
        isa: I,
        Piece { lines, vectors, out, stride }: Piece<'_>,
        levels: impl Fn(&[u8; LANES], u32) -> I::Float,
    ) {
        let span = vectors.start * LANES..self.lanes.len.min(vectors.end * LANES);
        let lines_ahead = lines.len().min(LINES_AHEAD);
        let ahead = lines_ahead * self.lines.code_stride * BITS / 8;
        let scales_ahead = lines_ahead.div_ceil(self.lines.block) * self.lines.scale_stride;
        let (mut scales, mut scales_end) =
            (LineScales::new(&self.reader, &self.lanes, span.clone()), 0);
        for (line, out) in lines.zip(out.chunks_mut(stride)) {
            if line >= scales_end {
                scales_end = self.lines.block_end(line);
                scales.read(isa, self.origin.along(&self.lines, line), scales_ahead);
            }
            let first = self.origin.code + line * self.lines.code_stride + span.start;
            let (out, bytes) = (&mut out[..vectors.len()], &self.reader.codes[first * BITS / 8..]);
            isa.prefetch_all(&bytes[..span.len() * BITS / 8], ahead);

            // Four vectors at a time from the start of a run, where every shift is a constant.
            let is_aligned = !I::ONE_COPY && first.is_multiple_of(8 / BITS * LANES);
            let done = if is_aligned { out.len() / 4 * 4 } else { 0 };
            let (fours, rest) = out.split_at_mut(done);
            match scales.sharing {
                _ if I::ONE_COPY => {}
                Sharing::Pairs => {
                    decode_fours::<I, BITS>(isa, bytes, &levels, &scales, Sharing::Pairs, fours)
                }
                Sharing::Vectors => {
                    decode_fours::<I, BITS>(isa, bytes, &levels, &scales, Sharing::Vectors, fours)
                }
                Sharing::Lanes => {
                    decode_fours::<I, BITS>(isa, bytes, &levels, &scales, Sharing::Lanes, fours)
                }
            }
            for (index, out) in (done..).zip(rest) {
                let (bytes, shift) = self.run(first + index * LANES, BITS);
                out.0 = isa.store(
                    isa.mul(scales.of(isa, scales.sharing, index), levels(bytes, shift as u32)),
                );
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
                    #[inline(always)]
                    |bytes, shift| {
                        isa.to_float(signed_field::<I, BITS>(isa, isa.load_i8(bytes), shift))
                    },
                );
            },
        );
    }

    /// Eight-bit floats, each `unit` times the f16 that `widen` makes of it.
    fn decode_fp8<I: Isa>(&self, isa: I, piece: Piece<'_>, unit: f32, widen: impl Fn(u16) -> u16) {
        isa.run(
            #[inline(always)]
            || {
                self.decode_aligned::<I, 8>(
                    isa,
                    piece,
                    #[inline(always)]
                    |bytes, _| {
                        let mut halves = [0; LANES];
                        for (half, &byte) in halves.iter_mut().zip(bytes) {
                            *half = widen(byte.into());
                        }
                        isa.mul(isa.load_f16(&bytemuck::cast(halves)), isa.splat(unit))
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
                    #[inline(always)]
                    |bytes, shift| {
                        let codes =
                            isa.and(isa.shift_right(isa.load_i8(bytes), shift), isa.splat_int(0xf));
                        let levels = isa.look_up(bytemuck::cast_ref(&DOUBLED_E2M1), codes);
                        isa.mul(
                            isa.to_float(isa.shift_right(isa.shift_left(levels, 24), 24)),
                            isa.splat(0.5),
                        )
                    },
                );
            },
        );
    }
}

#[inline(always)]
fn decode_fours<I: Isa, const BITS: usize>(
    isa: I,
    bytes: &[u8],
    levels: &impl Fn(&[u8; LANES], u32) -> I::Float,
    scales: &LineScales<'_>,
    sharing: Sharing,
    out: &mut [Vector],
) {
    let runs = bytes.as_chunks().0.chunks_exact(BITS / 2);
    for (four, (out, runs)) in out.as_chunks_mut::<4>().0.iter_mut().zip(runs).enumerate() {
        unroll!(index in [0, 1, 2, 3] {
            let levels = levels(&runs[index * BITS / 8], (index * BITS % 8) as u32);
            out[index].0 = isa.store(isa.mul(scales.of(isa, sharing, 4 * four + index), levels));
        });
    }
}

#[inline(always)]
pub(super) fn signed_field<I: Isa, const BITS: usize>(isa: I, bytes: I::Int, shift: u32) -> I::Int {
    let spare = 32 - BITS as u32;
    if BITS == 8 { bytes } else { isa.shift_right(isa.shift_left(bytes, spare - shift), spare) }
}

struct Piece<'a> {
    lines: Range<usize>,
    vectors: Range<usize>,
    out: &'a mut [Vector],
    stride: usize,
}

impl<I: Isa> Source<I> for SchemeMatrix<'_> {
    fn extent(&self) -> [usize; 2] {
        [self.lines.len, self.lanes.len]
    }

    fn runs_down(&self) -> bool {
        false
    }

    fn add_lines(
        &self,
        isa: I,
        lines: Range<usize>,
        input: &[f32],
        first: usize,
        sums: &mut [Vector],
    ) -> bool {
        let add = match self.reader.spec.value {
            QuantValue::Q8F | QuantValue::Q8S => Self::add_integers::<I, 8>,
            QuantValue::Q4F | QuantValue::Q4S => Self::add_integers::<I, 4>,
            QuantValue::Q2F | QuantValue::Q2S => Self::add_integers::<I, 2>,
            QuantValue::E2M1 | QuantValue::E5M2 | QuantValue::E4M3 => return false,
        };
        add(self, isa, lines, input, first, sums)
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
            let first = vectors.start * LANES;
            for (line, out) in lines.zip(out.chunks_mut(stride)) {
                let out: &mut [f32] = bytemuck::cast_slice_mut(&mut out[..vectors.len()]);
                let (values, padding) = out.split_at_mut(out.len().min(self.lanes.len - first));
                let start = self.origin.along(&self.lines, line);
                self.reader.line(start, &self.lanes, first, values);
                padding.fill(0.0);
            }
            return;
        }
        let piece = Piece { lines, vectors, out, stride };
        match self.reader.spec.value {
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
