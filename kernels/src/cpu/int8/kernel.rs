//! The integer kernel: takes weights two tiles at a time, and picks how they meet the rows.

use core::ops::Range;

use bytemuck::Zeroable;

use super::activations::{Rounded, Rounding};
use super::outliers::{self, Columns, Outlier};
use super::plan::term;
use super::stream::{FinishBand, Job, Run};
use super::{Finish, Pair, Scratch, Weights};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::known::{Known, with_spec};
use crate::cpu::unpack::narrow_offset;
use crate::format::{Described, LANES, STEP, Spec, Tile};

/// The bands from which a panel saves more unpacking than its stores and loads cost.
const PANEL_BANDS: usize = 3;

/// The pairs of tiles on which the columns are measured.
const SAMPLED_PAIRS: usize = 4;

/// The rows of the tallest band.
pub const fn tallest<I: Isa>() -> usize {
    match I::VECTORS {
        32.. => 8,
        8.. => 4,
        _ => 2,
    }
}

/// Multiplies some rows, and writes the outputs of each.
type ByPanel<D> = fn(&Job<'_>, D, Range<usize>, &mut Vec<Vector>, &mut [Pair]);
type AddOutliers<I> = fn(I, &[Tile<'_>; 2], &[Outlier], &mut Pair);

/// The blocks of a weight in any format.
pub trait IntegerKernel: Sync {
    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];
    fn rounding(&self) -> Rounding;
    /// Where it wants each input, unless that is in its own place.
    fn order(&self) -> Option<&[u32]>;
    /// Measures them on a sample of the outputs.
    fn columns(&self) -> Columns;
    /// Multiplies `rows` by the two tiles from `tile` on.
    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    );
}

/// Weights with the loops that multiply them. Only those are compiled for each format.
struct Kernel<'a, D: Dots> {
    dots: D,
    weights: Box<dyn Weights + 'a>,
    spec: &'static Spec,
    /// Without it, a panel takes every row.
    stream: Option<fn(&Job<'_>, D, Run, FinishBand<'_>)>,
    by_panel: Option<ByPanel<D>>,
    #[cfg(target_arch = "x86_64")]
    by_amx: Option<super::amx::ByAmx>,
    add_outliers: AddOutliers<D::Isa>,
}

const fn is_wide(spec: &Spec) -> bool {
    narrow_offset(spec).is_none() && !spec.minimum
}

/// The kernel for weights whose tiles are in the format `C`.
pub fn kernel<'a, D: Dots, C: Described>(
    dots: D,
    weights: Box<dyn Weights + 'a>,
) -> Box<dyn IntegerKernel + 'a> {
    // Levels of eight bits are where a set without 16-bit sums gains most.
    if const { C::COMMON || is_wide(&C::SPEC) && !D::NARROW_SUMS } {
        Box::new(Kernel::new::<C>(dots, weights))
    } else {
        Box::new(Kernel::new::<C>(dots.shared(), weights))
    }
}

