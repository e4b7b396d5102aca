//! The integer kernel: takes weights two tiles at a time, and picks how they meet the rows.

use bytemuck::Zeroable;

use super::activations::{Rounded, Rounding, Step};
use super::stream::{Job, Run};
use super::sums::term;
use super::{Finish, Multiplier, Pair, Scratch, outliers};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::coarse::Coarse;
use crate::cpu::isa::{Dots, Isa};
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

/// Where the kernel gets its weights, two tiles at a time.
pub trait Weights: Sync {
    type Format: Described;

    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];

    /// The tiles from `first` on, which may be built in `scratch`. Past the end any tile will do.
    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2];

    /// One row's outputs for the same tiles, if it is faster without them. Only for narrow levels.
    fn times_row(&self, _first: usize, _input: &[Step]) -> Option<Pair> {
        None
    }

    /// How many bytes beyond a tile's codes and headers those of the next pair lie.
    fn ahead(&self) -> (usize, usize) {
        (0, 0)
    }

    /// As [`Multiplier::order`].
    fn order(&self) -> Option<&[u32]> {
        None
    }
}

/// Weights with the instruction set that multiplies them.
struct Kernel<D, W> {
    dots: D,
    weights: W,
    outliers: bool,
}

/// With fewer bits, the weights' own error hides that of any activation, and sums fit 16 bits.
/// Only levels with no minimum are adapted.
const fn is_wide(spec: &Spec) -> bool {
    narrow_offset(spec).is_none() && !spec.minimum
}

pub fn kernel<'a, D: Dots, W: Weights + 'a>(
    dots: D,
    weights: W,
    compute: Compute,
) -> Box<dyn Multiplier + 'a> {
    let outliers = const { is_wide(&W::Format::SPEC) } && compute == Compute::AdaptiveInt8;
    if const { D::NARROW_SUMS && is_wide(&W::Format::SPEC) } && outliers {
        return Box::new(Kernel { dots: Coarse(dots), weights, outliers });
    }
    Box::new(Kernel { dots, weights, outliers })
}

impl<D: Dots, W: Weights> Multiplier for Kernel<D, W> {
    fn extent(&self) -> [usize; 2] {
        self.weights.extent()
    }

    fn rounding(&self) -> Rounding {
        let term = const { term::<D>(&W::Format::SPEC) };
        let group = W::Format::SPEC.group;
        let stacked = group == STEP && self.dots.has_matrix_unit();
        Rounding { group, term, coarse: D::COARSE, outliers: self.outliers, stacked }
    }

    fn order(&self) -> Option<&[u32]> {
        self.weights.order()
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: core::ops::Range<usize>,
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
        let tiles = self.weights.pair(tile, &mut scratch.tiles);
        let job = Job { tiles, steps: &input.steps, steps_per_row, ahead: self.weights.ahead() };
        let mut finish = |first: usize, sums: &mut [Pair]| {
            if const { is_wide(&W::Format::SPEC) } && self.outliers {
                outliers::add::<_, W::Format>(
                    self.dots.isa(),
                    &tiles,
                    &input.outliers[first..],
                    sums,
                );
            }
            finish(sums);
        };
        let (tallest, mut first) = (tallest::<D::Isa>(), rows.start);
        #[cfg(target_arch = "x86_64")]
        if const { W::Format::SPEC.group == STEP }
            && let count @ 1.. = super::stacks::count(rows.len())
            && let Some(amx) = self.dots.amx()
        {
            use crate::cpu::isa::STACK;
            first = rows.end.min(first + count * STACK);
            let sums = pairs(&mut scratch.sums, count * STACK);
            let stacks = &input.stacks[rows.start / STACK * steps_per_row..];
            job.by_amx::<W::Format>(amx, stacks, &mut scratch.panel, sums.as_chunks_mut().0);
            finish(rows.start, &mut sums[..first - rows.start]);
            if first == rows.end {
                return;
            }
        }
        // Tall bands unpack seldom enough as it is, and bytes need no unpacking.
        if const { D::Isa::VECTORS < 32 && W::Format::SPEC.bits < 8 }
            && rows.len() / tallest >= PANEL_BANDS
        {
            first = rows.end - rows.len() % tallest;
            let (whole, panel) = (rows.start..first, &mut scratch.panel);
            let sums = pairs(&mut scratch.sums, whole.len());
            if const { D::Isa::VECTORS >= 8 } {
                job.by_panel::<D, W::Format, 4>(self.dots, whole, panel, sums);
            } else {
                job.by_panel::<D, W::Format, 2>(self.dots, whole, panel, sums);
            }
            finish(rows.start, sums);
        }
        let (all, whole) = (rows.len().div_ceil(tallest), (rows.end - first) / tallest);
        for (before, count) in [(0, whole), (whole, usize::from(!rows.end.is_multiple_of(tallest)))]
        {
            if count > 0 {
                let first = Band::at(first + before * tallest, rows.end, tallest);
                job.stream::<D, W::Format>(
                    self.dots,
                    Run { first, count, before, all },
                    &mut finish,
                );
            }
        }
    }
}

fn pairs(scratch: &mut Vec<Pair>, len: usize) -> &mut [Pair] {
    scratch.resize(scratch.len().max(len), Pair::zeroed());
    &mut scratch[..len]
}
