//! The product of a few rows with tiles, which is bound by memory.
//!
//! ```text
//! a cube takes one tile and a band of rows
//!     under Int8, each unit rounds one step of one row into shared memory
//!     each unit: for every 64th step, and its quarter of the tile's rows
//!         load the step's lines, and unpack them a quad at a time
//!         totals[row] += scale * (levels · activations) - minimum * sum(activations)
//!     add up the units' totals
//! ```
//!
//! Four units side by side read a line as four 16-byte vectors, and the next four read the next
//! step, so a plane reads one run of memory.

use cubecl::prelude::*;

use super::band::{BandOptions, Extent, Four, SLICES, reduce, zeroed};
use super::quarter::{
    byte_levels, byte_offset, codes_of, float_levels, group_floats, load_lines, shared_table,
};
use super::rounding::round_step;
use crate::cube::launch::UNITS;
use crate::cube::view::Regions;
use crate::format::{LANES, STEP, Spec};

#[cube]
fn dot_each(levels: Four<i32>, four: i32, sums: Four<i32>) -> Four<i32> {
    let mut result = Four::<i32>::empty();
    #[unroll]
    for lane in 0..4usize {
        result.insert(lane, dp4a(levels.extract(lane), four, sums.extract(lane)));
    }
    result
}

/// Lets each unit round one step of one row, from step `first` on, for the whole cube.
#[cube]
fn share_rounded<F: Float>(
    input: &[Four<F>],
    extent: &Extent,
    first: usize,
    quads: &mut Shared<[Four<i32>]>,
    numbers: &mut Shared<[Four<f32>]>,
    #[comptime] rows: usize,
) {
    let (unit, steps) = (usize::cast_from(UNIT_POS), comptime!(UNITS / rows));
    let row = min(extent.first_row(rows) + unit / steps, extent.rows - 1);
    let step = min(first + unit % steps, extent.pitch / STEP - 1);
    let mut levels = Array::<Four<f32>>::new(8usize);
    let mut floats =
        Four::new(round_step::<F>(input, (row * extent.pitch + step * STEP) / 4, &mut levels));
    sync_cube();
    #[unroll]
    for half in 0..2usize {
        let mut words = Four::<i32>::empty();
        let mut sum = 0i32;
        #[unroll]
        for quad in 0..4usize {
            let bytes =
                Four::<u32>::reinterpret(levels[comptime!(4 * half + quad)]) & Four::new(0xffu32);
            let word = i32::reinterpret(
                bytes.extract(0usize)
                    | bytes.extract(1usize) << 8
                    | bytes.extract(2usize) << 16
                    | bytes.extract(3usize) << 24,
            );
            words.insert(quad, word);
            sum = dp4a(0x0101_0101i32, word, sum);
        }
        quads[comptime!(half * UNITS) + unit] = words;
        floats.insert(half, f32::cast_from(sum));
    }
    numbers[unit] = floats;
    sync_cube();
}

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
    #[comptime] spec: Spec,
    #[comptime] options: BandOptions,
    #[define(F)] _dtype: ElemType,
) {
    let (rows, int8) = (comptime!(options.rows), comptime!(options.int8));
    let (group_quads, shared_steps) = (comptime!(spec.group / 4), comptime!(UNITS / rows));
    let needs_sums = comptime!(spec.minimum || (int8 && byte_offset(spec) > 0));
    // Asked for first, the weights are on their way while the activations are rounded. Wide codes
    // and several rows together leave no registers for that.
    let loads_first = comptime!(spec.bits <= 4 || rows == 1);
    let unit = usize::cast_from(UNIT_POS);
    let tile = if comptime!(options.sliced) {
        regions.first_major / LANES + extent.tile()
    } else {
        extent.tile()
    };
    let quarter = unit % 4;
    let table = shared_table(spec, int8);
    // For each step: its rounded activations, and the sums of its halves before its scale.
    let mut quads =
        Shared::<[Four<i32>]>::new_slice(comptime!(if int8 { 2 * UNITS } else { 1usize }));
    let mut numbers =
        Shared::<[Four<f32>]>::new_slice(comptime!(if int8 { UNITS } else { 1usize }));

    let mut totals = zeroed::<f32>(rows);
    let mut first = 0usize;
    while first < regions.steps {
        let step = min(first + unit / 4, regions.steps - 1);
        let rounds = first.is_multiple_of(shared_steps);
        #[allow(clippy::collapsible_if)] // The first is decided at compile time.
        if comptime!(int8 && !loads_first) {
            if rounds {
                share_rounded::<F>(input, &extent, first, &mut quads, &mut numbers, rows);
            }
        }
        let loaded = load_lines(lines, &regions, tile, step, quarter, spec);
        #[allow(clippy::collapsible_if)]
        if comptime!(int8 && loads_first) {
            if rounds {
                share_rounded::<F>(input, &extent, first, &mut quads, &mut numbers, rows);
            }
        }
        if step == first + unit / 4 {
            #[unroll]
            for group in 0..comptime!(STEP / spec.group) {
                let mut products = zeroed::<f32>(rows);
                let mut dots = zeroed::<i32>(rows);
                // Every lane holds the sum of the activations.
                let mut sums = zeroed::<f32>(rows);
                #[unroll]
                for quad in comptime!(group * group_quads)..comptime!((group + 1) * group_quads) {
                    let codes = codes_of(&loaded, quad, spec);
                    if int8 {
                        let levels = byte_levels(codes, &table, spec);
                        #[unroll]
                        for row in 0..rows {
                            let at = comptime!(row * shared_steps) + step % shared_steps;
                            let four = quads[comptime!(quad / 4 * UNITS) + at]
                                .extract(comptime!(quad % 4));
                            dots[row] = dot_each(levels, four, dots[row]);
                            if comptime!(needs_sums && quad % 4 == 0) {
                                sums[row] += Four::new(numbers[at].extract(comptime!(quad / 4)));
                            }
                        }
                    } else {
                        let mut values = Array::<Four<f32>>::new(rows);
                        #[unroll]
                        for row in 0..rows {
                            let start =
                                min(extent.first_row(rows) + row, extent.rows - 1) * extent.pitch;
                            values[row] =
                                Four::<f32>::cast_from(input[(start + step * STEP) / 4 + quad]);
                        }
                        if needs_sums {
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
                }
                let scale = group_floats(words, &regions, tile, step, quarter, group, spec, false);
                let mut minimum = Four::new(0f32);
                if comptime!(spec.minimum) {
                    minimum = group_floats(words, &regions, tile, step, quarter, group, spec, true);
                }
                #[unroll]
                for row in 0..rows {
                    let mut part = products[row];
                    if int8 {
                        part = Four::<f32>::cast_from(dots[row])
                            - Four::new(comptime!(byte_offset(spec) as f32)) * sums[row];
                    }
                    part *= scale;
                    if comptime!(spec.minimum) {
                        part -= minimum * sums[row];
                    }
                    if int8 {
                        part *= Four::new(
                            numbers[comptime!(row * shared_steps) + step % shared_steps]
                                .extract(2usize),
                        );
                    }
                    totals[row] += part;
                }
            }
        }
        first += SLICES;
    }
    reduce::<F>(&totals, out, &extent, options);
}
