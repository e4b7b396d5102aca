//! Keeps in float the activations that would spoil the product, by the CPU's rule.
//!
//! A list has a count for each row, and then room for all of each row's values. An entry is a bf16
//! above its column.

use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::{ROUNDING_ERROR, ROUNDING_TOLERANCE, STEP};
use burn_std::DType;
use cubecl::prelude::*;

use super::abilities::Abilities;
use super::bytes::{byte_table, unpack};
use super::tiling::Tiling;
use super::weight::{Weight, weight_arg};
use crate::cube::launch::{buffer, cube_dim, cubes_for, empty};
use crate::cube::matmul::band::{Extent, Four};
use crate::cube::numbers::{INFINITY, MAGNITUDE};
use crate::cube::view::KernelView;

/// The columns that an entry can name.
pub const MOST_INPUTS: usize = 1 << 16;

/// The fours of outputs on which the columns are measured.
const SAMPLES: usize = 32;

/// The units that add up the others' sums.
const GATHERERS: usize = 16;

/// Four outputs' weights for one input, over [`Tiling::unit`].
#[cube]
fn column<S: Float>(
    weight: &Weight<S>,
    table: &Shared<[u32]>,
    output: usize,
    col: usize,
) -> Four<f32> {
    let (tiling, groups) = (comptime!(weight.tiling), comptime!(weight.tiling.groups()));
    let (step, quad) = (col / STEP, col % STEP / 4);
    let low = weight.codes(output, step, 0usize, quad % 4, 0usize);
    let high = weight.codes(output, step, 0usize, quad % 4, comptime!(tiling.vectors() - 1));
    let quads = unpack(low, high, table, tiling, comptime!(weight.abilities));
    let words = select(quad < 4, quads[0], quads[1]) << Four::new(u32::cast_from(24 - col % 4 * 8));
    let levels = Four::<f32>::cast_from(Four::<i32>::reinterpret(words) >> Four::new(24i32));
    let mut values = Four::new(0f32);
    #[unroll]
    for group in 0..groups {
        if quad / 4 % groups == group {
            values = levels * weight.number(output, step, group);
            if comptime!(tiling.spec.minimum) {
                values -= weight.number(output, step, comptime!(groups + group));
            }
        }
    }
    values
}

/// A unit sums the squares of one column.
#[cube(launch)]
pub fn measure_columns<S: Float>(
    weight: &Weight<S>,
    squares: &mut [f32],
    #[define(S)] _half: ElemType,
) {
    let table = byte_table(comptime!(weight.tiling), comptime!(weight.abilities));
    let (outputs, inputs) = (weight.matrix.outputs.len, weight.matrix.inputs.len);
    // A weight of zeros counts as an even one.
    let mut square = 1e-30f32;
    let mut output = 0usize;
    while output < outputs {
        let values = column(weight, &table, output, min(ABSOLUTE_POS, inputs - 1));
        #[unroll]
        for lane in 0..4usize {
            let value = select(output + lane < outputs, values.extract(lane), 0f32);
            square += value * value;
        }
        output += 4 * outputs.div_ceil(comptime!(4 * SAMPLES));
    }
    if ABSOLUTE_POS < inputs.div_ceil(STEP) * STEP {
        squares[ABSOLUTE_POS] = select(ABSOLUTE_POS < inputs, square, 0f32);
    }
}

/// The sum of squares of each column, up to a whole step. The view's axes are the outputs and the inputs.
pub fn column_squares(
    words: &CubeTensor,
    view: &KernelView,
    tiling: Tiling,
    abilities: Abilities,
) -> CubeTensor {
    let (client, pitch) = (&words.client, view.axes[1].len.next_multiple_of(STEP));
    let (squares, weight) =
        (empty(words, [pitch], DType::F32), weight_arg(words, view, tiling, abilities));
    let cubes = cubes_for(client, pitch);
    measure_columns::launch(
        client,
        cubes,
        cube_dim(),
        weight,
        buffer(&squares),
        abilities.half_type(),
    );
    squares
}

