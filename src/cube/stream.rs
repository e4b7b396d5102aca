//! The product of a few rows with tiles, which is bound by memory.
//!
//! A cube takes one tile. Four units side by side read a line of it as four 16-byte vectors, and
//! each four take another step, so a plane reads one run of memory.

use cubecl::prelude::*;

use super::band::{Extent, Four, Options, SLICES, reduce, zeroed};
use super::numbers::{MAGNITUDE, Minifloat, signed_field, widen};
use super::read::{Regions, linear_offset, table_entry};
use crate::format::{STEP, Spec};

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

#[cube]
fn look_up(table: &Shared<[u32]>, codes: Four<u32>) -> Four<u32> {
    let mut entries = Four::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        entries.insert(lane, table[usize::cast_from(codes.extract(lane))]);
    }
    entries
}

#[cube]
fn byte_of(codes: Four<u32>, #[comptime] byte: usize) -> Four<u32> {
    (codes >> Four::new(comptime!(8 * byte as u32))) & Four::new(0xffu32)
}

/// The levels of code `byte` of a quad. `table` holds the bits of each level as an f32.
#[cube]
fn float_levels(
    codes: Four<u32>,
    table: &Shared<[u32]>,
    #[comptime] byte: usize,
    #[comptime] spec: Spec,
) -> Four<f32> {
    if comptime!(linear_offset(spec).is_some()) {
        // As `unsigned_level`.
        let raised = Four::<f32>::reinterpret(byte_of(codes, byte) | Four::new(0x4b00_0000u32));
        raised - Four::new(comptime!((8_388_608 + linear_offset(spec).unwrap_or(0)) as f32))
    } else {
        Four::<f32>::reinterpret(look_up(table, byte_of(codes, byte)))
    }
}

/// A quad's levels as signed bytes. `table` holds each level as a byte.
#[cube]
fn byte_levels(codes: Four<u32>, table: &Shared<[u32]>, #[comptime] spec: Spec) -> Four<i32> {
    let mut levels = Four::new(0u32);
    if comptime!(linear_offset(spec).is_some()) {
        // Subtracts in every byte at once: the top bits lend, and are then flipped back.
        levels = (codes
            + Four::new(comptime!((128 - linear_offset(spec).unwrap_or(0)) * 0x0101_0101)))
            ^ Four::new(0x8080_8080u32);
    } else {
        #[unroll]
        for byte in 0..4usize {
            levels |= look_up(table, byte_of(codes, byte)) << Four::new(comptime!(8 * byte as u32));
        }
    }
    Four::<i32>::reinterpret(levels)
}

#[cube]
fn dot_each(levels: Four<i32>, four: i32, sums: Four<i32>) -> Four<i32> {
    let mut result = Four::<i32>::empty();
    #[unroll]
    for lane in 0..4usize {
        result.insert(lane, dp4a(levels.extract(lane), four, sums.extract(lane)));
    }
    result
}

/// Rounds a step of activations to bytes in `quads`, and gives their scale.
#[cube]
fn quantize(values: &Array<Four<f32>>, quads: &mut Array<i32>, #[comptime] first: usize) -> f32 {
    // Compared as integers, a NaN is the largest magnitude and so reaches the scale.
    let mut peaks = Four::new(0u32);
    #[unroll]
    for quad in 0..comptime!(STEP / 4) {
        peaks = max(
            peaks,
            Four::<u32>::reinterpret(values[comptime!(first + quad)]) & Four::new(MAGNITUDE),
        );
    }
    let peak = max(
        max(peaks.extract(0usize), peaks.extract(1usize)),
        max(peaks.extract(2usize), peaks.extract(3usize)),
    );
    let inverse =
        select(peak < comptime!(1e-35f32.to_bits()), 0f32, 127f32 / f32::reinterpret(peak));
    #[unroll]
    for quad in 0..comptime!(STEP / 4) {
        let rounded =
            values[comptime!(first + quad)] * Four::new(inverse) + Four::new(12_582_912f32);
        let bytes = Four::<u32>::reinterpret(rounded) & Four::new(0xffu32);
        let word = bytes.extract(0usize)
            | bytes.extract(1usize) << 8
            | bytes.extract(2usize) << 16
            | bytes.extract(3usize) << 24;
        quads[comptime!(first + quad)] = i32::reinterpret(word);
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

    let mut totals = zeroed::<f32>(rows);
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

            let mut products = zeroed::<f32>(rows);
            let mut dots = zeroed::<i32>(rows);
            // Every lane holds the sum of the activations, which multiplies the minimum.
            let mut sums = zeroed::<f32>(rows);
            #[unroll]
            for quad in comptime!(group * group_quads)..comptime!((group + 1) * group_quads) {
                let codes = codes_of(&step_lines, quad, spec);
                if int8 {
                    let levels = byte_levels(codes, &table, spec);
                    #[unroll]
                    for row in 0..rows {
                        let four = rounded[comptime!(row * quads + quad)];
                        dots[row] = dot_each(levels, four, dots[row]);
                        if comptime!(spec.minimum) {
                            sums[row] +=
                                Four::new(f32::cast_from(dp4a(0x0101_0101i32, four, 0i32)));
                        }
                    }
                } else {
                    #[unroll]
                    for byte in 0..4usize {
                        let levels = float_levels(codes, &table, byte, spec);
                        #[unroll]
                        for row in 0..rows {
                            let value =
                                Four::new(values[comptime!(row * quads + quad)].extract(byte));
                            products[row] += levels * value;
                            if comptime!(spec.minimum) {
                                sums[row] += value;
                            }
                        }
                    }
                }
            }
            #[unroll]
            for row in 0..rows {
                let mut part =
                    scale * if int8 { Four::<f32>::cast_from(dots[row]) } else { products[row] };
                if comptime!(spec.minimum) {
                    part -= minimum * sums[row];
                }
                totals[row] += part * Four::new(input_scales[row]);
            }
        }
        step += SLICES;
    }
    reduce::<F>(&totals, out, &extent, options);
}
