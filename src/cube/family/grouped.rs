//! Reads one value of a matrix in a [`Grouped`] format.

use burn_quant_kernels::format::grouped::{Codes, Offset, ScaleType};
use burn_quant_kernels::format::scheme::ScaleDtype;
use burn_quant_kernels::format::{Grouped, GroupedLayout, LANES, STEP, Spec};
use cubecl::prelude::*;

use super::block::tile_code;
use crate::cube::numbers::{Minifloat, bytes_at, float_at, unsigned_level, widen};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};

impl CubeFamily for GroupedLayout {
    fn view(&self) -> KernelView {
        let regions = Regions {
            headers_at: self.headers_at() / 4,
            tables_at: self.order_at() / 4,
            block: self.group(),
            row_blocks: self.groups(),
            ..Regions::default()
        };
        KernelView::of_matrix(self, Decoder::Grouped(self.format.by_row()), regions)
    }
}

pub fn scale_dtype(format: Grouped) -> ScaleDtype {
    match format.scale() {
        ScaleType::F16 => ScaleDtype::F16,
        ScaleType::BF16 => ScaleDtype::BF16,
        ScaleType::F32 => ScaleDtype::F32,
    }
}

/// The word that the header of a column's group starts at.
#[cube]
pub fn header_at(regions: &Regions, tile: usize, col: usize, #[comptime] format: Grouped) -> usize {
    regions.headers_at
        + (tile * regions.row_blocks + col / regions.block)
            * comptime!(LANES * format.number_bytes().iter().sum::<usize>() / 4)
}

#[cube]
pub fn grouped_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    input: usize,
    #[comptime] format: Grouped,
) -> f32 {
    let mut col = input;
    if comptime!(format.is_ordered()) {
        col = usize::cast_from(words[regions.tables_at + input]);
    }
    let (tile, lane) = (row / LANES, row % LANES);
    let header = header_at(regions, tile, col, format);
    let offsets = header + comptime!(LANES * format.scale().bytes() / 4);
    let mut level = if comptime!(format.codes() == Codes::E4M3) {
        let column = (tile * regions.steps * STEP + col) * comptime!(LANES / 4);
        widen(bytes_at(words, column, lane), Minifloat::E4M3)
    } else {
        let code = tile_code(words, regions, row, col, comptime!(Spec::of_codes(format.bits())));
        unsigned_level(code, comptime!(u32::from(format.usual_zero())))
    };
    if comptime!(format.has_zero_points()) {
        level -= unsigned_level(bytes_at(words, offsets, lane) & 0xff, 0u32);
    }
    let mut value = level * float_at(words, header, lane, comptime!(scale_dtype(format)));
    if comptime!(format.offset() == Offset::Bias) {
        value += float_at(words, offsets, lane, comptime!(scale_dtype(format)));
    }
    value
}
