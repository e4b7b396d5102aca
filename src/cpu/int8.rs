//! The integer kernel: streams tiles past a band of quantized activations.

use super::activations::{self, Step, Term};
use super::bands::Band;
use super::float::Vector;
use super::isa::Isa;
use super::patches::{Patch, for_each_patch, threads_for};
use super::unpack::{QUADS, StepOf, Stored, narrow_offset, unroll};
use crate::format::{Described, LANES, STEP, Spec, Tile, Tiles};

/// The activations that one pass over the weights serves, sized to stay in the level 2 cache.
const PASS_BYTES: usize = 400 * 1024;

/// The multiplications in a patch: enough to hide the cost of taking one.
const PATCH_WORK: usize = 64 * 1024;

/// The rows of the tallest band.
const fn tallest<I: Isa>() -> usize {
    match I::VECTORS {
        32.. => 8,
        8.. => 4,
        _ => 2,
    }
}

/// The quads whose products fit a 16-bit sum, a power of two.
const fn quads_per_carry(spec: &Spec) -> usize {
    let largest_pair = 2 * spec.max_code() as usize * 127;
    let fitting = i16::MAX as usize / largest_pair;
    assert!(fitting > 0 || narrow_offset(spec).is_none(), "a pair of products must fit 16 bits");
    if fitting == 0 { 1 } else { 1 << fitting.ilog2() }
}

const fn term<I: Isa>(spec: &Spec) -> Term {
    match (narrow_offset(spec), spec.minimum) {
        (Some(0), true) => Term::Minimum,
        (Some(offset), false) => Term::Offset(offset),
        (None, false) => Term::Offset(I::WIDE_BIAS),
        (_, true) => panic!("a format with a minimum must have plain unsigned codes"),
    }
}

/// Where the kernel gets its weights, two tiles at a time.
pub trait Weights: Sync {
    type Format: Described;

    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];

    /// The tiles from `first` on, which may be built in `scratch`. Past the end any tile will do.
    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2];

    /// How many bytes beyond a tile's codes and headers those of the next pair lie.
    fn ahead(&self) -> (usize, usize) {
        (0, 0)
    }
}

impl<C: Described> Weights for Stored<'_, Tiles, C> {
    type Format = C;

    fn extent(&self) -> [usize; 2] {
        [self.matrix.rows, self.matrix.cols]
    }

    fn pair<'a>(&'a self, first: usize, _: &'a mut Vec<Vector>) -> [Tile<'a>; 2] {
        [first, first + 1]
            .map(|index| self.matrix.tile(self.bytes, index.min(self.matrix.count() - 1)))
    }

    fn ahead(&self) -> (usize, usize) {
        let (codes, headers) = self.matrix.tile_bytes();
        (2 * codes, 2 * headers)
    }
}

/// Writes `input · weightsᵀ` to `out`. No dimension is zero.
pub fn product<I: Isa, W: Weights>(isa: I, weights: &W, input: &[f32], out: &mut [f32]) {
    let ([outputs, inputs], tallest) = (weights.extent(), tallest::<I>());
    let term = const { term::<I>(&W::Format::SPEC) };
    let steps = activations::quantize(isa, input, inputs, tallest, W::Format::SPEC.group, term);

    let rows = input.len() / inputs;
    let passes = size_of_val(&steps[..]).div_ceil(PASS_BYTES);
    let patch_rows = rows.div_ceil(passes).next_multiple_of(tallest);
    let patch_cols = (PATCH_WORK / (rows * inputs)).max(1).next_multiple_of(2 * LANES);
    let threads = threads_for(out.len().saturating_mul(inputs));
    let ahead = weights.ahead();
    for_each_patch(
        out,
        outputs,
        [patch_rows, patch_cols],
        threads,
        Vec::new,
        |scratch, mut patch| {
            for first in patch.cols().step_by(2 * LANES) {
                let tiles = weights.pair(first / LANES, scratch);
                let mut job = Job {
                    tiles,
                    first,
                    steps: &steps,
                    steps_per_row: inputs.div_ceil(STEP),
                    ahead,
                };
                for band in Band::over(patch.rows(), tallest) {
                    job.band::<I, W::Format>(isa, band, &mut patch);
                    // Later bands find their weights in the cache, and ask only for those.
                    job.ahead = (0, 0);
                }
            }
        },
    );
}

/// A pair of tiles, and the activations that they meet.
struct Job<'a> {
    tiles: [Tile<'a>; 2],
    /// The pair's first output.
    first: usize,
    steps: &'a [Step],
    steps_per_row: usize,
    ahead: (usize, usize),
}

