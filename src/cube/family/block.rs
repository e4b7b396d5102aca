//! Reads one value of a matrix in one of GGUF's block formats.

use burn_quant_kernels::format::scheme::ScaleDtype;
use burn_quant_kernels::format::{BlockLayout, LANES, Levels, STEP, Scale, Spec, Subs};
use cubecl::prelude::*;

use crate::cube::numbers::{
    Minifloat, bytes_at, float_at, signed_field, unsigned_level, widen, widen_scale,
};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};

impl CubeFamily for BlockLayout {
    fn view(&self) -> KernelView {
        let (headers_at, row_blocks) = (self.headers_at() / 4, self.blocks());
        let regions = Regions { headers_at, row_blocks, ..Regions::default() };
        KernelView::of_matrix(self, Decoder::Block(self.format.spec()), regions)
    }
}

/// Four entries of a format's table.
pub fn table_word(spec: Spec, index: usize) -> u32 {
    u32::from_le_bytes(core::array::from_fn(|byte| spec.level((4 * index + byte) as u8) as u8))
}

/// A table's entry in the low byte.
#[cube]
pub fn table_entry(code: u32, #[comptime] spec: Spec) -> u32 {
    let even = (code & 4) == 0;
    let low = select(
        even,
        comptime!(table_word(spec, 0)).runtime(),
        comptime!(table_word(spec, 1)).runtime(),
    );
    let high = select(
        even,
        comptime!(table_word(spec, 2)).runtime(),
        comptime!(table_word(spec, 3)).runtime(),
    );
    (select(code < 8, low, high) >> ((code & 3) * 8)) & 0xff
}

/// The offset of evenly spaced levels, or `None` for a table.
pub fn linear_offset(spec: Spec) -> Option<u32> {
    match spec.levels {
        Levels::Linear { offset } => Some(offset.into()),
        Levels::Table(_) => None,
    }
}

#[cube]
fn plane_bits(
    words: &[u32],
    step_word: usize,
    within: usize,
    #[comptime] bits: usize,
    #[comptime] below: usize,
) -> u32 {
    let quad = within / 4;
    let word = words[step_word + (below + quad % bits) * LANES];
    ((word >> u32::cast_from(within % 4 * 8 + quad / bits * bits)) & comptime!((1u32 << bits) - 1))
        << comptime!(below as u32)
}

/// The sub-scale in the low byte of `byte`.
#[cube]
pub fn sub_scale(byte: u32, #[comptime] spec: Spec) -> f32 {
    if comptime!(spec.subs == Subs::HalvedE4M3) {
        widen(byte & 0x7f, comptime!(Minifloat { largest: 0x7f, ..Minifloat::E4M3 })) * 0.5f32
    } else if comptime!(spec.subs == Subs::Nibbles) {
        unsigned_level(byte & 0xf, 0u32)
    } else if comptime!(matches!(spec.subs, Subs::Bytes(0, _))) {
        // One instruction picks the byte and converts it.
        f32::cast_from(byte & 0xff)
    } else {
        signed_field(byte, 0u32, 8u32)
    }
}

#[cube]
pub fn sub_minimum(byte: u32, #[comptime] spec: Spec) -> f32 {
    if comptime!(spec.subs == Subs::Nibbles) {
        sub_scale(byte >> 4, spec)
    } else {
        sub_scale(byte, spec)
    }
}

#[cube]
pub fn power_of_two(byte: u32) -> f32 {
    widen_scale(byte, ScaleDtype::UE8M0) * 0.5f32
}

#[cube]
pub fn tile_code(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] spec: Spec,
) -> u32 {
    let (tile, lane) = (row / LANES, row % LANES);
    let step_word = (tile * regions.steps + col / STEP) * comptime!(spec.bits * LANES) + lane;
    let mut code = plane_bits(words, step_word, col % STEP, comptime!(spec.planes().0), 0usize);
    if comptime!(spec.planes().1 > 0) {
        code |= plane_bits(
            words,
            step_word,
            col % STEP,
            comptime!(spec.planes().1),
            comptime!(spec.planes().0),
        );
    }
    code
}

#[cube]
pub fn block_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] spec: Spec,
) -> f32 {
    let (tile, lane) = (row / LANES, row % LANES);
    let code = tile_code(words, regions, row, col, spec);
    let level = if comptime!(linear_offset(spec).is_some()) {
        unsigned_level(code, comptime!(linear_offset(spec).unwrap_or(0)))
    } else {
        signed_field(table_entry(code, spec), 0u32, 8u32)
    };

    let header = regions.headers_at
        + (tile * regions.row_blocks + col / comptime!(spec.block))
            * comptime!(spec.header_bytes() / 4);
    let group = col % comptime!(spec.block) / comptime!(spec.group);
    let sub_at = comptime!(spec.sub_scales_at(0))
        + group * comptime!(spec.sub_scales_at(1) - spec.sub_scales_at(0))
        + lane;
    let mut scale = 1f32.runtime();
    if comptime!(spec.scale == Scale::F16) {
        scale = float_at(words, header, lane, ScaleDtype::F16);
    }
    if comptime!(spec.scale == Scale::PowerOfTwo) {
        scale = power_of_two(bytes_at(words, header, lane));
    }
    if comptime!(spec.subs.exist()) {
        scale *= sub_scale(bytes_at(words, header, sub_at), spec);
    }
    let mut value = scale * level;
    if comptime!(spec.minimum) {
        let mut minimum =
            float_at(words, header + comptime!(spec.minimums_at() / 4), lane, ScaleDtype::F16);
        if comptime!(spec.subs.exist()) {
            let further = comptime!(spec.sub_minimums_at(0) - spec.sub_scales_at(0));
            minimum *= sub_minimum(bytes_at(words, header, sub_at + further), spec);
        }
        value -= minimum;
    }
    value
}
