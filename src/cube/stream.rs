//! The product of a few rows with tiles, which is bound by memory.
//!
//! A cube takes one tile. Four units side by side read a line of it as four 16-byte vectors, and
//! each four take another step, so a plane reads one run of memory.

use cubecl::prelude::*;

use super::launch::UNITS;
use super::numbers::{MAGNITUDE, Minifloat, signed_field, unsigned_level, widen};
use super::read::{Regions, linear_offset, table_entry};
use crate::format::{LANES, STEP, Spec};

/// Four outputs, or four activations.
pub type Four<T> = Vector<T, Const<4>>;

/// The units that share an output.
pub const SLICES: usize = UNITS / 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Options {
    /// The input rows that a cube takes.
    pub rows: usize,
    pub int8: bool,
    /// Whether planes may exchange values.
    pub planes: bool,
}

/// The size of a product.
#[derive(CubeType, CubeLaunch)]
pub struct Extent {
    pub rows: usize,
    pub outputs: usize,
    /// The values from one input row to the next.
    pub pitch: usize,
}

#[cube]
impl Extent {
    pub fn tile(&self) -> usize {
        CUBE_POS % self.outputs.div_ceil(LANES)
    }

    pub fn first_row(&self, #[comptime] rows: usize) -> usize {
        CUBE_POS / self.outputs.div_ceil(LANES) * rows
    }
}

/// Adds up the units' totals and writes the cube's outputs.
#[cube]
pub fn reduce<F: Float>(
    totals: &Array<Four<f32>>,
    out: &mut [F],
    extent: &Extent,
    #[comptime] options: Options,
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

    let (row, output) =
        (extent.first_row(rows) + unit / LANES, extent.tile() * LANES + unit % LANES);
    if unit < comptime!(rows * LANES) && row < extent.rows && output < extent.outputs {
        let mut total = 0f32;
        for part in 0..UNITS / span {
            total += partial[part * comptime!(rows * LANES) + unit];
        }
        out[row * extent.outputs + output] = F::cast_from(total);
    }
}

#[cube]
fn plane(
    lines: &Array<Four<u32>>,
    #[comptime] quad: usize,
    #[comptime] bits: usize,
    #[comptime] below: usize,
) -> Four<u32> {
    let moved =
        lines[comptime!(below + quad % bits)] >> Four::new(comptime!((quad / bits * bits) as u32));
    (moved & Four::new(comptime!(((1u32 << bits) - 1) * 0x0101_0101)))
        << Four::new(comptime!(below as u32))
}

/// Four codes, a byte each, for each of four outputs.
#[cube]
fn codes_of(
    lines: &Array<Four<u32>>,
    #[comptime] quad: usize,
    #[comptime] spec: Spec,
) -> Four<u32> {
    let mut codes = plane(lines, quad, comptime!(spec.planes().0), 0usize);
    if comptime!(spec.planes().1 > 0) {
        codes |= plane(lines, quad, comptime!(spec.planes().1), comptime!(spec.planes().0));
    }
    codes
}

#[cube]
fn halves(words: &[u32], at: usize) -> Four<f32> {
    let mut floats = Four::<f32>::empty();
    #[unroll]
    for lane in 0..4usize {
        floats.insert(
            lane,
            widen(
                words[at + comptime!(lane / 2)] >> comptime!(16 * (lane as u32 % 2)),
                Minifloat::F16,
            ),
        );
    }
    floats
}

#[cube]
fn signed_bytes(word: u32) -> Four<f32> {
    let mut floats = Four::<f32>::empty();
    #[unroll]
    for lane in 0..4usize {
        floats.insert(lane, signed_field(word, comptime!(8 * lane as u32).runtime(), 8u32));
    }
    floats
}

/// The levels of code `byte` of a quad. `table` holds the bits of each level as an f32.
#[cube]
fn float_levels(
    codes: Four<u32>,
    table: &Shared<[u32]>,
    #[comptime] byte: usize,
    #[comptime] spec: Spec,
) -> Four<f32> {
    let mut levels = Four::<f32>::empty();
    #[unroll]
    for lane in 0..4usize {
        let code = (codes.extract(lane) >> comptime!(8 * byte as u32)) & 0xff;
        if comptime!(linear_offset(spec).is_some()) {
            levels.insert(lane, unsigned_level(code, comptime!(linear_offset(spec).unwrap_or(0))));
        } else {
            levels.insert(lane, f32::reinterpret(table[usize::cast_from(code)]));
        }
    }
    levels
}

/// Four levels as signed bytes. `table` holds each level as a byte.
#[cube]
fn byte_levels(codes: u32, table: &Shared<[u32]>, #[comptime] spec: Spec) -> i32 {
    let mut levels = 0u32;
    if comptime!(linear_offset(spec).is_some()) {
        // Subtracts in every byte at once: the top bits lend, and are then flipped back.
        levels = (codes + comptime!((128 - linear_offset(spec).unwrap_or(0)) * 0x0101_0101))
            ^ 0x8080_8080;
    } else {
        #[unroll]
        for byte in 0..4u32 {
            levels |= table[usize::cast_from((codes >> (8 * byte)) & 0xff)] << (8 * byte);
        }
    }
    i32::reinterpret(levels)
}

