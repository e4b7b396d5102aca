//! Splits the input's rows into the bands that a kernel multiplies at once.

/// Rows whose values are interleaved, so that a kernel reaches them all from one address.
///
/// A matrix of bands gives `height` items to each position along a row, band after band.
#[derive(Clone, Copy, Debug)]
pub struct Band {
    pub first: usize,
    /// The rows of the input in the band.
    pub rows: usize,
    /// The rows of the kernel: `rows` plus some rows of zeros.
    pub height: usize,
}

impl Band {
    /// The band that starts at `first`, a multiple of `tallest`, in an input of `rows` rows.
    pub fn at(first: usize, rows: usize, tallest: usize) -> Self {
        let rows = tallest.min(rows - first);
        Self { first, rows, height: rows.next_power_of_two().min(tallest) }
    }

    /// The bands that cover `rows`.
    pub fn over(rows: core::ops::Range<usize>, tallest: usize) -> impl Iterator<Item = Self> {
        rows.clone().step_by(tallest).map(move |first| Self::at(first, rows.end, tallest))
    }

    /// The rows of an input with its last band filled up.
    pub fn padded(rows: usize, tallest: usize) -> usize {
        Self::over(rows - rows % tallest..rows, tallest)
            .last()
            .map_or(rows, |band| band.first + band.height)
    }

    /// This band's part of a matrix of bands with `len` items a row.
    #[inline(always)]
    pub fn of<'a, T, const HEIGHT: usize>(&self, matrix: &'a [T], len: usize) -> &'a [[T; HEIGHT]] {
        matrix[self.first * len..][..HEIGHT * len].as_chunks().0
    }
}

/// Builds a matrix of bands, calling `fill` with each band and its part, on `threads` threads.
pub fn build<T: bytemuck::Zeroable + Copy + Send>(
    rows: usize,
    len: usize,
    tallest: usize,
    threads: usize,
    fill: impl Fn(Band, &mut [T]) + Sync,
) -> Vec<T> {
    super::threads::fresh::runs(
        Band::padded(rows, tallest) * len,
        tallest * len,
        threads,
        |first, part| {
            fill(Band::at(first / len, rows, tallest), part);
        },
    )
}
