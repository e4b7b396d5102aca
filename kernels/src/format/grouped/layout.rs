//! How a matrix in a [`Grouped`] format lies in memory.
//!
//! The buffer holds the codes of every tile, the headers of every tile, and any order.
//!
//! - Integer codes lie as a block format's do. FP8 has sixteen bytes for each column, one a row.
//! - A group's header is its 16 scales, and then its 16 zero points or biases.
//! - The order is a `u32` for each input, which says where in a row its code lies. A file ends in it too.

use super::Grouped;
use crate::format::{FamilyLayout, LANES, Line, MatrixLayout, STEP, Tile, TileMut};

pub type GroupedLayout = MatrixLayout<Grouped>;

impl FamilyLayout for GroupedLayout {
    fn memory_bytes(&self) -> usize {
        self.order_at() + self.order_bytes()
    }

    fn file_bytes(&self) -> usize {
        self.rows * self.file_row_bytes() + self.order_bytes()
    }

    fn order_bytes(&self) -> usize {
        if self.format.ordered { size_of::<u32>() * self.cols } else { 0 }
    }
}

impl GroupedLayout {
    /// The values in each group but the last.
    pub fn group(&self) -> usize {
        self.format.group().map_or(self.cols, |group| group.min(self.cols)).max(1)
    }

    /// The groups in a row.
    pub fn groups(&self) -> usize {
        self.cols.div_ceil(self.group())
    }

    fn file_bytes_of(&self, codes: usize) -> usize {
        let numbers = if codes > 0 { self.format.number_bytes().iter().sum() } else { 0 };
        numbers + (codes * self.format.bits()).div_ceil(8)
    }

    pub fn file_group_bytes(&self) -> usize {
        self.file_bytes_of(self.group())
    }

    pub fn file_row_bytes(&self) -> usize {
        self.cols / self.group() * self.file_group_bytes()
            + self.file_bytes_of(self.cols % self.group())
    }

    /// The size of one group's header.
    pub fn header_bytes(&self) -> usize {
        LANES * self.format.number_bytes().iter().sum::<usize>()
    }

    /// The bytes that one tile takes for its codes and for its headers.
    pub fn tile_bytes(&self) -> (usize, usize) {
        let lines = self.cols.div_ceil(STEP) * self.format.bits();
        (lines * size_of::<Line>(), self.groups() * self.header_bytes())
    }

    pub fn headers_at(&self) -> usize {
        self.stored_rows.div_ceil(LANES) * self.tile_bytes().0
    }

    pub fn order_at(&self) -> usize {
        self.headers_at() + self.stored_rows.div_ceil(LANES) * self.tile_bytes().1
    }

    #[inline]
    pub fn tile<'a>(&self, bytes: &'a [u8], index: usize) -> Tile<'a> {
        Tile::among(bytes, self, self.tile_bytes(), index)
    }

    /// The tiles of the whole buffer.
    pub fn tiles_mut<'a>(
        &self,
        bytes: &'a mut [u8],
    ) -> impl Iterator<Item = TileMut<'a>> + use<'a> {
        TileMut::all(bytes, self.stored_rows, self.tile_bytes())
    }
}
