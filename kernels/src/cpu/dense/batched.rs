//! Many small float products, as attention makes them: one for each head of each sequence.
//!
//! ```text
//! for each pair of matrices, on any thread:
//!     copy the right one into columns of vectors, once
//!     for each band of the left one's rows, and each column:
//!         totals[row] += left[row][k] * column[k], over k, in registers
//! ```

use bytemuck::{Zeroable, cast_slice};

use super::Strided;
use super::strided::Matrix;
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::fresh::{self, Blank};
use crate::cpu::threads::threads_for;
use crate::format::LANES;

/// The rows of a band. Their totals, a column's vector and a value fill AVX2's sixteen registers.
pub(super) const BAND: usize = 6;

/// The right operand of a product, as columns that are one vector wide.
#[derive(Default)]
pub(super) struct Columns {
    vectors: Vec<Vector>,
    depth: usize,
}

impl Columns {
    #[inline(always)]
    pub fn fill(&mut self, matrix: Matrix<'_, f32>) {
        let ([depth, cols], [down, across]) = (matrix.dims, matrix.strides);
        self.depth = depth;
        self.vectors.resize(depth * cols.div_ceil(LANES), Vector::zeroed());
        for (first, column) in (0..cols).step_by(LANES).zip(self.vectors.chunks_exact_mut(depth)) {
            let (values, width) = (&matrix.values[first * across..], LANES.min(cols - first));
            if across == 1 && width == LANES {
                for (k, out) in column.iter_mut().enumerate() {
                    out.0.copy_from_slice(&values[k * down..][..LANES]);
                }
                continue;
            }
            // The lanes beyond `width` stay zero, since every matrix of a product has one shape.
            for lane in 0..width {
                let values = &values[lane * across..];
                if down == 1 {
                    column.iter_mut().zip(values).for_each(|(out, &value)| out.0[lane] = value);
                } else {
                    (0..).zip(&mut *column).for_each(|(k, out)| out.0[lane] = values[k * down]);
                }
            }
        }
    }

    /// The vectors in a row of the product.
    pub fn width(&self) -> usize {
        self.vectors.len() / self.depth
    }

    /// Writes the product of a band to `out`, row after row.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    pub fn multiply<I: Isa>(&self, isa: I, band: [&[f32]; BAND], out: &mut [Vector]) {
        let (depth, width) = (self.depth, self.width());
        let [a, b, c, d, e, f] = band;
        let band = [&a[..depth], &b[..depth], &c[..depth], &d[..depth], &e[..depth], &f[..depth]];
        for index in 0..width {
            let (column, mut totals) =
                (&self.vectors[index * depth..][..depth], [isa.splat(0.0); BAND]);
            for k in 0..depth {
                let right = isa.load(&column[k].0);
                for row in 0..BAND {
                    totals[row] = isa.mul_add(isa.splat(band[row][k]), right, totals[row]);
                }
            }
            for row in 0..BAND {
                out[row * width + index].0 = isa.store(totals[row]);
            }
        }
    }
}

/// The rows from `first` on of a matrix whose rows are contiguous. The last stands in for those beyond.
#[inline(always)]
pub(super) fn band<'a>(matrix: &Matrix<'a, f32>, first: usize) -> [&'a [f32]; BAND] {
    let mut band = [matrix.values; BAND];
    for (row, values) in (first..).zip(&mut band) {
        *values = &matrix.values[row.min(matrix.dims[0] - 1) * matrix.strides[0]..];
    }
    band
}

/// Writes the first `rows` rows of a band's product, or all if it has fewer.
#[inline(always)]
pub(super) fn store_band<I: Isa>(isa: I, sums: &[Vector], rows: usize, out: &mut Blank<'_>) {
    for sums in sums.chunks_exact(sums.len() / BAND).take(rows) {
        out.prefetch(isa, BAND, sums.len() * LANES);
        out.push(cast_slice(sums));
    }
}

/// Makes `count` matrices, each on one thread. A value sums `depth` products.
pub(super) fn stack<S>(
    [count, rows, cols, depth]: [usize; 4],
    scratch: impl Fn() -> S + Sync,
    fill: impl Fn(&mut S, usize, &mut Blank<'_>) + Sync,
) -> Vec<f32> {
    let threads = threads_for((count * rows * cols).saturating_mul(depth));
    let fill =
        |scratch: &mut S, _, out: &mut Blank<'_>| fill(scratch, out.rows().start / rows, out);
    fresh::matrices((count * rows, &[cols]), [rows, cols], cols, threads, scratch, fill).remove(0)
}

/// The operands have the same leading axes and no empty one, and `lhs` has contiguous rows.
pub fn batched_matmul(isa: AnyIsa, lhs: &Strided<'_, f32>, rhs: &Strided<'_, f32>) -> Vec<f32> {
    let ([rows, depth], [_, cols]) = (lhs.matrix(0).dims, rhs.matrix(0).dims);
    let scratch = || (Columns::default(), vec![Vector::zeroed(); BAND * cols.div_ceil(LANES)]);
    stack([lhs.matrices(), rows, cols, depth], scratch, |(columns, sums), index, out| {
        let (left, right) = (lhs.matrix(index), rhs.matrix(index));
        with_isa!(isa, isa => isa.run(#[inline(always)] || {
            columns.fill(right);
            for first in (0..rows).step_by(BAND) {
                columns.multiply(isa, band(&left, first), sums);
                store_band(isa, sums, rows - first, out);
            }
        }));
    })
}
