//! Rounds the activations to bytes, once for a product, in the order that matrix units take them.
//!
//! Eight rows make a band, and four or eight steps a round. For each step of a band there is a *slot*:
//!
//! ```text
//! bytes:   for each row, the quads 0 4 1 5 2 6 3 7
//! numbers: for each two rows, their scales, those times -NO_FRACTION, and the sums over each group
//! ```
//!
//! A last round that would be short starts earlier instead, and its repeated steps are zeros. So are
//! all slots after it. No kernel then has to check its steps.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_quant_kernels::format::STEP;
use burn_std::DType;
use cubecl::prelude::*;

use super::outliers::{limit_of_row, list_row};
use super::rounding::{NO_FRACTION, round_step};
use super::tiling::Tiling;
use crate::cube::launch::{UNITS, buffer, cube_dim, cubes_for, empty, padded};
use crate::cube::matmul::band::{Extent, ExtentLaunch, Four};
use crate::cube::matmul::fp8::{self, nearest_fp8};
use crate::cube::numbers::INFINITY;
use crate::cube::view::KernelView;

pub const BAND: usize = 8;
/// The steps of a short round.
pub const ROUND: usize = 4;

/// The most planes that share out short rounds. A band's slots are whole rounds for each.
pub const MOST_SPLITS: usize = 16;

/// The numbers of one row in a slot.
pub const NUMBERS: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SlotOptions {
    pub fp8: bool,
    /// The groups of a step, and the steps of a round.
    pub groups: usize,
    pub round: usize,
    /// Those of the cube that takes a row.
    pub units: usize,
}

pub struct Activations {
    pub bytes: CubeTensor,
    pub numbers: CubeTensor,
    /// Their list, which FP8 does not have.
    pub outliers: CubeTensor,
    pub rows: usize,
    /// The slots of a band.
    pub slots: usize,
}

/// The first step of the round that starts at `slot`.
#[cube]
pub fn first_step(slot: usize, steps: usize, #[comptime] round: usize) -> usize {
    min(slot, max(steps, round) - round)
}

/// With short rounds.
#[cube]
pub fn slot_of(step: usize, steps: usize) -> usize {
    let start = step / ROUND * ROUND;
    start + step - first_step(start, steps, ROUND)
}

/// Where a row of a slot has its scale. Its other numbers follow two apart.
#[cube]
pub fn scale_at(place: usize, row: usize) -> usize {
    (place * BAND + row / 2 * 2) * NUMBERS + row % 2
}

#[cube]
fn word_of(bytes: Four<u32>) -> u32 {
    let bytes = bytes & Four::new(0xffu32);
    bytes.extract(0usize)
        | bytes.extract(1usize) << 8
        | bytes.extract(2usize) << 16
        | bytes.extract(3usize) << 24
}

#[cube]
fn fp8_codes(values: Four<f32>, scale: f32) -> Four<u32> {
    let mut codes = Four::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        codes.insert(lane, nearest_fp8(values.extract(lane), scale));
    }
    codes
}

/// A cube takes a row, and a unit a slot of it at a time. The extent's outputs are the slots.
///
/// Only FP8 reads `row_scales`, and only integers read the columns' `squares` and write `outliers`.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn round_slots<F: Float>(
    input: &[Four<F>],
    row_scales: &[f32],
    squares: &[Four<f32>],
    bytes: &mut [Four<u32>],
    numbers: &mut [f32],
    outliers: &mut [u32],
    extent: Extent,
    #[comptime] options: SlotOptions,
    #[define(F)] _dtype: ElemType,
) {
    let (fp8, round, units) =
        (comptime!(options.fp8), comptime!(options.round), comptime!(options.units));
    let (row, steps, mut limit) = (CUBE_POS, extent.pitch / STEP, INFINITY.runtime());
    if comptime!(!fp8) {
        limit = limit_of_row::<F>(input, squares, min(row, extent.rows - 1), steps, units);
        list_row::<F>(input, outliers, &extent, row, limit, units);
    }
    let mut slot = usize::cast_from(UNIT_POS);
    while slot < extent.outputs && row / BAND * BAND < extent.rows {
        let (place, start) = (row / BAND * extent.outputs + slot, slot / round * round);
        let step = first_step(start, steps, round) + slot % round;
        let (mut words, mut sums, mut scale) = (Array::<u32>::new(8usize), Four::new(0f32), 0f32);
        #[unroll]
        for quad in 0..8usize {
            words[quad] = 0u32;
        }
        if row < extent.rows && step >= start && step < steps {
            let (first, mut levels) = ((row * steps + step) * 8, Array::<Four<f32>>::new(8usize));
            scale = round_step::<F>(input, first, limit, &mut levels);
            if fp8 {
                scale = row_scales[row];
                #[unroll]
                for quad in 0..8usize {
                    words[quad] = word_of(fp8_codes(Four::cast_from(input[first + quad]), scale));
                }
            } else {
                // Its product with `NO_FRACTION` is then exact.
                scale = f32::reinterpret(u32::reinterpret(scale) & 0xffff_fffc);
                #[unroll]
                for half in 0..2usize {
                    let mut sum = Four::new(0i32);
                    #[unroll]
                    for quad in comptime!(4 * half)..comptime!(4 * half + 4) {
                        words[quad] = word_of(Four::<u32>::reinterpret(levels[quad]));
                        sum += Four::<i32>::reinterpret(levels[quad])
                            - Four::new(comptime!(NO_FRACTION.to_bits() as i32));
                    }
                    sums.insert(comptime!(2 + half), f32::cast_from(sum.vector_sum()));
                }
                if comptime!(options.groups == 1) {
                    sums.insert(2usize, sums.extract(2usize) + sums.extract(3usize));
                }
            }
        }
        sums.insert(0usize, 1f32);
        sums.insert(1usize, comptime!(-NO_FRACTION).runtime());
        #[unroll]
        for vector in 0..2usize {
            let mut four = Four::<u32>::empty();
            #[unroll]
            for word in 0..4usize {
                four.insert(word, words[comptime!(2 * vector + word / 2 + word % 2 * 4)]);
            }
            bytes[2 * (place * BAND + row % BAND) + vector] = four;
        }
        #[unroll]
        for number in 0..NUMBERS {
            numbers[scale_at(place, row % BAND) + 2 * number] = scale * sums.extract(number);
        }
        slot += units;
    }
}

