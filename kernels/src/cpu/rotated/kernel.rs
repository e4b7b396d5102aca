//! Multiplies records by tiles of levels.
#![allow(clippy::needless_range_loop)]

use super::rounding::{Records, Step};
use super::{RotatedMatrix, one_row};
use crate::cpu::convolution::Convolution;
use crate::cpu::cut;
use crate::cpu::dense::{Block, Prefix, Program, write_lanes};
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, Dots, Int, Isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::cpu::unpack::{QUADS, unroll};
use crate::format::rotated::LevelsLayout;
use crate::format::{LANES, Lanes, Line, STEP};

/// The most windows and outputs of a patch, whose results then stay in the cache for the steps.
const PATCH: [usize; 2] = [96, 128];

/// What is summed in integers: a segment of a tap, or with 16-bit sums a step of one.
pub struct Run {
    /// Its first step, from the window's start.
    pub at: usize,
    /// Its first line in a tile, and its lines.
    pub first: usize,
    pub len: usize,
}

pub fn convolve<D: Dots>(
    isa: AnyIsa,
    dots: D,
    matrix: &RotatedMatrix<'_>,
    convolution: &Convolution<'_>,
    out: &mut [f32],
) {
    let (&Convolution { windows, groups, steps, .. }, factors) =
        (convolution, &matrix.rotation.factors);
    let (outputs, channels) = (matrix.layout.rows, factors.len());
    assert_eq!(windows.taps.len(), matrix.rotation.taps);
    let (records, (prefix, program)) =
        (Records::new(dots, matrix, convolution), Program::with_prefix(steps, outputs));
    let pixel = groups * records.len;
    let mut runs = Vec::with_capacity(windows.taps.len() * records.segments.len());
    for (tap, offset) in windows.taps.iter().enumerate() {
        for segment in &records.segments {
            let parts = cut(segment.channels.clone(), if D::NARROW_SUMS { STEP } else { channels });
            runs.extend((offset * pixel + segment.at..).zip(parts).map(|(at, part)| Run {
                at,
                first: (tap * channels + part.start) / 4,
                len: part.len().div_ceil(4),
            }));
        }
    }
    let extent = windows.taps[windows.taps.len() - 1] * pixel + records.len;
    let fused = match matrix.layout.levels() {
        LevelsLayout::Trellis(levels)
            if windows.count() == 1 && runs.iter().all(|run| run.first % QUADS == 0) =>
        {
            Some(levels)
        }
        _ => None,
    };
    let threads = threads_for(out.len().saturating_mul(matrix.layout.cols) / 2);
    // Whole bands on every set, and enough patches for the threads to end together.
    let height = windows.count().div_ceil(windows.count().div_ceil(PATCH[0])).next_multiple_of(24);
    let across =
        if threads > 1 { (8 * threads).div_ceil(windows.count().div_ceil(height)) } else { 1 };
    let width = match groups {
        1 => outputs
            .div_ceil(across.max(outputs.div_ceil(PATCH[1])))
            .next_multiple_of(RotatedMatrix::GROUP_UNIT),
        _ => RotatedMatrix::GROUP_UNIT,
    };
    for_each_patch(
        out,
        outputs,
        [height, width],
        threads,
        <[Vec<Vector>; 2]>::default,
        |[panel, other], mut patch| {
            let (cols, starts) = (patch.cols(), windows.starts(patch.rows(), pixel));
            let steps = &records.steps()[cols.start / (outputs / groups) * records.len..];
            let (job, mut block) = (
                Job {
                    steps,
                    extent,
                    runs: &runs,
                    starts: &starts,
                    prefix: &prefix,
                    col: cols.start,
                },
                Block::of(&mut patch),
            );
            if let Some(levels) = fused {
                let (prefix, out) =
                    ((&prefix.vectors[cols.start / LANES..], prefix.bounds), &mut *block.rows[0]);
                one_row::multiply(
                    dots,
                    (&levels, matrix.bytes, cols.start / LANES),
                    (&steps[starts[0]..], &runs),
                    prefix,
                    out,
                );
                return program.apply(isa, &mut block);
            }
            for first in cols.clone().step_by(if D::Isa::VECTORS >= 32 { 2 * LANES } else { LANES })
            {
                let (at, out) = (first - cols.start, &mut block.rows[..]);
                let tile = matrix.tile(dots.isa(), first / LANES, panel);
                if const { D::Isa::VECTORS >= 32 } {
                    job.bands::<D, 8, 2>(
                        dots,
                        [tile, matrix.tile(dots.isa(), first / LANES + 1, other)],
                        at,
                        out,
                    );
                } else if const { D::Isa::VECTORS < 8 } {
                    job.bands::<D, 2, 1>(dots, [tile], at, out);
                } else {
                    job.bands::<D, 6, 1>(dots, [tile], at, out);
                }
            }
            program.apply(isa, &mut block);
        },
    );
}

/// The windows of a patch.
struct Job<'a> {
    steps: &'a [Step],
    /// The steps from a window's start to its end.
    extent: usize,
    runs: &'a [Run],
    starts: &'a [usize],
    prefix: &'a Prefix,
    /// The first output.
    col: usize,
}

