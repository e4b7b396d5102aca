//! How the planes of a cube share out its part of a product on matrix units.

use burn_quant_kernels::format::{LANES, STEP};

use super::activations::{BAND, MOST_SPLITS, ROUND};
use super::mma::PLANE;
use super::tiling::Tiling;

/// The outputs of two tiles, which one 16-byte load of each lane covers.
pub const PAIR: usize = 2 * LANES;

/// Planes either split the inputs, or lie side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Patch {
    /// The pairs of tiles and the bands of rows that a plane takes.
    pub pairs: usize,
    pub bands: usize,
    /// The steps whose loads it issues together.
    pub round: usize,
    /// The planes along the inputs, the rows and the outputs.
    pub splits: usize,
    pub down: usize,
    pub across: usize,
}

impl Patch {
    /// The largest patch that leaves work for most of a device's `processors`.
    pub fn choose(
        tiling: Tiling,
        rows: usize,
        [outputs, inputs]: [usize; 2],
        processors: usize,
    ) -> Self {
        let fills = |patch: &Self| {
            4 * patch.cubes(rows, outputs).iter().product::<usize>() >= 3 * processors
        };
        let bands = rows.div_ceil(BAND).next_power_of_two().clamp(2, 4);
        // The most planes leave each unit 128 registers.
        let splits = if bands == 2 && !tiling.gathers() { MOST_SPLITS } else { MOST_SPLITS / 2 };
        let narrow = Self { pairs: 1, bands, round: ROUND, splits, down: 1, across: 1 };
        // One band leaves registers for a long round, which halves the work on addresses.
        let long = Self { bands: 1, round: 2 * ROUND, splits: MOST_SPLITS / 2, ..narrow };
        // A second pair halves the loads of activations, if its numbers and codes find room.
        let pairs = if tiling.numbers() <= 2 && !tiling.gathers() { 2 } else { 1 };
        let square = Self { pairs, splits: 1, down: 4, across: 2, ..narrow };
        let wide = Self { pairs, splits: MOST_SPLITS / 2, ..narrow };
        match rows {
            ..=BAND if inputs.div_ceil(STEP) >= long.round => long,
            _ if 2 * rows > square.rows() && fills(&square) => square,
            _ if pairs > 1 && tiling.vectors() == 1 && fills(&wide) => wide,
            _ => narrow,
        }
    }

    pub fn units(self) -> usize {
        PLANE * self.splits * self.down * self.across
    }

    pub fn rows(self) -> usize {
        BAND * self.bands * self.down
    }

    pub fn outputs(self) -> usize {
        PAIR * self.pairs * self.across
    }

    /// Along the rows and along the outputs.
    pub fn cubes(self, rows: usize, outputs: usize) -> [usize; 2] {
        [rows.div_ceil(self.rows()), outputs.div_ceil(self.outputs())]
    }
}