/// Moves each input to where the weight's order has it. A unit takes one value.
#[cube(launch)]
pub fn arrange<F: Float>(
    input: &[F],
    words: &[u32],
    out: &mut [F],
    order_at: usize,
    extent: Extent,
    #[define(F)] _dtype: ElemType,
) {
    let (row, col) = (ABSOLUTE_POS / extent.pitch, ABSOLUTE_POS % extent.pitch);
    if row < extent.rows {
        out[row * extent.pitch + usize::cast_from(words[order_at + col])] = input[ABSOLUTE_POS];
    }
}

/// The input as a matrix, whose columns are in the order of the weight's.
pub fn in_stored_order(
    input: &CubeTensor,
    words: &CubeTensor,
    view: &KernelView,
    tiling: Tiling,
) -> CubeTensor {
    let (client, len) = (&words.client, view.axes[1].len);
    let rows = input.shape().num_elements() / len;
    let input = CubeBackend::float_reshape(input.clone(), [rows, len].into());
    if !tiling.is_ordered() {
        return input;
    }
    let arranged = empty(words, [rows, len], input.dtype);
    arrange::launch(
        client,
        cubes_for(client, rows * len),
        cube_dim(),
        buffer(&input),
        buffer(words),
        buffer(&arranged),
        view.regions.tables_at,
        ExtentLaunch::new(rows, len, len),
        dtype_to_storage_type(input.dtype),
    );
    arranged
}

fn slots_for(len: usize) -> usize {
    len.div_ceil(STEP).next_multiple_of(ROUND * MOST_SPLITS)
}

/// The units that round a row of `len` values.
pub fn rounding_units(len: usize) -> usize {
    if slots_for(len) < UNITS { ROUND * MOST_SPLITS } else { UNITS }
}

impl Activations {
    /// Integers need the `squares` of the weight's columns.
    pub fn new(
        input: &CubeTensor,
        words: &CubeTensor,
        view: &KernelView,
        tiling: Tiling,
        round: usize,
        squares: Option<&CubeTensor>,
    ) -> Self {
        let (client, dtype, len) =
            (&words.client, dtype_to_storage_type(input.dtype), view.axes[1].len);
        let (rows, pitch) = (input.shape().num_elements() / len, len.next_multiple_of(STEP));
        let input = in_stored_order(input, words, view, tiling);
        let row_scales = if tiling.fp8 { fp8::scales(&input) } else { words.clone() };
        let (slots, units) = (slots_for(len), rounding_units(len));
        let places = rows.next_multiple_of(BAND) * slots;
        let bytes = empty(words, [places * STEP / 4], DType::U32);
        let numbers = empty(words, [places * NUMBERS], DType::F32);
        let outliers = empty(words, [if tiling.fp8 { 1 } else { rows * (1 + pitch) }], DType::U32);
        let cube = CubeDim::new_1d(units as u32);
        round_slots::launch(
            client,
            cubecl::calculate_cube_count_elemwise(
                client,
                rows.next_multiple_of(BAND) * units,
                cube,
            ),
            cube,
            buffer(&padded(input, pitch)),
            buffer(&row_scales),
            buffer(squares.unwrap_or(words)),
            buffer(&bytes),
            buffer(&numbers),
            buffer(&outliers),
            ExtentLaunch::new(rows, slots, pitch),
            SlotOptions { fp8: tiling.fp8, groups: tiling.groups(), round, units },
            dtype,
        );
        Self { bytes, numbers, outliers, rows, slots }
    }
}