impl Job<'_> {
    fn band<I: Isa, C: Described>(&self, isa: I, band: Band, out: &mut Patch<'_, f32>) {
        match band.height {
            1 if const { I::VECTORS >= 8 } => self.pair::<I, C, 1, 2>(isa, band, out),
            2 if const { I::VECTORS >= 32 } => self.pair::<I, C, 2, 2>(isa, band, out),
            4 if const { I::VECTORS >= 32 } => self.pair::<I, C, 4, 2>(isa, band, out),
            // Two tiles halve the loads of activations. Their totals leave the registers, which
            // only pays if they are touched once a step.
            8 if const { I::VECTORS >= 32 && C::SPEC.group == STEP } => {
                self.pair::<I, C, 8, 2>(isa, band, out)
            }
            8 if const { I::VECTORS >= 32 && C::SPEC.group < STEP } => {
                self.pair::<I, C, 8, 1>(isa, band, out)
            }
            1 if const { I::VECTORS < 8 } => self.pair::<I, C, 1, 1>(isa, band, out),
            2 if const { I::VECTORS < 32 } => self.pair::<I, C, 2, 1>(isa, band, out),
            4 if const { I::VECTORS < 32 && I::VECTORS >= 8 } => {
                self.pair::<I, C, 4, 1>(isa, band, out)
            }
            height => unreachable!("no band has {height} rows"),
        }
    }

    fn pair<I: Isa, C: Described, const ROWS: usize, const WIDTH: usize>(
        &self,
        isa: I,
        band: Band,
        out: &mut Patch<'_, f32>,
    ) {
        let input = band.of::<_, ROWS>(self.steps, self.steps_per_row);
        let firsts = (self.first..out.cols().end).step_by(WIDTH * LANES);
        for (first, &tiles) in firsts.zip(self.tiles.as_chunks().0) {
            let mut sums = [[[0.0; LANES]; WIDTH]; ROWS];
            isa.run(
                #[inline(always)]
                || multiply::<I, C, ROWS, WIDTH>(isa, tiles, input, self.ahead, &mut sums),
            );
            let offset = first - out.cols().start;
            for (row, sums) in (band.first..).zip(&sums[..band.rows]) {
                let (out, sums) = (&mut out.row_mut(row)[offset..], sums.as_flattened());
                match out.get_mut(..sums.len()) {
                    Some(whole) => whole.copy_from_slice(sums),
                    None => out.copy_from_slice(&sums[..out.len()]),
                }
            }
        }
    }
}

/// The product of `ROWS` rows with `WIDTH` tiles. Each output sees the same operations in the same
/// order whatever the two are, so a row's result does not depend on its neighbours.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply<I: Isa, C: Described, const ROWS: usize, const WIDTH: usize>(
    isa: I,
    tiles: [Tile<'_>; WIDTH],
    input: &[[Step; ROWS]],
    ahead: (usize, usize),
    out: &mut [[[f32; LANES]; WIDTH]; ROWS],
) {
    let narrow = const { narrow_offset(&C::SPEC).is_some() };
    let term = const { term::<I>(&C::SPEC) };
    let group_quads = const { QUADS * C::SPEC.group / STEP };
    let carry_quads = const { quads_per_carry(&C::SPEC) }.min(group_quads);

    let zero = isa.splat_int(0);
    let mut totals = [[isa.splat(0.0); WIDTH]; ROWS];
    for (index, input) in input.iter().enumerate() {
        let mut steps = [StepOf::<C>::new(&tiles[0], index); WIDTH];
        for t in 0..WIDTH {
            steps[t] = StepOf::new(&tiles[t], index);
            steps[t].prefetch(isa, ahead);
        }
        let mut sums = [[isa.start_sum(zero); WIDTH]; ROWS];
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            let group = quad / group_quads;
            let mut weights = [zero; WIDTH];
            for t in 0..WIDTH {
                weights[t] = match narrow {
                    true => steps[t].codes(isa, quad),
                    false => steps[t].wide_levels(isa, quad, I::WIDE_BIAS),
                };
            }
            for r in 0..ROWS {
                if quad.is_multiple_of(group_quads) {
                    let initial = if matches!(term, Term::Offset(1..)) { input[r].terms[group] } else { 0 };
                    sums[r] = [isa.start_sum(isa.splat_int(initial)); WIDTH];
                }
                let four = isa.splat_int(input[r].quads[quad]);
                for t in 0..WIDTH {
                    sums[r][t] = match narrow {
                        true => isa.dot(sums[r][t], weights[t], four),
                        false => isa.dot_wide(sums[r][t], weights[t], four),
                    };
                    if narrow && I::NARROW_SUMS && (quad + 1).is_multiple_of(carry_quads) {
                        sums[r][t] = isa.carry(sums[r][t]);
                    }
                }
            }
            if (quad + 1).is_multiple_of(group_quads) {
                for t in 0..WIDTH {
                    let scale = steps[t].scale(isa, group);
                    for r in 0..ROWS {
                        let sum = isa.to_float(isa.finish_sum(sums[r][t]));
                        let scale = isa.mul(scale, isa.splat(input[r].scale));
                        totals[r][t] = isa.mul_add(sum, scale, totals[r][t]);
                    }
                    if C::SPEC.minimum {
                        let minimum = steps[t].minimum(isa, group);
                        for r in 0..ROWS {
                            let sum = isa.splat(f32::from_bits(input[r].terms[group]));
                            totals[r][t] = isa.mul_add(minimum, sum, totals[r][t]);
                        }
                    }
                }
            }
        });
    }
    for r in 0..ROWS {
        for t in 0..WIDTH {
            out[r][t] = isa.store(totals[r][t]);
        }
    }
}
