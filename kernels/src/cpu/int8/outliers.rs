//! Keeps in float the activations that are so large that they would spoil the product.
//!
//! A large activation coarsens its 31 neighbours. That is harmless while it makes the outputs as much
//! larger, and ruinous where its weights are tiny, as they are after a norm's gain. So the test
//! weighs each input by its column of the weight.
//!
//! ```text
//! error  = sum over steps of  (the step's scale)² / 12 * (its columns' squares)
//! signal = sum over inputs of input² * (its column's square)
//! if error > tolerance * signal:
//!     limit = the peak that would meet the tolerance even if every step had it
//!     inputs beyond the limit leave their steps, which are rounded again
//! ```

use super::activations::Rounded;
use super::{Pair, Step};
use crate::cpu::bands::Band;
use crate::cpu::isa::{Isa, sum};
use crate::cpu::known::HasSpec;
use crate::cpu::order::arrange;
use crate::cpu::threads::{fresh, threads_for};
use crate::cpu::unpack::TileStep;
use crate::format::{LANES, ROUNDING_ERROR, ROUNDING_TOLERANCE, STEP, Tile};

/// The inputs after which the signal is looked at again. Most rows pass on their first few.
const STRIDE: usize = 8 * LANES;
/// The rows that a thread tests at a time.
const RUN: usize = 64;

#[derive(Clone, Copy)]
pub struct Outlier {
    /// In the weight's order.
    pub col: usize,
    pub value: f32,
}

/// Those of each row. It is empty if no row has any.
#[derive(Default)]
pub struct Outliers {
    all: Vec<Outlier>,
    /// Where each row's start, and then where they end.
    starts: Vec<usize>,
}

impl Outliers {
    #[inline(always)]
    pub fn of(&self, row: usize) -> &[Outlier] {
        self.starts.get(row..row + 2).map_or(&[], |ends| &self.all[ends[0]..ends[1]])
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }
}

/// How much each input of a weight counts in its outputs. The squares add up to one.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Columns {
    /// In the inputs' order.
    norms: Vec<f32>,
    /// The sum of the squares in each step.
    steps: Vec<f32>,
}

impl Columns {
    /// From the sum of the squares of each column, in the weight's order.
    pub fn new(mut squares: Vec<f64>, order: Option<&[u32]>) -> Self {
        if !squares.iter().sum::<f64>().is_normal() {
            squares.fill(1.0);
        }
        let total: f64 = squares.iter().sum();
        let place = |input: usize| order.map_or(input, |order| order[input] as usize);
        let norm = |input| (squares[place(input)] / total).sqrt() as f32;
        let share = |step: &[f64]| (step.iter().sum::<f64>() / total) as f32;
        Self {
            norms: (0..squares.len()).map(norm).collect(),
            steps: squares.chunks(STEP).map(share).collect(),
        }
    }

    /// The magnitude beyond which a row's values stay float, which for most rows is infinite.
    #[inline(always)]
    fn limit<I: Isa>(&self, isa: I, row: &[f32], steps: &[Step], stride: usize) -> f32 {
        let mut squares = 0.0;
        for (index, &share) in self.steps.iter().enumerate() {
            squares += f64::from(steps[index * stride].scale).powi(2) * f64::from(share);
        }
        // The root of the signal that would be enough. In that unit nothing that matters overflows.
        let enough = (squares / f64::from(12.0 * ROUNDING_TOLERANCE)).sqrt() as f32;
        if !enough.is_normal() {
            return f32::INFINITY;
        }
        let (unit, mut signal) = (enough.recip(), 0.0);
        for (values, norms) in row.chunks(STRIDE).zip(self.norms.chunks(STRIDE)) {
            let ((values, last_values), (norms, last_norms)) =
                (values.as_chunks(), norms.as_chunks());
            let mut total = isa.splat(0.0);
            for (values, norms) in values.iter().zip(norms) {
                let term = isa.mul(isa.mul(isa.load(values), isa.load(norms)), isa.splat(unit));
                total = isa.mul_add(term, term, total);
            }
            signal += sum(isa.store(total));
            for (value, norm) in last_values.iter().zip(last_norms) {
                signal += (value * norm * unit).powi(2);
            }
            if signal >= 1.0 {
                return f32::INFINITY;
            }
        }
        enough * (signal * ROUNDING_TOLERANCE / ROUNDING_ERROR).sqrt()
    }
}

