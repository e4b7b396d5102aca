//! Picks the kernel for a product.

use super::float::{self, Source};
use super::grid::{GridMatrix, Panels};
use super::int8::{self, Kernel, Multiplier, Projection};
use super::isa::{AnyIsa, Dots, Isa, with_dots, with_isa};
use super::scaled::ScaledMatrix;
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
    let rows = input.len() / product.lengths(layout.matrix()).0;
    match multiplier(isa, layout, bytes, product, rows) {
        Some(weight) => int8::products(isa, &[Projection { weight, gate: None }], input, vec![out]),
        None => with_isa!(isa, isa => in_floats(isa, layout, bytes, product.sums_rows, input, out)),
    }
}

/// The integer kernel for a product of `rows` rows, if it allows one and there is one.
pub fn multiplier<'a>(
    isa: AnyIsa,
    layout: &'a Layout,
    bytes: &'a [u8],
    product: Product,
    rows: usize,
) -> Option<Box<dyn Multiplier + 'a>> {
    if product.compute != Compute::Int8 {
        return None;
    }
    with_dots!(isa, dots => multiplier_with(dots, layout, bytes, product.sums_rows, rows))
}

fn multiplier_with<'a, D: Dots>(
    dots: D,
    layout: &'a Layout,
    bytes: &'a [u8],
    sums_rows: bool,
    rows: usize,
) -> Option<Box<dyn Multiplier + 'a>> {
    Some(match layout {
        Layout::Tiled(tiles) if !sums_rows => {
            with_tiled_codec!(tiles.format, C => Box::new(Kernel(dots, Stored::<_, C>::new(tiles, bytes))))
        }
        Layout::Scaled(scaled) if !sums_rows => {
            Box::new(Kernel(dots, ScaledMatrix::new(scaled, bytes).in_integers(dots.isa())?))
        }
        Layout::Grid(grid) if rows >= PANEL_ROWS => {
            let (matrix, sums_lines) = GridMatrix::new(grid, bytes, sums_rows);
            Box::new(Kernel(dots, Panels::new(dots.isa(), matrix, sums_lines)?))
        }
        _ => return None,
    })
}

fn in_floats<I: Isa>(
    isa: I,
    layout: &Layout,
    bytes: &[u8],
    sums_rows: bool,
    input: &[f32],
    out: &mut [f32],
) {
    let mut float = |source: &dyn Source<I>, sums_lines: bool| match sums_lines {
        true => float::sum_lines(isa, source, input, out),
        false => float::sum_lanes(isa, source, input, out),
    };
    match layout {
        Layout::Tiled(tiles) => {
            with_tiled_codec!(tiles.format, C => float(&Stored::<_, C>::new(tiles, bytes), !sums_rows))
        }
        Layout::Plain(plain) => {
            with_plain_codec!(plain.format, C => float(&Stored::<_, C>::new(plain, bytes), sums_rows))
        }
        Layout::Coded(coded) => float(&Stored::<_, ()>::new(coded, bytes), sums_rows),
        Layout::Scaled(scaled) => float(&ScaledMatrix::new(scaled, bytes), !sums_rows),
        Layout::Grid(grid) => {
            let (matrix, sums_lines) = GridMatrix::new(grid, bytes, sums_rows);
            float(&matrix, sums_lines);
        }
    }
}
