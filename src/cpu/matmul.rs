//! Picks the kernel for a product.

use super::family::{CpuFamily, SourceUser};
use super::int8::{self, Multiplier, Projection};
use super::isa::{AnyIsa, Isa, with_dots, with_isa};
use super::{float, order};
use crate::format::{Layout, Product, with_family};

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
    if is_empty {
        return out;
    }
    let (order, mut arranged) = (layout.order(bytes), Vec::new());
    if let Some(order) = order.filter(|_| !product.sums_rows) {
        arranged.resize(input.len(), 0.0);
        let rows = input.chunks(order.len()).zip(arranged.chunks_mut(order.len()));
        rows.for_each(|(row, out)| order::arrange(order, row, out));
    }
    let input = if arranged.is_empty() { input } else { &arranged };
    with_isa!(isa, isa => with_source(layout, bytes, &mut |source, lines_are_cols| {
        match lines_are_cols != product.sums_rows {
            true => float::sum_lines(isa, source, input, &mut out),
            false if product.sums_rows && source.runs_down() && rows >= float::MANY_ROWS => {
                float::sum_lines(isa, &float::Turned(source), input, &mut out);
            }
            false => float::sum_lanes(isa, source, input, &mut out),
        }
    }));
    if let Some(order) = order.filter(|_| product.sums_rows) {
        order::restore(order, &mut out);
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
    with_dots!(isa, dots => {
        with_family!(Layout: layout, layout => layout.multiplier(dots, bytes, product, rows))
    })
}

/// As [`CpuFamily::with_source`].
pub(super) fn with_source<I: Isa>(layout: &Layout, bytes: &[u8], body: SourceUser<'_, I>) {
    with_family!(Layout: layout, layout => layout.with_source(bytes, body));
}
