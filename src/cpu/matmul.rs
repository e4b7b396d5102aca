//! Picks the kernel for a product.

use super::float::{self, Source};
use super::grid::{GridMatrix, Panels};
use super::int8::{self, Multiplier, Projection, kernel};
use super::isa::{AnyIsa, Dots, Isa, with_dots, with_isa};
use super::scaled::ScaledMatrix;
use super::unpack::Stored;
use crate::format::{Layout, Product, with_plain_codec, with_tiled_codec};

/// With fewer rows, turning a grid into tiles costs more than integers save.
pub const PANEL_ROWS: usize = 8;

/// Multiplies the rows of `input` by a packed matrix.
pub fn linear(
    isa: AnyIsa,
    layout: &Layout,
    bytes: &[u8],
    product: Product,
    (rows, input): (usize, &[f32]),
) -> Vec<f32> {
    let outputs = product.lengths(layout.matrix()).1;
    let is_empty = input.is_empty() || outputs == 0;
    if !is_empty && let Some(weight) = multiplier(isa, layout, bytes, product, rows) {
        return int8::products(isa, &[Projection { weight, gate: None }], input).remove(0);
    }
    let mut out = vec![0.0; rows * outputs];
    if !is_empty {
        with_isa!(isa, isa => with_source(layout, bytes, &mut |source, lines_are_cols| {
            match lines_are_cols != product.sums_rows {
                true => float::sum_lines(isa, source, input, &mut out),
                false => float::sum_lanes(isa, source, input, &mut out),
            }
        }));
    }
    out
}

/// The integer kernel for a product of `rows` rows, if it allows one and there is one.
pub fn multiplier<'a>(
    isa: AnyIsa,
    layout: &'a Layout,
    bytes: &'a [u8],
    product: Product,
    rows: usize,
) -> Option<Box<dyn Multiplier + 'a>> {
    if !product.compute.allows_integers() {
        return None;
    }
    with_dots!(isa, dots => multiplier_with(dots, layout, bytes, product, rows))
}

fn multiplier_with<'a, D: Dots>(
    dots: D,
    layout: &'a Layout,
    bytes: &'a [u8],
    Product { sums_rows, compute }: Product,
    rows: usize,
) -> Option<Box<dyn Multiplier + 'a>> {
    Some(match layout {
        Layout::Tiled(tiles) if !sums_rows => {
            with_tiled_codec!(tiles.format, C => kernel(dots, Stored::<_, C>::new(tiles, bytes), compute))
        }
        Layout::Scaled(scaled) if !sums_rows => {
            kernel(dots, ScaledMatrix::new(scaled, bytes).in_integers(dots.isa())?, compute)
        }
        Layout::Grid(grid) if rows >= PANEL_ROWS => {
            let (matrix, sums_lines) = GridMatrix::new(grid, bytes, sums_rows);
            kernel(dots, Panels::new(dots.isa(), matrix, sums_lines)?, compute)
        }
        _ => return None,
    })
}

/// Calls `body` with the matrix as a source of the float kernel, and whether its lines are columns.
pub(super) fn with_source<I: Isa>(
    layout: &Layout,
    bytes: &[u8],
    body: &mut dyn FnMut(&dyn Source<I>, bool),
) {
    match layout {
        Layout::Tiled(tiles) => {
            with_tiled_codec!(tiles.format, C => body(&Stored::<_, C>::new(tiles, bytes), true))
        }
        Layout::Plain(plain) => {
            with_plain_codec!(plain.format, C => body(&Stored::<_, C>::new(plain, bytes), false))
        }
        Layout::Coded(coded) => body(&Stored::<_, ()>::new(coded, bytes), false),
        Layout::Scaled(scaled) => body(&ScaledMatrix::new(scaled, bytes), true),
        Layout::Grid(grid) => {
            let (matrix, lines_are_cols) = GridMatrix::new(grid, bytes, false);
            body(&matrix, lines_are_cols);
        }
    }
}
