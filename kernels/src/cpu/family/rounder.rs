//! Encoders that take one column at a time, so that a column's error can move those after it.

use crate::format::{LANES, Lanes};

/// Encodes a matrix with a row for each output.
pub trait Rounder: Sync {
    /// Starts on up to sixteen of its rows, which are the lanes.
    fn tile<'a>(&'a self, rows: &'a [usize]) -> Box<dyn TileRounder + 'a>;

    /// Fills a buffer of zeros, from the bytes of all rows in order.
    fn fill(&self, rows: Vec<u8>, buffer: &mut [u8]);
}

pub trait TileRounder {
    /// Chooses the scales of the block that starts at column `first`, before any of it is rounded.
    /// A `Grid` has chosen all of them beforehand.
    fn choose_scales(&mut self, _first: usize, _targets: &[Lanes], _importance: &[f32]) {}

    /// Keeps the nearest code to each target, and gives the values that those stand for.
    fn round(&mut self, column: usize, targets: Lanes) -> Lanes;

    /// Each row's bytes, for [`Rounder::fill`].
    fn finish(self: Box<Self>) -> Vec<Vec<u8>>;
}

/// A matrix whose scales are all chosen.
pub trait Grid: Sync {
    fn cols(&self) -> usize;

    /// The nearest code at a place, and its value.
    fn nearest(&self, row: usize, column: usize, target: f32) -> (u8, f32);

    /// Fills a buffer of zeros, from a code for each value.
    fn write(&self, codes: Vec<u8>, buffer: &mut [u8]);
}

impl<G: Grid> Rounder for G {
    fn tile<'a>(&'a self, rows: &'a [usize]) -> Box<dyn TileRounder + 'a> {
        Box::new(GridTile { grid: self, rows, codes: vec![vec![0; self.cols()]; rows.len()] })
    }

    fn fill(&self, rows: Vec<u8>, buffer: &mut [u8]) {
        self.write(rows, buffer);
    }
}

struct GridTile<'a, G> {
    grid: &'a G,
    rows: &'a [usize],
    codes: Vec<Vec<u8>>,
}

impl<G: Grid> TileRounder for GridTile<'_, G> {
    fn round(&mut self, column: usize, targets: Lanes) -> Lanes {
        let mut values = [0.0; LANES];
        for (lane, (&row, codes)) in self.rows.iter().zip(&mut self.codes).enumerate() {
            (codes[column], values[lane]) = self.grid.nearest(row, column, targets[lane]);
        }
        values
    }

    fn finish(self: Box<Self>) -> Vec<Vec<u8>> {
        self.codes
    }
}
