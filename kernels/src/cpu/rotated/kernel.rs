//! Multiplies records by tiles of levels.
#![allow(clippy::needless_range_loop)]

use super::RotatedMatrix;
use super::rounding::{PAIR, Pair, Records};
use crate::cpu::convolution::Convolution;
use crate::cpu::dense::{Block, Program};
use crate::cpu::isa::{AnyIsa, Dots, Isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::{LANES, Lanes, Line, Tile};

/// The most windows and outputs of a patch, whose results then stay in the cache for the steps.
const PATCH: [usize; 2] = [96, 128];

/// A segment of a tap.
struct Run {
    /// Its header, from the window's start.
    at: usize,
    /// Its first two lines in a tile, and its length in such pairs.
    first: usize,
    len: usize,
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
    let (outputs, channels) = (matrix.levels.rows, factors.len());
    assert_eq!(windows.taps.len(), matrix.rotation.taps);
    let (records, program) =
        (Records::new(dots, factors, convolution), Program::new(steps, outputs));
    let pixel = groups * records.len;
    let mut runs = Vec::with_capacity(windows.taps.len() * records.segments.len());
    for (tap, offset) in windows.taps.iter().enumerate() {
        runs.extend(records.segments.iter().map(|segment| Run {
            at: offset * pixel + segment.at,
            first: (tap * channels + segment.channels.start) / PAIR,
            len: segment.channels.len().div_ceil(PAIR),
        }));
    }
    let threads = threads_for(out.len().saturating_mul(matrix.levels.cols) / 2);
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
        || (),
        |(), mut patch| {
            let (cols, starts) = (patch.cols(), windows.starts(patch.rows(), pixel));
            let pairs = &records.pairs()[cols.start / (outputs / groups) * records.len..];
            let (job, mut block) =
                (Job { pairs, runs: &runs, starts: &starts }, Block::of(&mut patch));
            let tile =
                |first: usize| matrix.levels.tile(matrix.bytes, first.min(outputs - 1) / LANES);
            for first in cols.clone().step_by(if D::Isa::VECTORS >= 32 { 2 * LANES } else { LANES })
            {
                let (at, out) = (first - cols.start, &mut block.rows[..]);
                if const { D::Isa::VECTORS >= 32 } {
                    job.bands::<D, 8, 2>(dots, [tile(first), tile(first + LANES)], at, out);
                } else if const { D::Isa::VECTORS < 8 } {
                    job.bands::<D, 2, 1>(dots, [tile(first)], at, out);
                } else if const { D::NARROW_SUMS } {
                    job.bands::<D, 4, 1>(dots, [tile(first)], at, out);
                } else {
                    job.bands::<D, 6, 1>(dots, [tile(first)], at, out);
                }
            }
            program.apply(isa, &mut block);
        },
    );
}

/// The windows of a patch.
struct Job<'a> {
    pairs: &'a [Pair],
    runs: &'a [Run],
    starts: &'a [usize],
}

impl Job<'_> {
    /// Writes the tiles' outputs to each row from `at` on, as far as the row goes.
    fn bands<D: Dots, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        tiles: [Tile<'_>; WIDTH],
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
        tiles: &[Tile<'_>; WIDTH],
        (first, at): (usize, usize),
        out: &mut [&mut [f32]],
    ) {
        let isa = dots.isa();
        let lines: [&[[Line; 2]]; WIDTH] = tiles.map(|tile| tile.lines.as_chunks().0);
        let scales: [Lanes; WIDTH] = tiles.map(|tile| bytemuck::pod_read_unaligned(tile.headers));
        let starts = &self.starts[first..][..out.len()];
        dots.run_dots(
            #[inline(always)]
            || {
                for (starts, out) in starts.chunks(ROWS).zip(out.chunks_mut(ROWS)) {
                    let mut all = [0; ROWS];
                    for row in 0..ROWS {
                        all[row] = starts[row.min(starts.len() - 1)];
                    }
                    let mut totals = [[isa.splat(0.0); WIDTH]; ROWS];
                    for run in self.runs {
                        self.add_run(dots, run, &lines, &all, &mut totals);
                    }
                    for row in 0..ROWS {
                        let Some(out) = out.get_mut(row) else { break };
                        for t in 0..WIDTH {
                            let values = isa.store(isa.mul(totals[row][t], isa.load(&scales[t])));
                            let out = out.get_mut(at + t * LANES..).unwrap_or_default();
                            match out.first_chunk_mut() {
                                Some(out) => *out = values,
                                None => write_some(out, values),
                            }
                        }
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn add_run<D: Dots, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        &Run { at, first, len }: &Run,
        lines: &[&[[Line; 2]]; WIDTH],
        starts: &[usize; ROWS],
        totals: &mut [[<D::Isa as Isa>::Float; WIDTH]; ROWS],
    ) {
        let (isa, mut own) = (dots.isa(), *lines);
        let (mut rows, mut sums) =
            ([&self.pairs[..0]; ROWS], [[dots.start_sum(isa.splat_int(0)); WIDTH]; ROWS]);
        let mut scales = [0.0; ROWS];
        for t in 0..WIDTH {
            own[t] = &lines[t][first..][..len];
        }
        for row in 0..ROWS {
            let record = &self.pairs[starts[row] + at..];
            let ([scale, term], bytes) = (record[0], &record[1..][..len]);
            (rows[row], scales[row]) = (bytes, f32::from_bits(scale));
            sums[row] = [dots.start_sum(isa.splat_int(term)); WIDTH];
        }
        for k in 0..len {
            if const { D::NARROW_SUMS } {
                let mut levels = [[isa.splat_int(0); 2]; WIDTH];
                for t in 0..WIDTH {
                    levels[t] = [isa.load_int(&own[t][k][0]), isa.load_int(&own[t][k][1])];
                }
                for row in 0..ROWS {
                    let [a, b] = [isa.splat_int(rows[row][k][0]), isa.splat_int(rows[row][k][1])];
                    for t in 0..WIDTH {
                        sums[row][t] = dots.carry(dots.dot(
                            dots.dot(sums[row][t], levels[t][0], a),
                            levels[t][1],
                            b,
                        ));
                    }
                }
                continue;
            }
            for quad in 0..2 {
                let mut levels = [isa.splat_int(0); WIDTH];
                for t in 0..WIDTH {
                    // A stored level has 128 added.
                    let flip = isa.splat_int(u32::from(128 ^ D::WIDE_BIAS) * 0x0101_0101);
                    levels[t] = isa.xor(isa.load_int(&own[t][k][quad]), flip);
                }
                for row in 0..ROWS {
                    let four = isa.splat_int(rows[row][k][quad]);
                    for t in 0..WIDTH {
                        sums[row][t] = dots.dot_wide(sums[row][t], levels[t], four);
                    }
                }
            }
        }
        for row in 0..ROWS {
            for t in 0..WIDTH {
                let sum = isa.to_float(dots.finish_sum(sums[row][t]));
                totals[row][t] = isa.mul_add(sum, isa.splat(scales[row]), totals[row][t]);
            }
        }
    }
}

#[inline(never)]
fn write_some(out: &mut [f32], values: Lanes) {
    out.copy_from_slice(&values[..out.len()]);
}
