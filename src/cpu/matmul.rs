//! Picks the kernel for a product.

use super::float::{self, PlainSource, Source, TileSource};
use super::int8;
use super::isa::{AnyIsa, Isa, with_isa};
use crate::format::{Compute, Layout, Product, with_plain_codec, with_tiled_codec};

/// Multiplies the rows of `input` by a packed matrix, and overwrites all of `out`.
pub fn matmul(
    isa: AnyIsa,
    layout: &Layout,
    bytes: &[u8],
    product: Product,
    input: &[f32],
    out: &mut [f32],
) {
    if input.is_empty() || out.is_empty() {
        return out.fill(0.0);
    }
    with_isa!(isa, isa => matmul_with(isa, layout, bytes, product, input, out));
}

fn matmul_with<I: Isa>(
    isa: I,
    layout: &Layout,
    bytes: &[u8],
    product: Product,
    input: &[f32],
    out: &mut [f32],
) {
    let float = |source: &dyn Source, sums_lines: bool, out: &mut [f32]| match sums_lines {
        true => float::sum_lines(isa, source, input, out),
        false => float::sum_lanes(isa, source, input, out),
    };
    match layout {
        Layout::Tiled(tiles) => with_tiled_codec!(tiles.format, C => match product {
            Product { sums_rows: false, compute: Compute::Int8 } => int8::product::<I, C>(isa, tiles, bytes, input, out),
            _ => float(&TileSource::<I, C>::new(isa, tiles, bytes), !product.sums_rows, out),
        }),
        Layout::Plain(plain) => with_plain_codec!(plain.format, C => {
            float(&PlainSource::<I, C>::new(isa, plain, bytes), product.sums_rows, out);
        }),
    }
}
