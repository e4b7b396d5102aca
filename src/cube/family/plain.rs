//! Reads one value of a matrix in F32, F16 or BF16.

use burn_quant_kernels::format::scheme::ScaleDtype;
use burn_quant_kernels::format::{PlainFormat, PlainLayout};
use cubecl::prelude::*;

use crate::cube::numbers::float_at;
use crate::cube::view::{CubeFamily, Decoder, KernelView, Regions, Strides};

impl CubeFamily for PlainLayout {
    fn view(&self) -> KernelView {
        let dtype = match self.format {
            PlainFormat::F32 => ScaleDtype::F32,
            PlainFormat::F16 => ScaleDtype::F16,
            PlainFormat::BF16 => ScaleDtype::BF16,
        };
        let axis = |len, major_stride| Strides { len, major_stride, block: 1, minor_stride: 0 };
        KernelView {
            decoder: Decoder::Plain(dtype),
            axes: vec![axis(self.rows, self.cols), axis(self.cols, 1)],
            regions: Regions { first_major: self.first_row * self.cols, ..Regions::default() },
        }
    }
}

#[cube]
pub fn plain_value(words: &[u32], index: usize, #[comptime] dtype: ScaleDtype) -> f32 {
    float_at(words, 0usize, index, dtype)
}
