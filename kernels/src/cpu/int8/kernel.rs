//! The integer kernel: takes weights two tiles at a time, and picks how they meet the rows.

use core::ops::Range;

use bytemuck::Zeroable;

use super::activations::{Rounded, Rounding};
use super::outliers::{self, Outlier};
use super::plan::term;
use super::stream::{FinishBand, Job, Run};
use super::{Finish, Multiplier, Pair, Scratch, Weights};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::coarse::Coarse;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::known::{Known, with_spec};
use crate::cpu::unpack::narrow_offset;
use crate::format::{Compute, Described, STEP, Spec, Tile};

/// The bands from which a panel saves more unpacking than its stores and loads cost.
const PANEL_BANDS: usize = 3;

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
type AddOutliers<I> = fn(I, &[Tile<'_>; 2], &[Outlier], &mut [Pair]);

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
    outliers: Option<AddOutliers<D::Isa>>,
}

/// With fewer bits, the weights' own error hides that of any activation, and sums fit 16 bits.
/// Only levels with no minimum are adapted.
const fn is_wide(spec: &Spec) -> bool {
    narrow_offset(spec).is_none() && !spec.minimum
}

/// The kernel for weights whose tiles are in the format `C`.
pub fn kernel<'a, D: Dots, C: Described>(
    dots: D,
    weights: Box<dyn Weights + 'a>,
    compute: Compute,
) -> Box<dyn Multiplier + 'a> {
    // Levels of eight bits are where a set without 16-bit sums gains most.
    if const { C::COMMON || is_wide(&C::SPEC) && !D::NARROW_SUMS } {
        on::<D, C>(dots, weights, compute)
    } else {
        on::<D::Shared, C>(dots.shared(), weights, compute)
    }
}

fn on<'a, D: Dots, C: Described>(
    dots: D,
    weights: Box<dyn Weights + 'a>,
    compute: Compute,
) -> Box<dyn Multiplier + 'a> {
    let is_adaptive = compute == Compute::AdaptiveInt8;
    if const { D::NARROW_SUMS && is_wide(&C::SPEC) } && is_adaptive {
        return Box::new(Kernel::new::<C>(Coarse(dots), weights, is_adaptive));
    }
    Box::new(Kernel::new::<C>(dots, weights, is_adaptive))
}

fn add_outliers<I: Isa, C: Described>(
    isa: I,
    tiles: &[Tile<'_>; 2],
    all: &[Outlier],
    sums: &mut [Pair],
) {
    with_spec!(I, Known::<C>::SPEC, spec => outliers::add(isa, spec, tiles, all, sums));
}

impl<'a, D: Dots> Kernel<'a, D> {
    /// The conditions are constants, so that only the loops that can run are compiled.
    fn new<C: Described>(dots: D, weights: Box<dyn Weights + 'a>, is_adaptive: bool) -> Self {
        let mut kernel = Self {
            dots,
            weights,
            spec: const { &C::SPEC },
            stream: None,
            by_panel: None,
            #[cfg(target_arch = "x86_64")]
            by_amx: None,
            outliers: None,
        };
        if const { is_wide(&C::SPEC) } && is_adaptive {
            kernel.outliers = Some(add_outliers::<D::Isa, C>);
        }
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

impl<D: Dots> Multiplier for Kernel<'_, D> {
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
            coarse: D::COARSE,
            outliers: self.outliers.is_some(),
            stacked: group == STEP && self.dots.has_matrix_unit(),
        }
    }

    fn order(&self) -> Option<&[u32]> {
        self.weights.order()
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
            && let input = &input.steps[rows.start * steps_per_row..][..steps_per_row]
            && let Some(sums) = self.weights.times_row(tile, input)
        {
            return finish(&mut [sums]);
        }
        let (tiles, ahead) = (self.weights.pair(tile, &mut scratch.tiles), self.weights.ahead());
        let job = Job { tiles, spec: self.spec, steps: &input.steps, steps_per_row, ahead };
        let mut finish = |first: usize, sums: &mut [Pair]| {
            if let Some(add) = self.outliers {
                add(self.dots.isa(), &tiles, &input.outliers[first..], sums);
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

fn pairs(scratch: &mut Vec<Pair>, len: usize) -> &mut [Pair] {
    scratch.resize(scratch.len().max(len), Pair::zeroed());
    &mut scratch[..len]
}
