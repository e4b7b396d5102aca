//! The integer kernel: takes weights two tiles at a time, and picks how they meet the rows.

use bytemuck::Zeroable;

use super::activations::{Rounding, Step};
use super::stream::{Job, Turn};
use super::sums::term;
use super::{Finish, Multiplier, Pair, Scratch};
use crate::cpu::bands::Band;
use crate::cpu::float::Vector;
use crate::cpu::isa::coarse::Coarse;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::unpack::{Stored, narrow_offset};
use crate::format::{Compute, Described, STEP, Tile, Tiles};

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
struct Kernel<D, W>(D, W);

pub fn kernel<'a, D: Dots, W: Weights + 'a>(
    dots: D,
    weights: W,
    compute: Compute,
) -> Box<dyn Multiplier + 'a> {
    if const { D::NARROW_SUMS && narrow_offset(&W::Format::SPEC).is_none() }
        && compute == Compute::FastInt8
    {
        return Box::new(Kernel(Coarse(dots), weights));
    }
    Box::new(Kernel(dots, weights))
}

impl<D: Dots, W: Weights> Multiplier for Kernel<D, W> {
    fn extent(&self) -> [usize; 2] {
        self.1.extent()
    }

    fn rounding(&self) -> Rounding {
        let term = const { term::<D>(&W::Format::SPEC) };
        Rounding { group: W::Format::SPEC.group, term, coarse: D::COARSE }
    }

    fn multiply(
        &self,
        tile: usize,
        steps: &[Step],
        rows: core::ops::Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        let (tiles, steps_per_row) =
            (self.1.pair(tile, &mut scratch.tiles), self.extent()[1].div_ceil(STEP));
        let job = Job { tiles, steps, steps_per_row, ahead: self.1.ahead() };
        let (tallest, mut first) = (tallest::<D::Isa>(), rows.start);
        // Tall bands unpack seldom enough as it is, and bytes need no unpacking.
        if const { D::Isa::VECTORS < 32 && W::Format::SPEC.bits < 8 }
            && rows.len() / tallest >= PANEL_BANDS
        {
            first = rows.end - rows.len() % tallest;
            let (whole, panel) = (rows.start..first, &mut scratch.panel);
            scratch.sums.resize(scratch.sums.len().max(whole.len()), Pair::zeroed());
            let sums = &mut scratch.sums[..whole.len()];
            if const { D::Isa::VECTORS >= 8 } {
                job.by_panel::<D, W::Format, 4>(self.0, whole, panel, sums);
            } else {
                job.by_panel::<D, W::Format, 2>(self.0, whole, panel, sums);
            }
            finish(sums);
        }
        scratch.sums.resize(scratch.sums.len().max(tallest), Pair::zeroed());
        let bands = rows.len().div_ceil(tallest);
        for (index, band) in Band::over(first..rows.end, tallest).enumerate() {
            let turn = Turn { band: index, bands };
            job.stream::<D, W::Format>(self.0, band, turn, &mut scratch.sums);
            finish(&mut scratch.sums[..band.rows]);
        }
    }
}