/// Rounds a step of activations to bytes in `quads`, and gives their scale.
#[cube]
fn quantize(values: &Array<Four<f32>>, quads: &mut Array<i32>, #[comptime] first: usize) -> f32 {
    // Compared as integers, a NaN is the largest magnitude and so reaches the scale.
    let mut peak = 0u32;
    #[unroll]
    for index in 0..STEP {
        peak = max(
            peak,
            u32::reinterpret(values[comptime!(first + index / 4)].extract(comptime!(index % 4)))
                & MAGNITUDE,
        );
    }
    let inverse =
        select(peak < comptime!(1e-35f32.to_bits()), 0f32, 127f32 / f32::reinterpret(peak));
    #[unroll]
    for quad in 0..comptime!(STEP / 4) {
        let mut bytes = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let rounded = values[comptime!(first + quad)].extract(byte) * inverse + 12_582_912f32;
            bytes |= (u32::reinterpret(rounded) & 0xff) << comptime!(8 * byte as u32);
        }
        quads[comptime!(first + quad)] = i32::reinterpret(bytes);
    }
    f32::reinterpret(peak) / 127f32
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
    #[comptime] options: Options,
    #[define(F)] _dtype: ElemType,
) {
    let (rows, bits, int8) =
        (comptime!(options.rows), comptime!(spec.bits), comptime!(options.int8));
    let (quads, group_quads) = (comptime!(STEP / 4), comptime!(spec.group / 4));
    let unit = usize::cast_from(UNIT_POS);
    let (tile, quarter) = (extent.tile(), unit % 4);

    let mut table = Shared::<[u32]>::new_slice(16usize);
    if comptime!(linear_offset(spec).is_none()) {
        if unit < 16 {
            let entry = table_entry(UNIT_POS, spec);
            table[unit] =
                if int8 { entry } else { u32::reinterpret(signed_field(entry, 0u32, 8u32)) };
        }
        sync_cube();
    }

    let mut totals = Array::<Four<f32>>::new(rows);
    #[unroll]
    for row in 0..rows {
        totals[row] = Four::new(0f32);
    }
    let mut step = unit / 4;
    while step < regions.steps {
        let mut step_lines = Array::<Four<u32>>::new(bits);
        #[unroll]
        for line in 0..bits {
            step_lines[line] = lines[((tile * regions.steps + step) * bits + line) * 4 + quarter];
        }
        let block = tile * regions.blocks + step / comptime!(spec.block / STEP);
        let header = regions.scales + block * comptime!(spec.header_bytes() / 4);
        let block_scale = halves(words, header + 2 * quarter);

        let mut values = Array::<Four<f32>>::new(comptime!(rows * quads));
        let mut rounded = Array::<i32>::new(comptime!(rows * quads));
        let mut input_scales = Array::<f32>::new(rows);
        #[unroll]
        for row in 0..rows {
            let first = min(extent.first_row(rows) + row, extent.rows - 1) * (extent.pitch / 4)
                + step * quads;
            #[unroll]
            for quad in 0..quads {
                values[comptime!(row * quads + quad)] = Four::<f32>::cast_from(input[first + quad]);
            }
            input_scales[row] = if int8 {
                quantize(&values, &mut rounded, comptime!(row * quads))
            } else {
                1f32.runtime()
            };
        }

        #[unroll]
        for group in 0..comptime!(quads / group_quads) {
            let in_block =
                step % comptime!(spec.block / STEP) * comptime!(quads / group_quads) + group;
            let group_words = comptime!((spec.sub_scales_at(1) - spec.sub_scales_at(0)) / 4);
            let subs =
                header + comptime!(spec.sub_scales_at(0) / 4) + in_block * group_words + quarter;
            let mut scale = block_scale;
            if comptime!(spec.sub_scales.is_some()) {
                scale *= signed_bytes(words[subs]);
            }
            let mut minimum = Four::new(0f32);
            if comptime!(spec.minimum) {
                minimum = halves(words, header + comptime!(spec.minimums_at() / 4) + 2 * quarter)
                    * signed_bytes(words[subs + 4]);
            }

            #[unroll]
            for row in 0..rows {
                let mut products = Four::new(0f32);
                let mut dots = Four::new(0i32);
                let mut sum = 0f32;
                let mut rounded_sum = 0i32;
                #[unroll]
                for quad in comptime!(group * group_quads)..comptime!((group + 1) * group_quads) {
                    let codes = codes_of(&step_lines, quad, spec);
                    if int8 {
                        let four = rounded[comptime!(row * quads + quad)];
                        rounded_sum = dp4a(0x0101_0101i32, four, rounded_sum);
                        #[unroll]
                        for lane in 0..4usize {
                            dots.insert(
                                lane,
                                dp4a(
                                    byte_levels(codes.extract(lane), &table, spec),
                                    four,
                                    dots.extract(lane),
                                ),
                            );
                        }
                    } else {
                        #[unroll]
                        for byte in 0..4usize {
                            let value = values[comptime!(row * quads + quad)].extract(byte);
                            products += float_levels(codes, &table, byte, spec) * Four::new(value);
                            sum += value;
                        }
                    }
                }
                if int8 {
                    products = Four::<f32>::cast_from(dots);
                    sum = f32::cast_from(rounded_sum);
                }
                let mut part = products * scale;
                if comptime!(spec.minimum) {
                    part -= minimum * Four::new(sum);
                }
                totals[row] += part * Four::new(input_scales[row]);
            }
        }
        step += SLICES;
    }
    reduce::<F>(&totals, out, &extent, options);
}
