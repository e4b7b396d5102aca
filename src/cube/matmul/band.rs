//! What the few-row kernels share: a cube takes sixteen outputs of a band of rows.

use burn_quant_kernels::format::LANES;
use cubecl::prelude::*;

use super::grid::Grid;
use crate::cube::launch::UNITS;

/// Four outputs, or four activations.
pub type Four<T> = Vector<T, Const<4>>;

pub type Two<T> = Vector<T, Const<2>>;

/// The units that share an output.
pub const SLICES: usize = UNITS / 4;

/// The rows that a pass over the weight serves in floats, unless there is only one. Two would make some formats spill.
pub const FLOAT_BAND: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BandOptions {
    /// The input rows that a cube takes.
    pub rows: usize,
    /// Whether planes may exchange values.
    pub planes: bool,
    /// Whether the rows start after the buffer's first. Finding them takes registers that some formats lack.
    pub sliced: bool,
}

/// The size of a product.
#[derive(CubeType, CubeLaunch)]
pub struct Extent {
    pub rows: usize,
    pub outputs: usize,
    /// The values from one input row to the next.
    pub pitch: usize,
}

/// Adds up the units' totals and writes the cube's outputs.
#[cube]
pub fn reduce<F: Float>(
    totals: &Array<Four<f32>>,
    out: &mut [F],
    extent: &Extent,
    grid: &Grid,
    #[comptime] options: BandOptions,
) {
    let rows = comptime!(options.rows);
    let mut partial = Shared::<[f32]>::new_slice(comptime!(SLICES * LANES * rows));
    let unit = usize::cast_from(UNIT_POS);
    // The units whose totals are added before they reach shared memory.
    let mut span = 4usize;
    if comptime!(options.planes) {
        span = usize::cast_from(PLANE_DIM);
    }
    #[unroll]
    for row in 0..rows {
        #[unroll]
        for lane in 0..4usize {
            let mut total = totals[row].extract(lane);
            if comptime!(options.planes) {
                let mut distance = 4u32;
                while distance < PLANE_DIM {
                    total += plane_shuffle_xor(total, distance);
                    distance *= 2;
                }
            }
            if unit % span < 4 {
                partial[(unit / span * rows + row) * LANES + unit % 4 * 4 + lane] = total;
            }
        }
    }
    sync_cube();

    let (row, output) = (grid.down() * rows + unit / LANES, grid.across() * LANES + unit % LANES);
    if unit < comptime!(rows * LANES) && row < extent.rows && output < extent.outputs {
        let mut total = 0f32;
        for part in 0..UNITS / span {
            total += partial[part * comptime!(rows * LANES) + unit];
        }
        out[row * extent.outputs + output] = F::cast_from(total);
    }
}

#[cube]
pub fn zeroed<N: Numeric>(#[comptime] len: usize) -> Array<Four<N>> {
    let mut array = Array::<Four<N>>::new(len);
    #[unroll]
    for index in 0..len {
        array[index] = Four::new(N::from_int(0));
    }
    array
}
