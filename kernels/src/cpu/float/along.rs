//! The product that sums along a source's lines: a line is an output.
//!
//! ```text
//! for each patch of the output, on any thread:
//!     for each piece of the source that it needs:
//!         decode the piece into the level 1 cache, unless it is floats already
//!         for each band, and each few lines:
//!             totals[row][line] += input[row] * line, vector by vector
//!             out[row][line] += the sum of that total's lanes
//! ```

use core::ops::Range;

use bytemuck::{cast_slice, zeroed_vec};

use super::stored::Stored;
use super::{InPlace, Source, Vector, cut};
use crate::cpu::bands::{self, Band};
use crate::cpu::isa::Isa;
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::cpu::unpack::unroll;
use crate::format::{LANES, Lanes};

/// The vectors in a piece. Long lines pay for the sums across lanes that end them.
const PIECE: usize = 512;

/// The vectors of a line that a tall band takes at once from floats in place: 4 KiB of each row.
const PART_IN_PLACE: usize = 64;

const PATCH_ROWS: usize = 128;

/// How many lines ahead floats are prefetched where they lie. Every kernel's lines divide it.
const LINES_AHEAD: usize = 12;

/// The running totals that the registers hold.
const fn room<I: Isa>() -> usize {
    I::VECTORS * I::PARTS
}

/// Writes `input · sourceᵀ` to `out`. No dimension is zero.
pub fn product<I: Isa>(isa: I, source: &dyn Source<I>, input: &[f32], out: &mut [f32]) {
    let ([lines, width], roomy) = (source.extent(), room::<I>() >= 16);
    // Each band widens such floats again, which short bands do too often.
    let in_place = source.in_place().filter(|_| roomy || input.len() <= 4 * width);
    let tallest = match room::<I>() {
        32.. if in_place.is_some() => 8,
        16.. => 4,
        _ => 2,
    };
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

    let piece_lines = if source.runs_down() { 32 } else { 16 };
    let stride = if roomy && in_place.is_some() { PART_IN_PLACE } else { PIECE / piece_lines };
    // Many rows leave the cache, so each part of them should meet more lines.
    let patch_lines = match (rows <= tallest, in_place) {
        (true, None) => piece_lines,
        (false, None) => 64,
        (_, Some(_)) => LINES_AHEAD * rows.min(4),
    };
    let threads = threads_for(out.len().saturating_mul(width));
    let scratch = || (zeroed_vec(if in_place.is_some() { 0 } else { PIECE }), Vec::new());
    let size = [PATCH_ROWS, patch_lines];
    for_each_patch(out, lines, size, threads, scratch, |(piece, values), mut patch| {
        let mut sums = Sums::new(patch.rows(), patch.cols(), values);
        for part in cut(0..vectors, stride) {
            let input = Input { banded: &banded, vectors, tallest, part: part.clone() };
            match in_place {
                Some(InPlace::F32(all)) => input.add_in_place(isa, all, &mut sums),
                Some(InPlace::F16(all)) => input.add_in_place(isa, all, &mut sums),
                Some(InPlace::BF16(all)) => input.add_in_place(isa, all, &mut sums),
                None => cut(patch.cols(), piece_lines).for_each(|lines| {
                    source.decode(isa, lines.clone(), part.clone(), piece, stride);
                    let values = cast_slice::<_, Lanes>(piece);
                    input.add(isa, &Piece { values, stride, lines, is_cold: false }, &mut sums);
                }),
            }
        }
        for (row, sums) in patch.rows().zip(sums.values.chunks_exact(sums.stride)) {
            let out = patch.row_mut(row);
            out.copy_from_slice(&sums[..out.len()]);
        }
    });
}

/// A patch's outputs, with room beyond its edges, so that a band always adds whole fours.
struct Sums<'a> {
    rows: Range<usize>,
    lines: Range<usize>,
    values: &'a mut [f32],
    stride: usize,
}

impl<'a> Sums<'a> {
    fn new(rows: Range<usize>, lines: Range<usize>, values: &'a mut Vec<f32>) -> Self {
        let stride = lines.len() + 3;
        values.clear();
        values.resize(rows.len().next_power_of_two() * stride, 0.0);
        Self { rows, lines, values, stride }
    }
}

/// Some lines, from the vector on at which a part of the input starts.
struct Piece<'a, T> {
    values: &'a [T],
    stride: usize,
    lines: Range<usize>,
    /// Whether the first band should prefetch the lines that follow.
    is_cold: bool,
}

/// A part of each row of the input.
struct Input<'a> {
    banded: &'a [Vector],
    vectors: usize,
    tallest: usize,
    part: Range<usize>,
}