/// The bits of the magnitude beyond which a row's values stay float. Every unit of the cube must call it.
#[cube]
pub fn limit_of_row<F: Float>(
    input: &[Four<F>],
    squares: &[Four<f32>],
    row: usize,
    steps: usize,
    #[comptime] units: usize,
) -> u32 {
    let unit = usize::cast_from(UNIT_POS);
    // The peaks' squares and the values' squares, each times its columns', and the columns' alone.
    let (mut sums, mut step) = (Four::new(0f32), unit);
    while step < steps {
        let (mut peaks, mut signals, mut columns) =
            (Four::new(0f32), Four::new(0f32), Four::new(0f32));
        #[unroll]
        for quad in 0..8usize {
            let values = Four::<f32>::cast_from(input[(row * steps + step) * 8 + quad]);
            let own = squares[step * 8 + quad];
            peaks = max(peaks, values * values);
            signals += values * values * own;
            columns += own;
        }
        let peak = max(
            max(peaks.extract(0usize), peaks.extract(1usize)),
            max(peaks.extract(2usize), peaks.extract(3usize)),
        );
        let mut own = Four::new(columns.vector_sum());
        own.insert(0usize, peak * columns.vector_sum());
        own.insert(1usize, signals.vector_sum());
        sums += own;
        step += units;
    }
    let mut shared = Shared::<[Four<f32>]>::new_slice(comptime!(units + GATHERERS));
    shared[unit] = sums;
    sync_cube();
    if unit < GATHERERS {
        #[unroll]
        for other in 1..comptime!(units / GATHERERS) {
            sums += shared[other * GATHERERS + unit];
        }
        shared[units + unit] = sums;
    }
    sync_cube();
    sums = Four::new(0f32);
    #[unroll]
    for other in 0..GATHERERS {
        sums += shared[units + other];
    }
    let signal = sums.extract(1usize);
    let enough = signal * comptime!(ROUNDING_TOLERANCE / ROUNDING_ERROR);
    let limit = u32::reinterpret(enough.sqrt() / sums.extract(2usize).sqrt());
    // Where the squares leave the range of f32, every value stays float.
    select(
        signal > 1e-30f32 && signal < 1e36f32,
        select(sums.extract(0usize) <= enough, INFINITY, limit),
        0u32,
    )
}

/// A NaN is none, and so reaches its step's scale.
#[cube]
pub fn is_outlier(value: f32, limit: u32) -> bool {
    let magnitude = u32::reinterpret(value) & MAGNITUDE;
    magnitude > limit && magnitude <= INFINITY
}

/// Writes a row's part of the list. Every unit of the cube must call it, and beyond the last row it writes nothing.
#[cube]
pub fn list_row<F: Float>(
    input: &[Four<F>],
    list: &mut [u32],
    extent: &Extent,
    row: usize,
    limit: u32,
    #[comptime] units: usize,
) {
    let (unit, quads) = (usize::cast_from(UNIT_POS), extent.pitch / 4);
    let (mut counts, mut at) = (Shared::<[u32]>::new_slice(units), 0usize);
    let end = select(limit != INFINITY && row < extent.rows, quads, 0usize);
    // The first pass counts, and the second writes.
    #[unroll]
    for pass in 0..2usize {
        let mut quad = unit;
        while quad < end {
            let values = Four::<f32>::cast_from(input[row * quads + quad]);
            #[unroll]
            for lane in 0..4usize {
                if is_outlier(values.extract(lane), limit) {
                    if comptime!(pass == 1) {
                        let value = (u32::reinterpret(values.extract(lane)) + 0x8000) & 0xffff_0000;
                        list[extent.rows + row * extent.pitch + at] =
                            value | u32::cast_from(4 * quad + lane);
                    }
                    at += 1;
                }
            }
            quad += units;
        }
        if comptime!(pass == 0) {
            counts[unit] = u32::cast_from(at);
            sync_cube();
            at = 0usize;
            for other in 0..select(end > 0, unit, 0usize) {
                at += usize::cast_from(counts[other]);
            }
        }
    }
    if unit == comptime!(units - 1) && row < extent.rows {
        list[row] = u32::cast_from(at);
    }
}

/// A row beyond the last has none.
#[cube]
pub fn count_outliers(list: &[u32], rows: usize, row: usize) -> usize {
    select(row < rows, usize::cast_from(list[min(row, rows - 1)]), 0usize)
}

/// The products of four outputs with every `stride`th of a row's outliers from `first` on, over [`Tiling::unit`].
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn outlier_products<S: Float>(
    weight: &Weight<S>,
    table: &Shared<[u32]>,
    list: &[u32],
    rows: usize,
    row: usize,
    output: usize,
    first: usize,
    #[comptime] stride: usize,
) -> Four<f32> {
    let (count, pitch) =
        (count_outliers(list, rows, row), weight.matrix.inputs.len.div_ceil(STEP) * STEP);
    let (mut total, mut at) = (Four::new(0f32), first);
    while at < count {
        let entry = list[rows + row * pitch + at];
        let value = Four::new(f32::reinterpret(entry & 0xffff_0000));
        total += value * column(weight, table, output, usize::cast_from(entry & 0xffff));
        at += stride;
    }
    total
}