fn add_outliers<I: Isa, C: Described>(
    isa: I,
    tiles: &[Tile<'_>; 2],
    all: &[Outlier],
    sums: &mut Pair,
) {
    with_spec!(I, Known::<C>::SPEC, spec => outliers::add(isa, spec, tiles, all, sums));
}

impl<'a, D: Dots> Kernel<'a, D> {
    /// The conditions are constants, so that only the loops that can run are compiled.
    fn new<C: Described>(dots: D, weights: Box<dyn Weights + 'a>) -> Self {
        let mut kernel = Self {
            dots,
            weights,
            spec: const { &C::SPEC },
            stream: None,
            by_panel: None,
            #[cfg(target_arch = "x86_64")]
            by_amx: None,
            add_outliers: add_outliers::<D::Isa, C>,
        };
        if const { D::Isa::ONE_COPY } {
            kernel.by_panel = Some(super::any_format::multiply_rows::<D>);
            return kernel;
        }
        kernel.stream = Some(|job, dots, run, finish| job.stream::<D, C>(dots, run, finish));
        // Tall bands unpack seldom enough as it is, and bytes need no unpacking.
        if const { C::SPEC.bits < 8 && D::Isa::VECTORS < 8 } {
            kernel.by_panel =
                Some(|job, dots, rows, panel, out| job.by_panel::<D, C, 2>(dots, rows, panel, out));
        } else if const { C::SPEC.bits < 8 && D::Isa::VECTORS < 32 } {
            kernel.by_panel =
                Some(|job, dots, rows, panel, out| job.by_panel::<D, C, 4>(dots, rows, panel, out));
        }
        #[cfg(target_arch = "x86_64")]
        if const { C::SPEC.group == STEP && D::Isa::VECTORS >= 32 } {
            kernel.by_amx =
                Some(|job, amx, stacks, panel, outs| job.by_amx::<C>(amx, stacks, panel, outs));
        }
        kernel
    }
}

impl<D: Dots> IntegerKernel for Kernel<'_, D> {
    fn extent(&self) -> [usize; 2] {
        self.weights.extent()
    }

    fn rounding(&self) -> Rounding {
        let group = self.spec.group;
        let spec =
            if D::Isa::ONE_COPY { &super::any_format::unpacked(self.spec) } else { self.spec };
        Rounding {
            group,
            term: term::<D>(spec),
            tallest: tallest::<D::Isa>(),
            stacked: group == STEP && self.dots.has_matrix_unit(),
        }
    }

    fn order(&self) -> Option<&[u32]> {
        self.weights.order()
    }

    fn columns(&self) -> Columns {
        measure_columns(self.dots.isa(), &*self.weights, self.add_outliers)
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        let steps_per_row = self.extent()[1].div_ceil(STEP);
        if rows.len() == 1
            && input.outliers.of(rows.start).is_empty()
            && let input = &input.steps[rows.start * steps_per_row..][..steps_per_row]
            && let Some(sums) = self.weights.times_row(tile, input)
        {
            return finish(&mut [sums]);
        }
        let (tiles, ahead) = (self.weights.pair(tile, &mut scratch.tiles), self.weights.ahead());
        let job = Job { tiles, spec: self.spec, steps: &input.steps, steps_per_row, ahead };
        let mut finish = |first: usize, sums: &mut [Pair]| {
            for (row, sums) in (first..).zip(&mut *sums).take_while(|_| !input.outliers.is_empty())
            {
                if let outliers @ [_, ..] = input.outliers.of(row) {
                    (self.add_outliers)(self.dots.isa(), &tiles, outliers, sums);
                }
            }
            finish(sums);
        };
        let (tallest, mut first) = (tallest::<D::Isa>(), rows.start);
        #[cfg(target_arch = "x86_64")]
        if let Some(by_amx) = self.by_amx
            && let count @ 1.. = super::stacks::count(rows.len())
            && let Some(amx) = self.dots.amx()
        {
            use crate::cpu::isa::STACK;
            first = rows.end.min(first + count * STACK);
            let sums = pairs(&mut scratch.sums, count * STACK);
            let stacks = &input.stacks[rows.start / STACK * steps_per_row..];
            by_amx(&job, amx, stacks, &mut scratch.panel, sums.as_chunks_mut().0);
            finish(rows.start, &mut sums[..first - rows.start]);
            if first == rows.end {
                return;
            }
        }
        if let Some(by_panel) = self.by_panel
            && (self.stream.is_none() || rows.len() / tallest >= PANEL_BANDS)
        {
            first = rows.end - self.stream.map_or(0, |_| rows.len() % tallest);
            let sums = pairs(&mut scratch.sums, first - rows.start);
            by_panel(&job, self.dots, rows.start..first, &mut scratch.panel, sums);
            finish(rows.start, sums);
        }
        let Some(stream) = self.stream else { return };
        let (all, whole) = (rows.len().div_ceil(tallest), (rows.end - first) / tallest);
        for (before, count) in [(0, whole), (whole, usize::from(!rows.end.is_multiple_of(tallest)))]
        {
            if count > 0 {
                let first = Band::at(first + before * tallest, rows.end, tallest);
                stream(&job, self.dots, Run { first, count, before, all }, &mut finish);
            }
        }
    }
}

/// A column is the product with an outlier of one.
fn measure_columns<I: Isa>(isa: I, weights: &dyn Weights, add: AddOutliers<I>) -> Columns {
    let [outputs, inputs] = weights.extent();
    let (mut squares, mut scratch) = (vec![0.0; inputs], Vec::new());
    let spacing = outputs.div_ceil(SAMPLED_PAIRS).max(1).next_multiple_of(2 * LANES);
    for first in (0..outputs).step_by(spacing) {
        let tiles = weights.pair(first / LANES, &mut scratch);
        for (col, square) in squares.iter_mut().enumerate() {
            let mut column = Pair::zeroed();
            add(isa, &tiles, &[Outlier { col, value: 1.0 }], &mut column);
            let column = bytemuck::cast_slice::<_, f32>(&column).iter().take(outputs - first);
            *square += column.map(|&weight| f64::from(weight).powi(2)).sum::<f64>();
        }
    }
    Columns::new(squares, weights.order())
}

fn pairs(scratch: &mut Vec<Pair>, len: usize) -> &mut [Pair] {
    scratch.resize(scratch.len().max(len), Pair::zeroed());
    &mut scratch[..len]
}
