//! The product of many rows in plain arithmetic, so that any device can test how squares are decoded.

use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::cooperative::{Cooperative, PITCH, stage};
use super::octets::level_table;
use super::square::{OCTETS, SIDE, Spacing};
use super::twins::{Twins, twin_of, values_of};
use crate::cube::launch::{buffer, cube_dim, cubes_for, empty};
use crate::cube::matmul::band::{Extent, Four, Two, zeroed};
use crate::cube::matmul::grid::Grid;
use crate::cube::matmul::tiled::output::write;
use crate::cube::matmul::tiled::weight::Weight;

/// The rows of a cube. A unit takes two, and four outputs.
pub const ROWS: usize = 16;

#[cube(launch_unchecked)]
fn round<F: Float>(
    input: &[Two<F>],
    out: &mut [u32],
    count: usize,
    #[comptime] twins: Twins,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < count {
        out[ABSOLUTE_POS] = twin_of(Two::cast_from(input[ABSOLUTE_POS]), twins);
    }
}

/// Burn's cast needs a device that has the type.
pub fn rounded(input: CubeTensor, twins: Twins) -> CubeTensor {
    let out = empty(&input, input.meta.shape().clone(), twins.float.dtype());
    let (client, count) = (&input.client, input.meta.num_elements() / 2);
    let (cubes, dtype) = (cubes_for(client, count), dtype_to_storage_type(input.dtype));
    let (input, twins_out) = (buffer(&input), buffer(&out));
    // SAFETY: both tensors have `count` twins.
    unsafe {
        round::launch_unchecked(client, cubes, cube_dim(), input, twins_out, count, twins, dtype)
    };
    out
}

#[cube]
fn value(octet: Four<u32>, at: usize, #[comptime] twins: Twins) -> f32 {
    let twin = octet.extract_dynamic(at % 8 / 2) >> u32::cast_from(at % 2 * 16);
    values_of(twin, twins).extract(0usize)
}

/// It takes what the cooperative kernel does.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn by_emulation<F: Float, S: Float>(
    weight: &Weight<S>,
    input: &[Four<u32>],
    out: &mut [Four<F>],
    extent: Extent,
    grid: Grid,
    #[comptime] spacing: Spacing,
    #[comptime] transposed: bool,
    #[comptime] twins: Twins,
    #[define(F)] _dtype: ElemType,
    #[define(S)] _half: ElemType,
) {
    let unit = usize::cast_from(UNIT_POS);
    let (first_row, first_output) = (unit / 32 * 2, unit % 32 * 4);
    let mut shared = Shared::new_slice(comptime!((Cooperative::OUTPUTS + ROWS) * PITCH));
    let table = level_table(comptime!(weight.tiling), comptime!(weight.abilities), twins);
    let mut totals = zeroed::<f32>(2usize);
    for at in 0..extent.pitch / SIDE {
        stage(
            weight,
            input,
            &table,
            &mut shared,
            &extent,
            &grid,
            at,
            ROWS,
            spacing,
            transposed,
            twins,
        );
        for input in 0..SIDE {
            let mut weights = Four::<f32>::empty();
            #[unroll]
            for lane in 0..4usize {
                let output = first_output % SIDE + lane;
                let row = if transposed { input } else { output };
                let column = if transposed { output } else { input };
                let mut octet = column / 8;
                if comptime!(spacing == Spacing::Swizzled) {
                    octet ^= row % OCTETS;
                }
                let start = (first_output / SIDE * SIDE + row) * comptime!(spacing.pitch());
                weights.insert(lane, value(shared[start + octet], column, twins));
            }
            #[unroll]
            for row in 0..2usize {
                let octet = shared[(Cooperative::OUTPUTS + first_row + row) * PITCH + input / 8];
                totals[row] += weights * Four::new(value(octet, input, twins));
            }
        }
    }
    #[unroll]
    for row in 0..2usize {
        let output = grid.across() * Cooperative::OUTPUTS + first_output;
        write::<F>(out, &extent, grid.down() * ROWS + first_row + row, output, totals[row]);
    }
}
