//! The product that sums over a source's lines: a lane is an output.
//!
//! ```text
//! for each patch of the output, on any thread:
//!     for each piece of the source that it needs:
//!         decode the piece into the cache
//!         for each band, and each line of the piece:
//!             totals[row] += input[row][line] * the line's vectors
//! ```

use core::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut, zeroed_vec};

use super::{Source, Vector, WIDEST, cut, vectors_over};
use crate::cpu::bands::{self, Band};
use crate::cpu::isa::Isa;
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::LANES;

/// The lines summed before the sum joins the output, which keeps rounding errors from piling up.
const SPAN: usize = 128;

/// The vectors in a piece: 16 KiB, half of the smallest level 1 cache.
const PIECE: usize = 256;

/// Where each line has a cost of its own to decode, longer ones gain more than leaving that cache loses.
const WIDE_PIECE: usize = 8 * SPAN;

const PATCH_ROWS: usize = 144;

const fn tallest<I: Isa>() -> usize {
    match I::VECTORS {
        32.. => 8,
        8.. => 6,
        _ => 2,
    }
}

/// Writes `input · source` to `out`. No dimension is zero.
pub fn product<I: Isa>(isa: I, source: &dyn Source<I>, input: &[f32], out: &mut [f32]) {
    let ([lines, width], tallest) = (source.extent(), tallest::<I>());
    let rows = input.len() / lines;
    let banded = bands::build(rows, lines, tallest, threads_for(4 * input.len()), |band, out| {
        for (index, out) in out.chunks_exact_mut(band.height).enumerate() {
            for (row, out) in out[..band.rows].iter_mut().enumerate() {
                *out = input[(band.first + row) * lines + index];
            }
        }
    });

    let threads = threads_for(out.len().saturating_mul(lines));
    // Few rows are bound by memory, which wants long runs. Many want long sums in registers.
    let (piece, piece_vectors, patch_vectors) = match (source.runs_down(), rows <= 4) {
        (true, _) => (PIECE, WIDEST, WIDEST),
        (false, true) => (PIECE, 32, 256),
        (false, false) => (WIDE_PIECE, WIDE_PIECE / SPAN, 16),
    };
    let share = width.div_ceil(LANES * threads).next_multiple_of(WIDEST);
    let stride = patch_vectors.min(share);
    let piece_vectors = piece_vectors.min(stride);
    let piece_lines = 1 << (piece / piece_vectors).ilog2();

    let len = Band::padded(rows.min(PATCH_ROWS), tallest) * stride;
    let scratch = || (zeroed_vec(piece), zeroed_vec(len), zeroed_vec(len));
    let size = [PATCH_ROWS, stride * LANES];
    for_each_patch(out, width, size, threads, scratch, |(piece, sums, totals), mut patch| {
        let (all, first_row) = (vectors_over(patch.cols()), patch.rows().start);
        totals.fill(Vector::zeroed());
        for span in cut(0..lines, SPAN) {
            if rows == 1 {
                sums.fill(Vector::zeroed());
                if source.add_lines(isa, span.clone(), &input[span.clone()], all.start, sums) {
                    let totals = cast_slice_mut::<Vector, f32>(totals).iter_mut();
                    totals.zip(cast_slice::<_, f32>(sums)).for_each(|(total, sum)| *total += sum);
                    continue;
                }
            }
            for part in cut(span.clone(), piece_lines) {
                for vectors in cut(all.clone(), piece_vectors) {
                    source.decode(isa, part.clone(), vectors.clone(), piece, piece_vectors);
                    let operands = Operands {
                        banded: &banded,
                        lines,
                        part: part.clone(),
                        starts_span: part.start == span.start,
                        ends_span: part.end == span.end,
                        piece,
                        piece_stride: piece_vectors,
                        vectors: vectors.len(),
                        sums_stride: stride,
                    };
                    for band in Band::over(patch.rows(), tallest) {
                        let first = (band.first - first_row) * stride + vectors.start - all.start;
                        operands.add_to(isa, band, [&mut sums[first..], &mut totals[first..]]);
                    }
                }
            }
        }
        for (row, totals) in patch.rows().zip(totals.chunks(stride)) {
            let out = patch.row_mut(row);
            out.copy_from_slice(&cast_slice(totals)[..out.len()]);
        }
    });
}

/// A decoded piece, and the part of the input that it multiplies.
struct Operands<'a> {
    banded: &'a [f32],
    lines: usize,
    part: Range<usize>,
    starts_span: bool,
    ends_span: bool,
    piece: &'a [Vector],
    piece_stride: usize,
    vectors: usize,
    sums_stride: usize,
}

impl Operands<'_> {
    /// Takes the band's sums for the span, and its totals for the spans before.
    fn add_to<I: Isa>(&self, isa: I, band: Band, sums: [&mut [Vector]; 2]) {
        let roomy = I::VECTORS >= 32;
        match band.height {
            1 => self.multiply::<I, 1, 4>(isa, band, sums),
            2 if I::VECTORS >= 8 => self.multiply::<I, 2, 2>(isa, band, sums),
            2 => self.multiply::<I, 2, 1>(isa, band, sums),
            4 if roomy => self.multiply::<I, 4, 4>(isa, band, sums),
            4 => self.multiply::<I, 4, 1>(isa, band, sums),
            6 => self.multiply::<I, 6, 1>(isa, band, sums),
            8 => self.multiply::<I, 8, 2>(isa, band, sums),
            height => unreachable!("no band has {height} rows"),
        }
    }

    #[allow(clippy::needless_range_loop)]
    fn multiply<I: Isa, const ROWS: usize, const WIDTH: usize>(
        &self,
        isa: I,
        band: Band,
        [sums, earlier]: [&mut [Vector]; 2],
    ) {
        let input = &band.of::<_, ROWS>(self.banded, self.lines)[self.part.clone()];
        let (piece, piece_stride, sums_stride) = (self.piece, self.piece_stride, self.sums_stride);
        isa.run(
            #[inline(always)]
            move || {
                for first in (0..self.vectors).step_by(WIDTH) {
                    let mut totals = [[isa.splat(0.0); WIDTH]; ROWS];
                    if !self.starts_span {
                        for r in 0..ROWS {
                            let sums = &sums[r * sums_stride + first..][..WIDTH];
                            for v in 0..WIDTH {
                                totals[r][v] = isa.load(&sums[v].0);
                            }
                        }
                    }
                    for (input, line) in input.iter().zip(piece.chunks_exact(piece_stride)) {
                        let line = &line[first..][..WIDTH];
                        for r in 0..ROWS {
                            let value = isa.splat(input[r]);
                            for v in 0..WIDTH {
                                totals[r][v] =
                                    isa.mul_add(value, isa.load(&line[v].0), totals[r][v]);
                            }
                        }
                    }
                    let out = if self.ends_span { &mut *earlier } else { &mut *sums };
                    for r in 0..ROWS {
                        let out = &mut out[r * sums_stride + first..][..WIDTH];
                        for v in 0..WIDTH {
                            out[v].0 = isa.store(match self.ends_span {
                                true => isa.add(isa.load(&out[v].0), totals[r][v]),
                                false => totals[r][v],
                            });
                        }
                    }
                }
            },
        );
    }
}