/// The same `rows` rows with their outliers apart, if any has some. `row` gives each as floats.
pub fn set_apart<'a, I: Isa>(
    isa: I,
    (rounded, rows): (&Rounded, usize),
    row: &(dyn Fn(usize) -> &'a [f32] + Sync),
    (columns, order): (&Columns, Option<&[u32]>),
) -> Option<Rounded> {
    let (len, tallest) = (columns.steps.len(), rounded.rounding.tallest);
    // Where a row's first step lies, and how far apart its steps are.
    let place = |row: usize| {
        let band = Band::at(row & !(tallest - 1), rows, tallest);
        (band.first * len + row - band.first, band.height)
    };
    let limits =
        fresh::runs(rows, RUN, threads_for(8 * rows * len), |first, limits: &mut [f32]| {
            isa.run(
                #[inline(always)]
                || {
                    for (index, limit) in (first..).zip(limits) {
                        let (start, stride) = place(index);
                        *limit = columns.limit(isa, row(index), &rounded.steps[start..], stride);
                    }
                },
            );
        });
    if limits.iter().all(|limit| limit.is_infinite()) {
        return None;
    }

    let mut out = Rounded::new(rounded.rounding, rounded.steps.clone());
    let (Outliers { all, starts }, steps) = (&mut out.outliers, &mut out.steps);
    let mut arranged = vec![0.0; order.map_or(0, <[u32]>::len)];
    isa.run(
        #[inline(always)]
        || {
            for (index, &limit) in limits.iter().enumerate() {
                starts.push(all.len());
                if limit.is_infinite() {
                    continue;
                }
                let ((start, stride), mut row) = (place(index), row(index));
                if let Some(order) = order {
                    arrange(order, row, &mut arranged);
                    row = &arranged;
                }
                for (at, given) in row.chunks(STEP).enumerate() {
                    let step = &mut steps[start + at * stride];
                    if 127.0 * step.scale <= limit {
                        continue;
                    }
                    let mut values = [0.0; STEP];
                    values[..given.len()].copy_from_slice(given);
                    for (col, value) in (at * STEP..).zip(&mut values) {
                        if value.abs() > limit {
                            all.push(Outlier { col, value: core::mem::take(value) });
                        }
                    }
                    *step = Step::of(isa, &values, rounded.rounding);
                }
            }
            starts.push(all.len());
        },
    );
    Some(out)
}

/// Adds each of a row's outliers, times its column of the tiles, to the row's sums.
#[inline(never)]
pub fn add<I: Isa>(
    isa: I,
    spec: impl HasSpec,
    tiles: &[Tile<'_>; 2],
    outliers: &[Outlier],
    sums: &mut Pair,
) {
    isa.run(
        #[inline(always)]
        || {
            for (tile, sum) in tiles.iter().zip(sums) {
                let mut total = isa.splat(0.0);
                for &Outlier { col, value } in outliers {
                    let (step, group) =
                        (TileStep::of(spec, tile, col / STEP), col % STEP / spec.group);
                    let four = step.levels(isa, col % STEP / 4, 0);
                    let level =
                        isa.shift_right(isa.shift_left(four, 24 - 8 * (col % 4) as u32), 24);
                    let mut weight = isa.mul(isa.to_float(level), step.scale(isa, group));
                    if spec.minimum {
                        // The product is rounded first, so that a zero point gives exactly zero.
                        weight = isa.mul_add(step.minimum(isa, group), isa.splat(-1.0), weight);
                    }
                    total = isa.mul_add(weight, isa.splat(value), total);
                }
                sum.0 = isa.store(isa.add(total, isa.load(&sum.0)));
            }
        },
    );
}
