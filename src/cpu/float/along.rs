//! The product that sums along a source's lines: a line is an output.
//!
//! ```text
//! for each patch of the output, on any thread:
//!     for each piece of the source that it needs:
//!         decode the piece into the level 1 cache
//!         for each band, and each few lines:
//!             totals[row][line] += input[row] * line, vector by vector
//!             out[row][line] += the sum of that total's lanes
//! ```

use core::ops::Range;

use bytemuck::zeroed_vec;

use super::{Source, Vector, cut};
use crate::cpu::bands::{self, Band};
use crate::cpu::elementwise::sum;
use crate::cpu::isa::Isa;
use crate::cpu::threads::{Patch, for_each_patch, threads_for};
use crate::format::LANES;

/// The vectors in a piece. Long lines pay for the sums across lanes that end them.
const PIECE: usize = 512;

const PATCH_ROWS: usize = 128;

const fn tallest<I: Isa>() -> usize {
    if I::VECTORS >= 32 { 4 } else { 2 }
}

/// Writes `input · sourceᵀ` to `out`. No dimension is zero.
pub fn product<I: Isa>(isa: I, source: &dyn Source<I>, input: &[f32], out: &mut [f32]) {
    let ([lines, width], tallest) = (source.extent(), tallest::<I>());
    let (rows, vectors) = (input.len() / width, width.div_ceil(LANES));
    let banded = bands::build(
        rows,
        vectors,
        tallest,
        threads_for(input.len()),
        |band, out: &mut [Vector]| {
            let rows = input[band.first * width..].chunks_exact(width).take(band.rows);
            for (index, row) in rows.enumerate() {
                for (values, out) in
                    row.chunks(LANES).zip(out[index..].iter_mut().step_by(band.height))
                {
                    out.0[..values.len()].copy_from_slice(values);
                }
            }
        },
    );

    let piece_lines = if source.runs_down() { 32 } else { 8 };
    let stride = PIECE / piece_lines;
    // Many rows leave the cache, so each part of them should meet more lines.
    let patch_lines = if rows <= tallest { piece_lines } else { 64 };
    let threads = threads_for(out.len().saturating_mul(width));
    let scratch = || zeroed_vec(PIECE);
    for_each_patch(out, lines, [PATCH_ROWS, patch_lines], threads, scratch, |piece, mut patch| {
        patch.rows().for_each(|row| patch.row_mut(row).fill(0.0));
        for part in cut(0..vectors, stride) {
            for lines in cut(patch.cols(), piece_lines) {
                source.decode(isa, lines.clone(), part.clone(), piece, stride);
                let operands =
                    Operands { banded: &banded, vectors, part: part.clone(), piece, stride, lines };
                for band in Band::over(patch.rows(), tallest) {
                    match band.height {
                        1 => operands.add_to::<I, 1, 4>(isa, band, &mut patch),
                        2 => operands.add_to::<I, 2, 2>(isa, band, &mut patch),
                        _ => operands.add_to::<I, 4, 4>(isa, band, &mut patch),
                    }
                }
            }
        }
    });
}

/// A decoded piece, and the part of the input that it multiplies.
struct Operands<'a> {
    banded: &'a [Vector],
    vectors: usize,
    part: Range<usize>,
    piece: &'a [Vector],
    stride: usize,
    lines: Range<usize>,
}

impl Operands<'_> {
    #[allow(clippy::needless_range_loop)]
    fn add_to<I: Isa, const ROWS: usize, const LINES: usize>(
        &self,
        isa: I,
        band: Band,
        out: &mut Patch<'_, f32>,
    ) {
        let input = &band.of::<_, ROWS>(self.banded, self.vectors)[self.part.clone()];
        isa.run(
            #[inline(always)]
            || {
                for lines in cut(self.lines.clone(), LINES) {
                    let mut weights = [self.piece; LINES];
                    for l in 0..LINES {
                        let line = lines.start - self.lines.start + l;
                        weights[l] = &self.piece[line * self.stride..][..input.len()];
                    }
                    let mut totals = [[isa.splat(0.0); LINES]; ROWS];
                    for (index, input) in input.iter().enumerate() {
                        for l in 0..LINES {
                            let weight = isa.load(&weights[l][index].0);
                            for r in 0..ROWS {
                                totals[r][l] =
                                    isa.mul_add(isa.load(&input[r].0), weight, totals[r][l]);
                            }
                        }
                    }
                    let mut sums = [[0.0; LINES]; ROWS];
                    for r in 0..ROWS {
                        for l in 0..LINES {
                            sums[r][l] = sum(isa.store(totals[r][l]));
                        }
                    }
                    let offset = lines.start - out.cols().start;
                    for (row, sums) in (band.first..).zip(&sums[..band.rows]) {
                        for (out, sum) in
                            out.row_mut(row)[offset..][..lines.len()].iter_mut().zip(sums)
                        {
                            *out += sum;
                        }
                    }
                }
            },
        );
    }
}