impl Job<'_> {
    /// Writes the tiles' outputs to each row from `at` on, as far as the row goes.
    fn bands<D: Dots, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        tiles: [(&[Line], Lanes); WIDTH],
        at: usize,
        out: &mut [&mut [f32]],
    ) {
        // A last band that is at least half full is not worth a shorter kernel.
        let rest = Some(out.len() % ROWS).filter(|rest| 2 * rest <= ROWS).unwrap_or(0);
        let (tall, short) = out.split_at_mut(out.len() - rest);
        self.each::<D, ROWS, WIDTH>(dots, &tiles, (0, at), tall);
        match rest {
            0 => {}
            1 => self.each::<D, 1, WIDTH>(dots, &tiles, (tall.len(), at), short),
            _ => self.each::<D, 2, WIDTH>(dots, &tiles, (tall.len(), at), short),
        }
    }

    #[inline(never)]
    fn each<D: Dots, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        tiles: &[(&[Line], Lanes); WIDTH],
        (first, at): (usize, usize),
        out: &mut [&mut [f32]],
    ) {
        let isa = dots.isa();
        let (lines, bounds) = (tiles.map(|tile| tile.0), self.prefix.bounds);
        let prefixes = &self.prefix.vectors[(self.col + at) / LANES..];
        let scales: [Lanes; WIDTH] = tiles.map(|tile| tile.1);
        let (starts, runs) = (&self.starts[first..][..out.len()], self.runs);
        dots.run_dots(
            #[inline(always)]
            move || {
                for (starts, out) in starts.chunks(ROWS).zip(out.chunks_mut(ROWS)) {
                    let mut rows = [&self.steps[..0]; ROWS];
                    for row in 0..ROWS {
                        rows[row] = &self.steps[starts[row.min(starts.len() - 1)]..][..self.extent];
                    }
                    let mut totals = [[isa.splat(0.0); WIDTH]; ROWS];
                    // Left alone, LLVM would keep some of these in registers, and spill the sums.
                    let totals = if D::NARROW_SUMS {
                        core::hint::black_box(&mut totals)
                    } else {
                        &mut totals
                    };
                    for run in runs {
                        add_run(dots, run, &lines, &rows, totals);
                    }
                    for (out, totals) in out.iter_mut().zip(&*totals) {
                        for t in 0..WIDTH.min(prefixes.len()) {
                            let total = isa.mul(totals[t], isa.load(&scales[t]));
                            write_lanes(
                                &mut out[at + t * LANES..],
                                Prefix::apply(isa, &prefixes[t], bounds, total),
                            );
                        }
                    }
                }
            },
        );
    }
}

/// Repeats a block for each of a band's sums. In a loop, LLVM may leave them all in memory.
macro_rules! each_sum {
    ($row:ident, $t:ident, $body:block) => {
        unroll!(D::Isa, $row in [0, 1, 2, 3, 4, 5, 6, 7] {
            unroll!($t in [0, 1] { if $row < ROWS && $t < WIDTH $body })
        })
    };
}

#[inline(always)]
fn add_run<D: Dots, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    &Run { at, first, len }: &Run,
    lines: &[&[Line]; WIDTH],
    rows: &[&[Step]; ROWS],
    totals: &mut [[<D::Isa as Isa>::Float; WIDTH]; ROWS],
) {
    let (isa, mut own) = (dots.isa(), *lines);
    let mut sums = [[dots.start_sum(isa.splat_int(0)); WIDTH]; ROWS];
    each_sum!(row, t, { sums[row][t] = start(dots, &rows[row][at]) });
    for step in 0..if D::NARROW_SUMS { 1 } else { len.div_ceil(QUADS) } {
        let (mut inputs, count) = ([&rows[0][at + step]; ROWS], QUADS.min(len - step * QUADS));
        for row in 0..ROWS {
            inputs[row] = &rows[row][at + step];
        }
        for t in 0..WIDTH {
            own[t] = &lines[t][first + step * QUADS..][..count];
        }
        if count == QUADS {
            unroll!(D::Isa, quad in [0, 1, 2, 3, 4, 5, 6, 7] { add_quad(dots, quad, &own, &inputs, &mut sums) });
        } else {
            for quad in 0..count {
                add_quad(dots, quad, &own, &inputs, &mut sums);
            }
        }
    }
    each_sum!(row, t, {
        let sum = isa.to_float(dots.finish_sum(dots.carry(sums[row][t])));
        totals[row][t] = isa.mul_add(sum, isa.splat(rows[row][at].scale), totals[row][t]);
    });
}

#[inline(always)]
fn add_quad<D: Dots, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    quad: usize,
    lines: &[&[Line]; WIDTH],
    inputs: &[&Step; ROWS],
    sums: &mut [[D::Sum; WIDTH]; ROWS],
) {
    let isa = dots.isa();
    let mut levels = [isa.splat_int(0); WIDTH];
    for t in 0..WIDTH {
        levels[t] = operand(dots, isa.load_int(&lines[t][quad]));
    }
    each_sum!(row, t, {
        sums[row][t] = dot(dots, sums[row][t], levels[t], isa.splat_int(inputs[row].quads[quad]));
    });
}

/// The sum that a run starts from.
#[inline(always)]
pub fn start<D: Dots>(dots: D, first: &Step) -> D::Sum {
    let term = dots.isa().splat_int(first.term);
    if D::NARROW_SUMS { dots.start_pairs(term) } else { dots.start_sum(term) }
}

/// What [`dot`] takes for levels that have 128 added.
#[inline(always)]
pub fn operand<D: Dots>(dots: D, levels: Int<D>) -> Int<D> {
    let flip = if D::NARROW_SUMS { 0 } else { u32::from(128 ^ D::WIDE_BIAS) * 0x0101_0101 };
    dots.isa().xor(levels, dots.isa().splat_int(flip))
}

#[inline(always)]
pub fn dot<D: Dots>(dots: D, sum: D::Sum, operand: Int<D>, four: Int<D>) -> D::Sum {
    if D::NARROW_SUMS { dots.dot(sum, operand, four) } else { dots.dot_wide(sum, operand, four) }
}
