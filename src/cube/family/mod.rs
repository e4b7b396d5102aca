//! Reads one value of any layout. Each family has a file, and a line in [`value_at`].

pub mod absmax;
pub mod block;
mod codebook;
pub mod grouped;
mod plain;
pub mod rotated;
pub mod scheme;
mod trellis;

use burn_quant_kernels::format::{Layout, with_family};
use cubecl::prelude::*;

use self::{
    absmax::absmax_value, block::block_value, codebook::codebook_value, grouped::grouped_value,
    plain::plain_value, scheme::scheme_value, trellis::trellis_value,
};
use super::view::{CubeFamily, Decoder, KernelView, Regions};

pub fn view_of(layout: &Layout) -> KernelView {
    with_family!(Layout: layout, layout => layout.view())
}

/// The value at two indices that count from the view's first value.
#[cube]
pub fn value_at(
    words: &[u32],
    regions: &Regions,
    major: usize,
    minor: usize,
    #[comptime] decoder: Decoder,
) -> f32 {
    let (major, minor) = (regions.first_major + major, regions.first_minor + minor);
    match decoder {
        Decoder::Block(spec) => block_value(words, regions, major, minor, spec),
        Decoder::Codebook(spec) => codebook_value(words, regions, major, minor, spec),
        Decoder::Absmax(format) => absmax_value(words, regions, major, minor, format),
        Decoder::Grouped(format) => grouped_value(words, regions, major, minor, format),
        Decoder::Scheme(spec) => scheme_value(words, regions, major, minor, spec),
        Decoder::Trellis(format) => trellis_value(words, regions, major, minor, format),
        Decoder::Plain(dtype) => plain_value(words, major, dtype),
    }
}
