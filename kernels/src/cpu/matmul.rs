//! A packed matrix, which picks the kernel for each product.

use std::sync::Arc;

use super::family::{CpuFamily, SourceUser};
use super::int8::{self, Multiplier, Projection};
use super::isa::{AnyIsa, Isa, with_dots, with_isa};
use super::rotated::RotatedMatrix;
use super::{float, order};
use crate::format::{Layout, Memo, Product, RotatedLayout, with_family};

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub layout: &'a Layout,
    pub bytes: &'a [u8],
    /// What the values of its blocks are multiplied by.
    pub scale: f32,
    /// Without one, the integer kernel measures the weight anew for each product.
    pub memo: Option<&'a Memo>,
}

impl<'a> Matrix<'a> {
    pub fn new(layout: &'a Layout, bytes: &'a [u8]) -> Self {
        Self { layout, bytes, scale: 1.0, memo: None }
    }

    /// Multiplies the rows of `input` by it.
    pub fn linear(self, isa: AnyIsa, product: Product, (rows, input): (usize, &[f32])) -> Vec<f32> {
        let Self { layout, bytes, scale, .. } = self;
        let outputs = product.lengths(layout.matrix()).1;
        let is_empty = input.is_empty() || outputs == 0;
        if !is_empty && let Some(weight) = self.multiplier(isa, product, rows) {
            return int8::products(isa, &[Projection { weight, gate: None }], input).remove(0);
        }
        let mut out = vec![0.0; rows * outputs];
        if is_empty {
            return out;
        }
        let rotated = <&RotatedLayout>::try_from(layout)
            .ok()
            .map(|layout| RotatedMatrix::new(layout, bytes, self.memo));
        let (order, mut arranged) = (layout.order(bytes), Vec::new());
        if let Some(matrix) = rotated.as_ref().filter(|_| !product.sums_rows) {
            if product.compute.allows_integers() {
                matrix.linear(isa, input, &Vec::new(), &mut out);
                return out;
            }
            arranged = matrix.rotation.apply(isa, input);
        }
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
        if let Some(matrix) = rotated.filter(|_| product.sums_rows) {
            matrix.rotation.restore(isa, &mut out);
        }
        if scale != 1.0 {
            out.iter_mut().for_each(|value| *value *= scale);
        }
        out
    }

    /// The integer kernel for a product of `rows` rows, if it allows one and there is one.
    pub fn multiplier(self, isa: AnyIsa, product: Product, rows: usize) -> Option<Multiplier<'a>> {
        if !product.compute.allows_integers() {
            return None;
        }
        let kernel = with_dots!(isa, dots => {
            with_family!(Layout: self.layout, layout => layout.integer_kernel(dots, self.bytes, product, rows))
        })?;
        let columns = match self.memo {
            Some(memo) => memo.get(self.layout, product.sums_rows, || kernel.columns()),
            None => Arc::new(kernel.columns()),
        };
        Some(Multiplier::new(kernel, columns, self.scale))
    }
}

/// As [`CpuFamily::with_source`].
pub(super) fn with_source<I: Isa>(layout: &Layout, bytes: &[u8], body: SourceUser<'_, I>) {
    with_family!(Layout: layout, layout => layout.with_source(bytes, body));
}
