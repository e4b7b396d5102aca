//! The product of a few rows of floats with a block format, which is bound by memory.
//!
//! ```text
//! a cube takes one tile and a band of rows
//!     each unit: for every 64th step, and its quarter of the tile's rows
//!         load the step's lines, and unpack them a quad at a time
//!         totals[row] += scale * (levels · activations) - minimum * sum(activations)
//!     add up the units' totals
//! ```
//!
//! Four units side by side read a line as four 16-byte vectors, and the next four read the next
//! step, so a plane reads one run of memory.

use burn_quant_kernels::format::{LANES, STEP, Spec};
use cubecl::prelude::*;

use super::band::{BandOptions, Extent, Four, SLICES, reduce, zeroed};
use super::grid::Grid;
use super::quarter::{codes_of, float_levels, group_floats, load_lines, shared_table};
use crate::cube::view::Regions;

/// `lines` and `words` are the same buffer. The input's rows are padded to whole steps with zeros.
#[cube(launch_unchecked)]
#[allow(clippy::too_many_arguments)]
pub fn stream_tiles<F: Float>(
    lines: &[Four<u32>],
    words: &[u32],
    input: &[Four<F>],
    out: &mut [F],
    regions: Regions,
    extent: Extent,
    grid: Grid,
    #[comptime] spec: Spec,
    #[comptime] options: BandOptions,
    #[define(F)] _dtype: ElemType,
) {
    let (rows, group_quads) = (comptime!(options.rows), comptime!(spec.group / 4));
    let unit = usize::cast_from(UNIT_POS);
    let tile = if comptime!(options.sliced) {
        regions.first_major / LANES + grid.across()
    } else {
        grid.across()
    };
    let quarter = unit % 4;
    let table = shared_table(spec, false);

    let (mut totals, mut step) = (zeroed::<f32>(rows), unit / 4);
    while step < regions.steps {
        let loaded = load_lines(lines, &regions, tile, step, quarter, spec);
        #[unroll]
        for group in 0..comptime!(STEP / spec.group) {
            let mut products = zeroed::<f32>(rows);
            // Every lane holds the sum of the activations.
            let mut sums = zeroed::<f32>(rows);
            #[unroll]
            for quad in comptime!(group * group_quads)..comptime!((group + 1) * group_quads) {
                let codes = codes_of(&loaded, quad, spec);
                let mut values = Array::<Four<f32>>::new(rows);
                #[unroll]
                for row in 0..rows {
                    let start = min(grid.down() * rows + row, extent.rows - 1) * extent.pitch;
                    values[row] = Four::<f32>::cast_from(input[(start + step * STEP) / 4 + quad]);
                }
                if comptime!(spec.minimum) {
                    #[unroll]
                    for row in 0..rows {
                        sums[row] += Four::new(values[row].vector_sum());
                    }
                }
                #[unroll]
                for byte in 0..4usize {
                    let levels = float_levels(codes, &table, byte, spec);
                    #[unroll]
                    for row in 0..rows {
                        products[row] += levels * Four::new(values[row].extract(byte));
                    }
                }
            }
            let scale = group_floats(words, &regions, tile, step, quarter, group, spec, false);
            let mut minimum = Four::new(0f32);
            if comptime!(spec.minimum) {
                minimum = group_floats(words, &regions, tile, step, quarter, group, spec, true);
            }
            #[unroll]
            for row in 0..rows {
                let mut part = products[row] * scale;
                if comptime!(spec.minimum) {
                    part -= minimum * sums[row];
                }
                totals[row] += part;
            }
        }
        step += SLICES;
    }
    reduce::<F>(&totals, out, &extent, &grid, options);
}
