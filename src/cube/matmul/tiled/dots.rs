//! The product of a few rows by `dp4a`, which is bound by memory.
//!
//! ```text
//! a cube takes one tile and up to four rows
//!     each unit: for every 64th step, and its quarter of the tile
//!         ask for all of the step's codes and numbers
//!         totals[row] += scale * activation scale * (bytes · bytes) - minimum * sum
//!     add up the units' totals
//! ```
//!
//! The loop has no barrier, so one plane's loads are in flight while another multiplies.

use burn_quant_kernels::format::{LANES, STEP};
use cubecl::prelude::*;

use super::activations::{BAND, scale_at, slot_of};
use super::bytes::{byte_table, unpack};
use super::outliers::outlier_products;
use super::weight::Weight;
use crate::cube::matmul::band::{BandOptions, Extent, Four, SLICES, reduce, zeroed};
use crate::cube::matmul::grid::Grid;

#[cube]
fn dot_each(quads: Four<u32>, activations: u32, sums: Four<i32>) -> Four<i32> {
    let (quads, mut result) = (Four::<i32>::reinterpret(quads), Four::<i32>::empty());
    #[unroll]
    for lane in 0..4usize {
        let sum = dp4a(quads.extract(lane), i32::reinterpret(activations), sums.extract(lane));
        result.insert(lane, sum);
    }
    result
}

/// The extent's pitch is the slots of a band.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn by_dots<F: Float, S: Float>(
    weight: &Weight<S>,
    bytes: &[Four<u32>],
    numbers: &[f32],
    outliers: &[u32],
    out: &mut [F],
    extent: Extent,
    grid: Grid,
    #[comptime] options: BandOptions,
    #[define(F)] _dtype: ElemType,
    #[define(S)] _half: ElemType,
) {
    let (tiling, abilities) = (comptime!(weight.tiling), comptime!(weight.abilities));
    let (rows, groups, vectors) =
        (comptime!(options.rows), comptime!(tiling.groups()), comptime!(tiling.vectors()));
    let (unit, steps) = (usize::cast_from(UNIT_POS), weight.matrix.inputs.len.div_ceil(STEP));
    let output = grid.across() * LANES + unit % 4 * 4;
    let first_row = grid.down() * rows;
    let table = byte_table(tiling, abilities);

    let (mut totals, mut step) = (zeroed::<f32>(rows), unit / 4);
    while step < steps {
        let codes = weight.codes_of_step(output, step);
        let place = first_row / BAND * extent.pitch + slot_of(step, steps);
        let mut sums = zeroed::<i32>(comptime!(rows * groups));
        #[unroll]
        for quad in 0..4usize {
            let (low, high) = (codes[quad * vectors], codes[(quad + 1) * vectors - 1]);
            let quads = unpack(low, high, &table, tiling, abilities);
            #[unroll]
            for row in 0..rows {
                let four = bytes[(place * BAND + first_row % BAND + row) * 2 + quad / 2];
                #[unroll]
                for half in 0..2usize {
                    let at = comptime!(row * groups + half % groups);
                    let activations = four.extract(comptime!(quad % 2 * 2 + half));
                    sums[at] = dot_each(quads[half], activations, sums[at]);
                }
            }
        }
        #[unroll]
        for group in 0..groups {
            let scale = weight.number(output, step, group);
            let mut minimum = Four::new(0f32);
            if comptime!(tiling.spec.minimum) {
                minimum = weight.number(output, step, comptime!(groups + group));
            }
            #[unroll]
            for row in 0..rows {
                let own = scale_at(place, first_row % BAND + row);
                let sum = Four::<f32>::cast_from(sums[comptime!(row * groups + group)]);
                totals[row] += sum * Four::new(numbers[own]) * scale;
                if comptime!(tiling.spec.minimum) {
                    let sum = numbers[own + comptime!(4 + 2 * group)];
                    totals[row] -= minimum * Four::new(sum);
                }
            }
        }
        step += SLICES;
    }
    #[unroll]
    for row in 0..rows {
        totals[row] += outlier_products(
            weight,
            &table,
            outliers,
            extent.rows,
            first_row + row,
            output,
            unit / 4,
            SLICES,
        );
        totals[row] *= Four::new(comptime!(tiling.unit()));
    }
    reduce::<F>(&totals, out, &extent, &grid, options);
}
