//! Picks the kernel for a product.

use super::dense::{Strided, combine};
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
    linear(isa, layout, bytes, product, input, None, out);
}

/// As [`matmul`], and adds a bias to each row.
pub fn linear(
    isa: AnyIsa,
    layout: &Layout,
    bytes: &[u8],
    product: Product,
    input: &[f32],
    bias: Option<&[f32]>,
    out: &mut [f32],
) {
    if input.is_empty() || out.is_empty() {
        out.fill(0.0);
    } else if let Some(weight) =
        multiplier(isa, layout, bytes, product, input.len() / product.lengths(layout.matrix()).0)
    {
        return int8::products(isa, &[Projection { weight, gate: None, bias }], input, vec![out]);
    } else {
        with_isa!(isa, isa => with_source(layout, bytes, &mut |source, lines_are_cols| {
            match lines_are_cols != product.sums_rows {
                true => float::sum_lines(isa, source, input, out),
                false => float::sum_lanes(isa, source, input, out),
            }
        }));
    }
    if let Some(bias) = bias.filter(|_| !out.is_empty()) {
        let dims = vec![out.len() / bias.len(), bias.len()];
        combine(isa, out, &Strided { values: bias, dims, strides: vec![0, 1] }, |x, bias| x + bias);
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
