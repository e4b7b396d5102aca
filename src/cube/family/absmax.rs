//! Reads one value of a matrix in NF4 or one of its relatives.

use burn_quant_kernels::format::absmax::NESTED_BLOCK;
use burn_quant_kernels::format::{Absmax, AbsmaxLayout, Spec};
use cubecl::prelude::*;

use super::block::tile_code;
use crate::cube::numbers::{Minifloat, bytes_at, widen};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};

impl CubeFamily for AbsmaxLayout {
    fn view(&self) -> KernelView {
        let regions = Regions {
            tables_at: self.tables_at() / 4,
            scales_at: self.scales_at() / 4,
            zeros_at: (self.scales_at() + self.scale_bytes()) / 4,
            block: self.block(),
            blocks: self.blocks(),
            ..Regions::default()
        };
        KernelView::of_matrix(self, Decoder::Absmax(self.format.per_channel()), regions)
    }
}

/// The scale or zero point of a block, from those that start at word `first`.
#[cube]
pub fn number(
    words: &[u32],
    regions: &Regions,
    first: usize,
    block: usize,
    #[comptime] format: Absmax,
) -> f32 {
    if comptime!(format.is_double()) {
        let levels = regions.tables_at
            + comptime!(if format.levels().bits() == 4 { 16usize } else { 0usize });
        let code = usize::cast_from(bytes_at(words, first, block) & 0xff);
        let floats = first + regions.blocks.div_ceil(4usize);
        f32::reinterpret(words[levels + code])
            * f32::reinterpret(words[floats + block / NESTED_BLOCK])
            + f32::reinterpret(words[floats + regions.blocks.div_ceil(NESTED_BLOCK)])
    } else {
        f32::reinterpret(words[first + block])
    }
}

#[cube]
pub fn absmax_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] format: Absmax,
) -> f32 {
    let code =
        tile_code(words, regions, row, col, comptime!(Spec::of_codes(format.levels().bits())));
    let level = if comptime!(format.levels().bits() == 4) {
        f32::reinterpret(words[regions.tables_at + usize::cast_from(code)])
    } else {
        widen(code, Minifloat::E4M3)
    };
    let block = (row * regions.cols + col) / regions.block;
    let mut value = level * number(words, regions, regions.scales_at, block, format);
    if comptime!(format.has_zero_point()) {
        value += number(words, regions, regions.zeros_at, block, format);
    }
    value
}
