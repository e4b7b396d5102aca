//! Decodes some columns of a packed matrix, for a table that is packed the other way round.

use bytemuck::{cast_slice, zeroed_vec};

use super::float::{Source, Vector};
use super::isa::{AnyIsa, Isa, with_isa};
use super::matmul::{Matrix, with_source};
use super::threads::{for_each_patch, threads_for};
use crate::format::{Compute, LANES, Layout, Product, STEP};

/// Writes each of `cols` as a row of `out`.
pub fn columns(isa: AnyIsa, layout: &Layout, bytes: &[u8], cols: &[usize], out: &mut [f32]) {
    // A rotation mixes the columns, so each is the product with a row that holds a single one.
    if let (Layout::Rotated(_), [rows, len]) = (layout, layout.matrix()) {
        for (cols, out) in cols.chunks(STEP).zip(out.chunks_mut(STEP * rows)) {
            let ones = Vec::from_iter(
                cols.iter().flat_map(|&col| (0..len).map(move |at| f32::from(at == col))),
            );
            let product = Product::forward(Compute::Exact);
            out.copy_from_slice(&Matrix::new(layout, bytes).linear(
                isa,
                product,
                (cols.len(), &ones),
            ));
        }
        return;
    }
    let places = layout.order(bytes).map(|order| cols.iter().map(|&col| order[col] as usize));
    let places = places.map(Vec::from_iter);
    let cols = places.as_deref().unwrap_or(cols);
    with_isa!(isa, isa => with_source(layout, bytes, &mut |source, lines_are_cols| {
        decode(isa, source, lines_are_cols, cols, out);
    }));
}

fn decode<I: Isa>(
    isa: I,
    source: &dyn Source<I>,
    lines_are_cols: bool,
    cols: &[usize],
    out: &mut [f32],
) {
    let [lines, lanes] = source.extent();
    // A source decodes no less than a step, along its lines or across them.
    let (rows, threads) =
        (if lines_are_cols { lanes } else { lines }, threads_for(STEP * out.len()));
    let scratch = || zeroed_vec::<Vector>(STEP * rows.div_ceil(LANES));
    for_each_patch(out, rows, [1, rows], threads, scratch, |piece, mut patch| {
        let index = patch.rows().start;
        let (first, within) = (cols[index] / STEP * STEP, cols[index] % STEP);
        let out = patch.row_mut(index);
        if lines_are_cols {
            let stride = rows.div_ceil(LANES);
            source.decode(isa, first..lines.min(first + STEP), 0..stride, piece, stride);
            out.copy_from_slice(&cast_slice(&piece[within * stride..])[..rows]);
        } else {
            let vectors = first / LANES..lanes.min(first + STEP).div_ceil(LANES);
            source.decode(isa, 0..rows, vectors, piece, STEP / LANES);
            let steps = cast_slice::<_, f32>(piece).chunks_exact(STEP);
            out.iter_mut().zip(steps).for_each(|(out, step)| *out = step[within]);
        }
    });
}
