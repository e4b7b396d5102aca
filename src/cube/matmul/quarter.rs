//! Reads a step of a quarter of a tile: 32 values of each of four rows, in 16-byte loads.

use burn_quant_kernels::format::{STEP, Scale, Spec};
use cubecl::prelude::*;

use super::band::Four;
use crate::cube::family::block::{
    linear_offset, power_of_two, sub_minimum, sub_scale, table_entry,
};
use crate::cube::numbers::{SIGN, signed_field};
use crate::cube::view::Regions;

#[cube]
pub fn load_lines(
    lines: &[Four<u32>],
    regions: &Regions,
    tile: usize,
    step: usize,
    quarter: usize,
    #[comptime] spec: Spec,
) -> Array<Four<u32>> {
    let bits = comptime!(spec.bits);
    let mut loaded = Array::<Four<u32>>::new(bits);
    #[unroll]
    for line in 0..bits {
        loaded[line] = lines[((tile * regions.steps + step) * bits + line) * 4 + quarter];
    }
    loaded
}

/// A format's table as bytes or as the bits of floats. Every unit of the cube must call it.
#[cube]
pub fn shared_table(#[comptime] spec: Spec, #[comptime] bytes: bool) -> Shared<[u32]> {
    let mut table = Shared::<[u32]>::new_slice(16usize);
    if comptime!(linear_offset(spec).is_none()) {
        if UNIT_POS < 16 {
            let entry = table_entry(UNIT_POS, spec);
            table[usize::cast_from(UNIT_POS)] =
                if bytes { entry } else { u32::reinterpret(signed_field(entry, 0u32, 8u32)) };
        }
        sync_cube();
    }
    table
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
pub fn codes_of(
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

/// Four finite f16.
#[cube]
pub fn halves(words: &[u32], at: usize) -> Four<f32> {
    let mut bits = Four::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        bits.insert(
            lane,
            words[at + comptime!(lane / 2)] << comptime!(16 - 16 * (lane as u32 % 2)),
        );
    }
    // Read as if normal, the subnormals lie above this line and all others below it.
    let normal = Four::<f32>::reinterpret(
        ((bits >> Four::new(3u32)) & Four::new(0x0fff_e000u32)) + Four::new(0x3800_0000u32),
    );
    let magnitude = min(normal, normal * Four::new(2f32) - Four::new(comptime!(1f32 / 16384.0)));
    Four::<f32>::reinterpret(Four::<u32>::reinterpret(magnitude) | (bits & Four::new(SIGN)))
}

/// The word that the header of a step's block starts at.
#[cube]
pub fn block_header(regions: &Regions, tile: usize, step: usize, #[comptime] spec: Spec) -> usize {
    regions.headers_at
        + (tile * regions.row_blocks + step / comptime!(spec.block / STEP))
            * comptime!(spec.header_bytes() / 4)
}

/// A block's scale, or with `minimum` its minimum.
#[cube]
pub fn block_floats(
    words: &[u32],
    header: usize,
    quarter: usize,
    #[comptime] spec: Spec,
    #[comptime] minimum: bool,
) -> Four<f32> {
    let mut floats = Four::new(1f32);
    if comptime!(spec.scale == Scale::F16) {
        floats = halves(
            words,
            header + comptime!(usize::from(minimum) * spec.minimums_at() / 4) + 2 * quarter,
        );
    }
    if comptime!(spec.scale == Scale::PowerOfTwo) {
        let bytes = words[header + quarter];
        #[unroll]
        for lane in 0..4usize {
            floats.insert(lane, power_of_two(bytes >> comptime!(8 * lane as u32)));
        }
    }
    floats
}

/// The sub-scale, or with `minimum` the sub-minimum, of one of a step's groups.
#[cube]
pub fn sub_floats(
    words: &[u32],
    header: usize,
    step: usize,
    quarter: usize,
    #[comptime] group: usize,
    #[comptime] spec: Spec,
    #[comptime] minimum: bool,
) -> Four<f32> {
    let mut subs = Four::new(1f32);
    if comptime!(spec.subs.exist()) {
        let first =
            comptime!(if minimum { spec.sub_minimums_at(0) } else { spec.sub_scales_at(0) });
        let in_block = step % comptime!(spec.block / STEP) * comptime!(STEP / spec.group) + group;
        let bytes = words[header
            + comptime!(first / 4)
            + in_block * comptime!((spec.sub_scales_at(1) - spec.sub_scales_at(0)) / 4)
            + quarter];
        #[unroll]
        for lane in 0..4usize {
            let byte = bytes >> comptime!(8 * lane as u32);
            subs.insert(
                lane,
                if minimum { sub_minimum(byte, spec) } else { sub_scale(byte, spec) },
            );
        }
    }
    subs
}

/// The whole scale, or with `minimum` the whole minimum, of one of a step's groups.
#[cube]
#[allow(clippy::too_many_arguments)]
pub fn group_floats(
    words: &[u32],
    regions: &Regions,
    tile: usize,
    step: usize,
    quarter: usize,
    #[comptime] group: usize,
    #[comptime] spec: Spec,
    #[comptime] minimum: bool,
) -> Four<f32> {
    let header = block_header(regions, tile, step, spec);
    block_floats(words, header, quarter, spec, minimum)
        * sub_floats(words, header, step, quarter, group, spec, minimum)
}

#[cube]
pub fn look_up(table: &Shared<[u32]>, codes: Four<u32>) -> Four<u32> {
    let mut entries = Four::<u32>::empty();
    #[unroll]
    for lane in 0..4usize {
        entries.insert(lane, table[usize::cast_from(codes.extract(lane))]);
    }
    entries
}

#[cube]
pub fn byte_of(codes: Four<u32>, #[comptime] byte: usize) -> Four<u32> {
    (codes >> Four::new(comptime!(8 * byte as u32))) & Four::new(0xffu32)
}

/// The levels of code `byte` of a quad. `table` holds the bits of each level as an f32.
#[cube]
pub fn float_levels(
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
