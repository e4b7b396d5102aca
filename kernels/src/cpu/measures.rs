//! What the rounding of activations goes by in a weight.
//!
//! Some rows of a matrix give exactly their part of its product only if they round as the whole does.

use super::int8::Columns;
use super::rotated::RotatedMatrix;
use super::{AnyIsa, Matrix};
use crate::format::{Compute, Layout, Product};

#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub enum Measures {
    Columns(Columns),
    LongestHalf(f32),
}

impl Matrix<'_> {
    /// Those of its forward products, if these round. It is not empty.
    pub fn measures(self, isa: AnyIsa) -> Option<Measures> {
        if let Layout::Rotated(layout) = self.layout {
            let matrix = RotatedMatrix::new(layout, self.bytes, self.memo);
            return Some(Measures::LongestHalf(matrix.longest_half(isa, 0.0)));
        }
        // Some formats have an integer kernel only for few rows, or only for many.
        let kernel = |rows| self.multiplier(isa, Product::forward(Compute::Int8), rows);
        kernel(1).or_else(|| kernel(64)).map(|kernel| Measures::Columns(kernel.columns().clone()))
    }

    /// Keeps a whole matrix's in its memo, which no product has used yet.
    pub fn take_measures(self, isa: AnyIsa, measures: &Measures) {
        match (self.layout, measures, self.memo) {
            (layout, ..) if layout.matrix().contains(&0) => {}
            (Layout::Rotated(layout), &Measures::LongestHalf(least), memo) => {
                RotatedMatrix::new(layout, self.bytes, memo).longest_half(isa, least);
            }
            (Layout::Rotated(_), ..) | (_, Measures::LongestHalf(_), _) | (.., None) => {}
            (layout, Measures::Columns(columns), Some(memo)) => {
                memo.get(layout, false, || columns.clone());
            }
        }
    }
}
