//! The extent of a layout whose blocks run along rows, as those of all families but one do.

use core::ops::Range;

use super::Format;

/// A range of the rows in a buffer. Each family says where their bytes lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MatrixLayout<F> {
    pub format: F,
    pub rows: usize,
    pub cols: usize,
    /// The buffer's rows before these, which are whole tiles.
    pub first_row: usize,
    /// All of the buffer's rows.
    pub stored_rows: usize,
}

impl<F: Copy + Into<Format>> MatrixLayout<F> {
    /// A whole buffer. The leading axes all count as rows.
    pub fn new(format: F, shape: &[usize]) -> Self {
        let (&cols, leading) = shape.split_last().expect("a tensor has an axis");
        let rows = leading.iter().product();
        Self { format, rows, cols, first_row: 0, stored_rows: rows }
    }

    pub fn format(&self) -> Format {
        self.format.into()
    }

    pub fn matrix(&self) -> [usize; 2] {
        [self.rows, self.cols]
    }

    pub fn dims(&self) -> Vec<usize> {
        self.matrix().to_vec()
    }

    pub fn is_window(&self) -> bool {
        self.rows != self.stored_rows
    }

    pub fn row_window(&self, rows: Range<usize>) -> Self {
        Self { rows: rows.len(), first_row: self.first_row + rows.start, ..*self }
    }
}
