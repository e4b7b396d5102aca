//! The integer kernel: streams tiles past a band of quantized activations.

use super::activations::{Rounding, Step, Term};
use super::{Multiplier, Pair};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::unpack::{QUADS, StepOf, Stored, narrow_offset, unroll};
use crate::format::{Described, STEP, Spec, Tile, Tiles};

/// The steps summed before the sum joins the output, which keeps rounding errors from piling up.
const SPAN: usize = 64;

/// The rows of the tallest band.
pub const fn tallest<I: Isa>() -> usize {
    match I::VECTORS {
        32.. => 8,
        8.. => 4,
        _ => 2,
    }
}

/// The quads whose products fit a 16-bit sum, a power of two.
const fn quads_per_carry(spec: &Spec) -> usize {
    let (low, high) = spec.level_range();
    let largest_pair = 2 * (high - low) as usize * 127;
    let fitting = i16::MAX as usize / largest_pair;
    assert!(fitting > 0 || narrow_offset(spec).is_none(), "a pair of products must fit 16 bits");
    if fitting == 0 { 1 } else { 1 << fitting.ilog2() }
}

const fn term<D: Dots>(spec: &Spec) -> Term {
    match (narrow_offset(spec), spec.minimum) {
        (Some(0), true) => Term::Minimum,
        (Some(offset), false) => Term::Offset(offset),
        (None, false) => Term::Offset(D::WIDE_BIAS),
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

/// Weights with the instruction set that multiplies them.
pub struct Kernel<D, W>(pub D, pub W);

impl<D: Dots, W: Weights> Multiplier for Kernel<D, W> {
    fn extent(&self) -> [usize; 2] {
        self.1.extent()
    }

    fn rounding(&self) -> Rounding {
        Rounding { group: W::Format::SPEC.group, term: const { term::<D>(&W::Format::SPEC) } }
    }

    fn multiply(
        &self,
        tile: usize,
        steps: &[Step],
        rows: core::ops::Range<usize>,
        scratch: &mut Vec<Vector>,
        out: &mut [Pair],
    ) {
        let (tiles, steps_per_row) = (self.1.pair(tile, scratch), self.extent()[1].div_ceil(STEP));
        let mut job = Job { tiles, steps, steps_per_row, ahead: self.1.ahead() };
        for band in Band::over(rows.clone(), tallest::<D::Isa>()) {
            job.band::<D, W::Format>(self.0, band, &mut out[band.first - rows.start..]);
            // Later bands find their weights in the cache, and ask only for those.
            job.ahead = (0, 0);
        }
    }
}

/// A pair of tiles, and the activations that they meet.
struct Job<'a> {
    tiles: [Tile<'a>; 2],
    steps: &'a [Step],
    steps_per_row: usize,
    ahead: (usize, usize),
}

impl Job<'_> {
    fn band<D: Dots, C: Described>(&self, dots: D, band: Band, out: &mut [Pair]) {
        // The guards are constants, so that only the shapes of this set and format are compiled.
        match band.height {
            1 if const { D::Isa::VECTORS >= 8 } => self.pair::<D, C, 1, 2>(dots, band, out),
            2 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 2, 2>(dots, band, out),
            4 if const { D::Isa::VECTORS >= 32 } => self.pair::<D, C, 4, 2>(dots, band, out),
            // Two tiles halve the loads of activations. Their totals leave the registers, which
            // only pays if they are touched once a step.
            8 if const { D::Isa::VECTORS >= 32 && C::SPEC.group == STEP } => {
                self.pair::<D, C, 8, 2>(dots, band, out)
            }
            8 if const { D::Isa::VECTORS >= 32 && C::SPEC.group < STEP } => {
                self.pair::<D, C, 8, 1>(dots, band, out)
            }
            1 if const { D::Isa::VECTORS < 8 } => self.pair::<D, C, 1, 1>(dots, band, out),
            2 if const { D::Isa::VECTORS < 32 } => self.pair::<D, C, 2, 1>(dots, band, out),
            4 if const { D::Isa::VECTORS < 32 && D::Isa::VECTORS >= 8 } => {
                self.pair::<D, C, 4, 1>(dots, band, out)
            }
            height => unreachable!("no band has {height} rows"),
        }
    }

    fn pair<D: Dots, C: Described, const ROWS: usize, const WIDTH: usize>(
        &self,
        dots: D,
        band: Band,
        out: &mut [Pair],
    ) {
        let input = band.of::<_, ROWS>(self.steps, self.steps_per_row);
        let out = out.first_chunk_mut::<ROWS>().expect("there is room for whole bands");
        for (index, &tiles) in self.tiles.as_chunks().0.iter().enumerate() {
            dots.run_dots(
                #[inline(always)]
                || {
                    let isa = dots.isa();
                    for (span, input) in input.chunks(SPAN).enumerate() {
                        let totals = multiply::<D, C, ROWS, WIDTH>(
                            dots,
                            tiles,
                            span * SPAN,
                            input,
                            self.ahead,
                        );
                        for (out, totals) in out.iter_mut().zip(totals) {
                            for (out, total) in out[index * WIDTH..].iter_mut().zip(totals) {
                                out.0 = isa.store(if span == 0 {
                                    total
                                } else {
                                    isa.mul_add(total, isa.splat(1.0), isa.load(&out.0))
                                });
                            }
                        }
                    }
                },
            );
        }
    }
}

/// The product of `ROWS` rows with `WIDTH` tiles. Each output sees the same operations in the same
/// order whatever the two are, so a row's result does not depend on its neighbours.
#[inline(always)]
#[allow(clippy::needless_range_loop)]
fn multiply<D: Dots, C: Described, const ROWS: usize, const WIDTH: usize>(
    dots: D,
    tiles: [Tile<'_>; WIDTH],
    first_step: usize,
    input: &[[Step; ROWS]],
    ahead: (usize, usize),
) -> [[<D::Isa as Isa>::Float; WIDTH]; ROWS] {
    let isa = dots.isa();
    let (offset, term) = const { (narrow_offset(&C::SPEC), term::<D>(&C::SPEC)) };
    let narrow = offset.is_some();
    let group_quads = const { QUADS * C::SPEC.group / STEP };
    let carry_quads = const { quads_per_carry(&C::SPEC) }.min(group_quads);

    let zero = isa.splat_int(0);
    let mut totals = [[isa.splat(0.0); WIDTH]; ROWS];
    for (index, input) in (first_step..).zip(input) {
        let mut steps = [StepOf::<C>::new(&tiles[0], index); WIDTH];
        for t in 0..WIDTH {
            steps[t] = StepOf::new(&tiles[t], index);
            steps[t].prefetch(isa, ahead);
        }
        let mut sums = [[dots.start_sum(zero); WIDTH]; ROWS];
        unroll!(quad in [0, 1, 2, 3, 4, 5, 6, 7] {
            let group = quad / group_quads;
            let mut weights = [zero; WIDTH];
            for t in 0..WIDTH {
                weights[t] = steps[t].levels(isa, quad, offset.unwrap_or(D::WIDE_BIAS));
            }
            for r in 0..ROWS {
                if quad.is_multiple_of(group_quads) {
                    let initial = if matches!(term, Term::Offset(1..)) { input[r].terms[group] } else { 0 };
                    sums[r] = [dots.start_sum(isa.splat_int(initial)); WIDTH];
                }
                let four = isa.splat_int(input[r].quads[quad]);
                for t in 0..WIDTH {
                    sums[r][t] = match narrow {
                        true => dots.dot(sums[r][t], weights[t], four),
                        false => dots.dot_wide(sums[r][t], weights[t], four),
                    };
                    if narrow && D::NARROW_SUMS && (quad + 1).is_multiple_of(carry_quads) {
                        sums[r][t] = dots.carry(sums[r][t]);
                    }
                }
            }
            if (quad + 1).is_multiple_of(group_quads) {
                for t in 0..WIDTH {
                    let scale = steps[t].scale(isa, group);
                    for r in 0..ROWS {
                        let sum = isa.to_float(dots.finish_sum(sums[r][t]));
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
    totals
}
