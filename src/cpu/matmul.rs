//! Picks the kernel for a product.

use super::float::{self, Source};
use super::grid::{GridMatrix, Panels};
use super::int8;
use super::isa::{AnyIsa, Isa, with_isa};
use super::unpack::Stored;
use crate::format::{Compute, Layout, Product, with_plain_codec, with_tiled_codec};

/// With fewer rows, turning a grid into tiles costs more than integers save.
pub const PANEL_ROWS: usize = 8;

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
    let float = |source: &dyn Source<I>, sums_lines: bool, out: &mut [f32]| match sums_lines {
        true => float::sum_lines(isa, source, input, out),
        false => float::sum_lanes(isa, source, input, out),
    };
    match layout {
        Layout::Tiled(tiles) => with_tiled_codec!(tiles.format, C => match product {
            Product { sums_rows: false, compute: Compute::Int8 } => int8::product(isa, &Stored::<_, C>::new(tiles, bytes), input, out),
            _ => float(&Stored::<_, C>::new( tiles, bytes), !product.sums_rows, out),
        }),
        Layout::Plain(plain) => with_plain_codec!(plain.format, C => {
            float(&Stored::<_, C>::new(plain, bytes), product.sums_rows, out);
        }),
        Layout::Grid(grid) => {
            let (matrix, sums_lines) = GridMatrix::new(grid, bytes, product.sums_rows);
            let rows = input.len() / product.lengths(layout.matrix()).0;
            match Panels::new(isa, &matrix, sums_lines) {
                Some(panels) if product.compute == Compute::Int8 && rows >= PANEL_ROWS => {
                    int8::product(isa, &panels, input, out)
                }
                _ => float(&matrix, sums_lines, out),
            }
        }
    }
}
