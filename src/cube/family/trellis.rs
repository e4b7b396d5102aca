//! Reads one level of a matrix of trellis codes, times its row's scale.

use burn_quant_kernels::format::scheme::ScaleDtype;
use burn_quant_kernels::format::trellis::{COIL, FLIP_TAPS, LOWEST_TAPS, MEMORY};
use burn_quant_kernels::format::{LANES, STEP, Trellis, TrellisLayout};
use cubecl::prelude::*;

use crate::cube::numbers::{bytes_at, float_at, unsigned_level};
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};

impl CubeFamily for TrellisLayout {
    fn view(&self) -> KernelView {
        let regions = Regions {
            scales_at: self.scales_at() / 4,
            tables_at: self.levels_at() / 4,
            blocks: self.stored_rows.div_ceil(LANES),
            ..Regions::default()
        };
        KernelView::of_matrix(self, Decoder::Trellis(self.format), regions)
    }
}

/// The sum of the path bits that `taps` names. `first` is the row's first word, and a step has `stride` of them.
#[cube]
fn path_sum(
    words: &[u32],
    first: usize,
    stride: usize,
    steps: usize,
    col: usize,
    #[comptime] taps: u32,
) -> u32 {
    let (step, bit) = (col / STEP, col % 4 * 8 + col % STEP / 4);
    let (start, mut sum) = (step / COIL * COIL, 0u32);
    let len = min(steps - start, COIL.runtime());
    let place = bit * len + step - start;
    #[unroll]
    for age in 0..comptime!(MEMORY + 1) {
        if comptime!(taps >> age & 1 == 1) {
            if step >= start + age {
                sum ^= words[first + (step - age) * stride] >> u32::cast_from(bit);
            } else if place >= age {
                sum ^= words[first + (start + (place - age) % len) * stride]
                    >> u32::cast_from((place - age) / len);
            } else if start > 0 {
                sum ^= words[first + (start + place - age) * stride] >> 31;
            }
        }
    }
    sum & 1
}

#[cube]
pub fn trellis_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] format: Trellis,
) -> f32 {
    let (tile, mut lines, mut bits) = (row / LANES, 0usize, 0usize);
    #[unroll]
    for grade in 0..comptime!(format.grades().count()) {
        let (eighths, own) = comptime!(format.grades().nth(grade).expect("they are so many"));
        let start = (comptime!(eighths.start) * regions.blocks).div_ceil(8);
        let end = (comptime!(eighths.end) * regions.blocks).div_ceil(8);
        lines += (clamp(tile, start, end) - start) * comptime!(own.bits());
        bits = select(tile >= start, comptime!(own.bits()).runtime(), bits);
    }
    let (first, stride) = (lines * regions.steps * LANES + row % LANES, bits * LANES);
    let mut code = path_sum(words, first, stride, regions.steps, col, LOWEST_TAPS);
    for plane in 1..bits {
        let word = words[first + col / STEP * stride + plane * LANES];
        code |=
            ((word >> u32::cast_from(col % 4 * 8 + col % STEP / 4)) & 1) << u32::cast_from(plane);
    }
    let entry = usize::cast_from(code + (1u32 << u32::cast_from(bits)) - 4);
    let flip = path_sum(words, first, stride, regions.steps, col, FLIP_TAPS);
    let level = (bytes_at(words, regions.tables_at, entry) ^ (flip * 0xff) ^ 0x80) & 0xff;
    unsigned_level(level, 128u32) * float_at(words, regions.scales_at, row, ScaleDtype::BF16)
}