impl Input<'_> {
    fn add_in_place<I: Isa, T: Stored>(&self, isa: I, all: &[T], out: &mut Sums<'_>) {
        let (stride, lines) = (self.vectors, out.lines.clone());
        let values = &all[lines.start * stride + self.part.start..];
        self.add(isa, &Piece { values, stride, lines, is_cold: true }, out);
    }

    fn add<I: Isa, T: Stored>(&self, isa: I, piece: &Piece<'_, T>, out: &mut Sums<'_>) {
        for band in Band::over(out.rows.clone(), self.tallest) {
            match band.height {
                1 => self.multiply::<I, T, 1, 4>(isa, band, piece, out),
                2 if const { I::PARTS > 1 } => self.multiply::<I, T, 2, 4>(isa, band, piece, out),
                2 => self.multiply::<I, T, 2, 2>(isa, band, piece, out),
                4 if const { room::<I>() >= 32 } => {
                    self.multiply::<I, T, 4, 4>(isa, band, piece, out)
                }
                4 if const { room::<I>() >= 16 } => {
                    self.multiply::<I, T, 4, 3>(isa, band, piece, out)
                }
                8 if const { room::<I>() >= 32 } => {
                    self.multiply::<I, T, 8, 3>(isa, band, piece, out)
                }
                height => unreachable!("no band has {height} rows"),
            }
        }
    }

    #[allow(clippy::needless_range_loop)]
    fn multiply<I: Isa, T: Stored, const ROWS: usize, const LINES: usize>(
        &self,
        isa: I,
        band: Band,
        piece: &Piece<'_, T>,
        out: &mut Sums<'_>,
    ) {
        let input = &band.of::<_, ROWS>(self.banded, self.vectors)[self.part.clone()];
        let is_cold = piece.is_cold && band.first == out.rows.start;
        let (ahead, first, stride) = (LINES_AHEAD * piece.stride, out.lines.start, out.stride);
        let out = &mut out.values[(band.first - out.rows.start) * stride..];
        isa.run(
            #[inline(always)]
            move || {
                for lines in cut(piece.lines.clone(), LINES) {
                    let mut weights = [piece.values; LINES];
                    for l in 0..LINES {
                        let line = (lines.start + l).min(lines.end - 1) - piece.lines.start;
                        weights[l] = &piece.values[line * piece.stride..][..input.len()];
                    }
                    let mut totals = [[isa.splat(0.0); LINES]; ROWS];
                    for (index, input) in input.iter().enumerate() {
                        // Before the loads, since vectors that live across a branch are spilled.
                        if is_cold {
                            for line in weights {
                                isa.prefetch(line.as_ptr().wrapping_add(index + ahead).cast());
                            }
                        }
                        unroll!(part in [0, 1] {
                            if part < I::PARTS {
                                let weights = load_lines(isa, weights, index);
                                add_products(isa, part, input, weights, &mut totals);
                            }
                        });
                    }
                    let mut sums = [[0.0; 4]; ROWS];
                    for r in 0..ROWS {
                        let mut four = [isa.splat(0.0); 4];
                        four[..LINES].copy_from_slice(&totals[r]);
                        sums[r] = isa.sums(four);
                    }
                    // A short group repeats its last line, where the next piece has its outputs.
                    let keep = |l, sum| if l < lines.len() { sum } else { 0.0 };
                    for r in 0..ROWS {
                        let out = &mut out[r * stride + lines.start - first..][..4];
                        let added: [f32; 4] =
                            core::array::from_fn(|l| out[l] + keep(l, sums[r][l]));
                        out.copy_from_slice(&added);
                    }
                }
            },
        );
    }
}

/// One vector of each line.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn load_lines<I: Isa, T: Stored, const LINES: usize>(
    isa: I,
    lines: [&[T]; LINES],
    index: usize,
) -> [I::Float; LINES] {
    let mut vectors = [isa.splat(0.0); LINES];
    for l in 0..LINES {
        vectors[l] = lines[l][index].load(isa);
    }
    vectors
}

#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn add_products<I: Isa, const ROWS: usize, const LINES: usize>(
    isa: I,
    part: usize,
    input: &[Vector; ROWS],
    weights: [I::Float; LINES],
    totals: &mut [[I::Float; LINES]; ROWS],
) {
    for r in 0..ROWS {
        let value = isa.load(&input[r].0);
        for l in 0..LINES {
            totals[r][l] = isa.add_products(part, value, weights[l], totals[r][l]);
        }
    }
}
