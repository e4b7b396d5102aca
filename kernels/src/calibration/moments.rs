//! Sums of the products of a vector's values with each other: `Σ x xᵀ`.
//!
//! Only squares of `span` values along the diagonal are kept, and of each only the strips that
//! cover its lower half. A strip is stored row by row:
//!
//! ```text
//! +----+
//! |    |            rows 0 to 63, columns 0 to 63
//! +----+----+
//! |         |       rows 64 to 127, columns 0 to 127
//! +---------+----+
//!           |    |  the next square, if the span is 128
//!           +----+
//! ```

use core::ops::Range;

use crate::cpu::cut;
use crate::cpu::threads::map_jobs;
use faer::linalg::matmul::matmul;
use faer::{Accum, Mat, MatMut, MatRef, Par};

use super::store::{Room, Store};
use crate::Result;

const STRIP: usize = 64;

pub struct Moments {
    pub diagonal: Vec<f32>,
    /// With a span of one there is only the diagonal.
    pub span: usize,
    pub products: Store,
}

/// The rows and columns of each strip.
fn strips(len: usize, span: usize) -> impl Iterator<Item = [Range<usize>; 2]> {
    cut(0..if span > 1 { len } else { 0 }, span).flat_map(|square| {
        cut(square.clone(), STRIP).map(move |rows| [rows.clone(), square.start..rows.end])
    })
}

/// Adds the square of each value of some rows to its column's sum.
pub fn add_squares(sums: &mut [f32], rows: &[f32]) {
    let mut own = vec![0.0; sums.len()];
    for row in rows.chunks_exact(sums.len()) {
        own.iter_mut().zip(row).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
}

impl Moments {
    pub fn zeros(len: usize, span: usize, room: &mut Room) -> Result<Self> {
        let products = room.zeros(Self::products_len(len, span))?;
        Ok(Self { diagonal: vec![0.0; len], span, products })
    }

    pub fn of_diagonal(diagonal: Vec<f32>) -> Self {
        Self { diagonal, span: 1, products: Store::Memory(Vec::new()) }
    }

    pub fn products_len(len: usize, span: usize) -> usize {
        strips(len, span).map(|[rows, cols]| rows.len() * cols.len()).sum()
    }

    #[allow(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.diagonal.len()
    }

    pub fn trace(&self) -> f64 {
        self.diagonal.iter().copied().map(f64::from).sum()
    }

    /// Adds vectors that lie one after another.
    pub fn add(&mut self, vectors: &[f32], room: &mut Room) -> Result<()> {
        add_squares(&mut self.diagonal, vectors);
        let len = self.len();
        self.add_products(MatRef::from_column_major_slice(vectors, len, vectors.len() / len), room)
    }

    /// Adds the columns of a matrix that lies row by row.
    pub fn add_columns(&mut self, matrix: &[f32], room: &mut Room) -> Result<()> {
        let (len, count) = (self.len(), matrix.len() / self.len());
        for (sum, row) in self.diagonal.iter_mut().zip(matrix.chunks_exact(count)) {
            *sum += row.iter().map(|value| value * value).sum::<f32>();
        }
        self.add_products(MatRef::from_row_major_slice(matrix, len, count), room)
    }

    /// Each strip is one thread's work, so their number does not change a sum.
    fn add_products(&mut self, vectors: MatRef<'_, f32>, room: &mut Room) -> Result<()> {
        let (len, span) = (self.len(), self.span);
        room.update(&mut self.products, |mut rest| {
            let with_sums = |[rows, cols]: [Range<usize>; 2]| {
                let sums = rest.split_off_mut(..rows.len() * cols.len());
                (rows, cols, sums.expect("the store has every strip"))
            };
            map_jobs(strips(len, span).map(with_sums), |_, (rows, cols, sums)| {
                let sums = MatMut::from_column_major_slice_mut(sums, cols.len(), rows.len());
                let [rows, cols] = [rows, cols].map(|part| vectors.get(part, ..));
                matmul(sums, Accum::Add, cols, rows.transpose(), 1.0, Par::Seq);
            });
        })
    }

    /// Some `share` of these, and the rest of `other`, with the trace of `other`. If that has another span, all is of these.
    pub fn blended(&self, share: f32, other: &Self) -> Result<Self> {
        let share = if other.span == self.span { share } else { 1.0 };
        let own = share * (other.trace() / self.trace()) as f32;
        let blend = |these: &[f32], others: &[f32]| {
            let others = others.iter().chain(core::iter::repeat(&0.0));
            these.iter().zip(others).map(|(a, b)| own * a + (1.0 - share) * b).collect()
        };
        let products = Store::Memory(blend(&self.products.read()?, &other.products.read()?));
        Ok(Self { diagonal: blend(&self.diagonal, &other.diagonal), span: self.span, products })
    }

    /// The squares along the diagonal, whole and divided by `unit`. A span of one has none.
    pub fn squares(&self, unit: f32) -> Result<Vec<Mat<f32>>> {
        let (products, mut squares) = (self.products.read()?, Vec::new());
        let mut products = products.iter();
        for [rows, cols] in strips(self.len(), self.span) {
            if rows.start == cols.start {
                let len = self.span.min(self.len() - cols.start);
                squares.push(Mat::zeros(len, len));
            }
            let square = squares.last_mut().expect("a square starts with a strip");
            for row in rows.start - cols.start..rows.end - cols.start {
                for (col, product) in (0..cols.len()).zip(&mut products) {
                    (square[(row, col)], square[(col, row)]) = (product / unit, product / unit);
                }
            }
        }
        Ok(squares)
    }
}
