//! Reads one value of a matrix in F32, F16 or BF16.

use cubecl::prelude::*;

use crate::cube::numbers::float_at;
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions};
use crate::format::scheme::ScaleDtype;
use crate::format::{PlainFormat, PlainLayout};

impl CubeFamily for PlainLayout {
    fn view(&self) -> KernelView {
        let dtype = match self.format {
            PlainFormat::F32 => ScaleDtype::F32,
            PlainFormat::F16 => ScaleDtype::F16,
            PlainFormat::BF16 => ScaleDtype::BF16,
        };
        KernelView::of_matrix(self, Decoder::Plain(dtype), Regions::default())
    }
}

#[cube]
pub fn plain_value(
    words: &[u32],
    regions: &Regions,
    row: usize,
    col: usize,
    #[comptime] dtype: ScaleDtype,
) -> f32 {
    float_at(words, 0usize, row * regions.cols + col, dtype)
}
