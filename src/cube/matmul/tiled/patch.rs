//! How the planes of a cube share out its part of a product on matrix units.

use burn_quant_kernels::format::{LANES, Levels, STEP};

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
    /// The planes along the inputs and the outputs.
    pub splits: usize,
    pub across: usize,
}

impl Patch {
    /// The patch for so much work on each of a device's `processors`. The limits come from an H100.
    pub fn choose(
        tiling: Tiling,
        rows: usize,
        [outputs, inputs]: [usize; 2],
        processors: usize,
    ) -> Self {
        let load = |patch: Self| {
            patch.cubes(rows, outputs).iter().product::<usize>() as f64 / processors as f64
        };
        let bands = rows.div_ceil(BAND).next_power_of_two().min(4);
        // The most planes leave each unit 128 registers.
        let splits = if bands <= 2 && !tiling.gathers() { MOST_SPLITS } else { MOST_SPLITS / 2 };
        let narrow = Self { pairs: 1, bands, round: ROUND, splits, across: 1 };
        if bands == 1 {
            // Tables and minimums take more instructions, and a long round halves the work on addresses.
            let is_costly = tiling.spec.minimum || matches!(tiling.spec.levels, Levels::Table(_));
            let half = Self { splits: MOST_SPLITS / 2, ..narrow };
            if is_costly && inputs.div_ceil(STEP) >= 2 * ROUND {
                return Self { round: 2 * ROUND, ..half };
            }
            return if load(half) >= 1.5 { half } else { narrow };
        }
        // A second pair halves the loads of activations, if its numbers and codes find room.
        let pairs = if tiling.numbers() <= 2 && !tiling.gathers() { 2 } else { 1 };
        // Cubes of four planes are fastest, once a processor has several to run side by side.
        let flat = Self { pairs, splits: 1, across: 4, ..narrow };
        let deep = Self { pairs, splits: 4, ..narrow };
        let wide = Self { pairs, splits: MOST_SPLITS / 2, ..narrow };
        match bands {
            4 if load(flat) >= 3.0 => flat,
            4 if load(deep) >= 1.5 => deep,
            _ if pairs > 1 && tiling.vectors() == 1 && load(wide) >= 0.75 => wide,
            _ => narrow,
        }
    }

    pub fn units(self) -> usize {
        PLANE * self.splits * self.across
    }

    pub fn rows(self) -> usize {
        BAND * self.bands
    }

    pub fn outputs(self) -> usize {
        PAIR * self.pairs * self.across
    }

    /// Along the rows and along the outputs.
    pub fn cubes(self, rows: usize, outputs: usize) -> [usize; 2] {
        [rows.div_ceil(self.rows()), outputs.div_ceil(self.outputs())]
    }
}
