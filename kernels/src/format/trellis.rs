//! Trellis-coded levels (Marcellin and Fischer, 1990), in two to six bits a weight.
//!
//! A step has a word for each bit. The first is its *path*, and the others are the upper bits of each
//! code. A row's path bits form one *chain*, and each level depends on the six before its own:
//!
//! ```text
//! lowest bit of the code = path[n] ^ path[n - 1] ^ path[n - 6]
//! flip                   = path[n - 2] ^ path[n - 4]
//! level                  = flip ? !levels[code] : levels[code]
//! ```
//!
//! That is Ungerboeck's code of 64 states, in the form without feedback, so decoding has no serial step.
//!
//! The chain winds through a *coil* of steps: the lowest bit of each, then the next bit of each, and so on.
//! Earlier bits are then those of earlier words, and neighbours lie in different blocks of the rotation,
//! which leaves error feedback a tenth less to lose.
//!
//! A buffer has tiles of such words, then a bf16 scale for each row, and then all levels for a GPU to read.

use core::ops::Range;

use super::{FamilyLayout, LANES, Line, MatrixLayout, STEP, Tile, TileMut, Trellis};

/// The path bits that make each of the two, with the newest in the lowest place.
pub const LOWEST_TAPS: u32 = 0o103;
pub const FLIP_TAPS: u32 = 0o024;
/// The earlier path bits that a level depends on.
pub const MEMORY: usize = 6;

pub type TrellisLayout = MatrixLayout<Trellis>;

/// The steps of each coil but a row's last.
pub const COIL: usize = 64;

/// The step and the bit of each place along the chain of a row with so many steps.
pub fn places(steps: usize) -> impl Iterator<Item = [usize; 2]> {
    let coil = move |first: usize| {
        (0..STEP).flat_map(move |bit| (first..steps.min(first + COIL)).map(move |step| [step, bit]))
    };
    (0..steps).step_by(COIL).flat_map(coil)
}

/// The column that a bit of a step's words is for. A byte of each word serves one of every four.
pub const fn column([step, bit]: [usize; 2]) -> usize {
    step * STEP + bit % 8 * 4 + bit / 8
}

#[doc(hidden)]
impl Trellis {
    /// The eighths of the tiles that have each format that is not graded, in order.
    pub fn grades(self) -> impl Iterator<Item = (Range<usize>, Self)> {
        let grades: &[(Range<usize>, isize)] = if self.is_graded() {
            &[(0..1, 2), (1..2, 1), (2..5, 0), (5..8, -1)]
        } else {
            &[(0..8, 0)]
        };
        grades.iter().map(move |(eighths, more)| {
            (eighths.clone(), Self::of(self.bits().saturating_add_signed(*more).clamp(2, 6)))
        })
    }

    /// The levels of all formats. Those of so many bits start at two to that power, less four.
    pub fn all_levels() -> Vec<i8> {
        Self::ALL.map(Self::levels).concat()
    }

    /// Lloyd's method fitted them to Gaussian values, through the encoder.
    pub const fn levels(self) -> &'static [i8] {
        match self.bits() {
            2 => &[-63, -20, 6, 35],
            3 => &[-61, -33, -18, -8, 2, 12, 24, 43],
            4 => &[-128, -86, -63, -48, -36, -26, -16, -7, 2, 11, 20, 30, 41, 54, 72, 102],
            5 => &[
                -124, -95, -79, -68, -59, -52, -46, -40, -35, -30, -25, -20, -16, -12, -8, -4, 1,
                5, 9, 13, 17, 22, 26, 31, 36, 42, 48, 54, 62, 72, 85, 105,
            ],
            _ => &[
                -127, -103, -90, -81, -74, -69, -64, -60, -56, -53, -49, -46, -43, -41, -38, -35,
                -33, -31, -28, -26, -24, -22, -20, -18, -16, -14, -12, -10, -8, -6, -4, -2, 0, 2,
                4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 31, 33, 36, 38, 41, 44, 47, 50,
                53, 57, 61, 65, 71, 76, 84, 95, 112,
            ],
        }
    }

    /// The standard deviation that the levels were fitted to, and the share of its square that they lose.
    pub fn fit(self) -> [f32; 2] {
        [[33.15, 0.081], [24.11, 0.022], [41.82, 0.0058], [34.33, 0.0016], [30.71, 0.0004]]
            [self.bits() - 2]
    }
}

impl FamilyLayout for TrellisLayout {
    fn memory_bytes(&self) -> usize {
        self.levels_at() + (128 - 4)
    }

    fn file_bytes(&self) -> usize {
        let rows = |tiles: Range<usize>| {
            self.stored_rows.min(tiles.end * LANES) - self.stored_rows.min(tiles.start * LANES)
        };
        match self.is_window() {
            true => self.rows * self.file_row_bytes(self.format),
            false => {
                self.grades().map(|(tiles, format)| rows(tiles) * self.file_row_bytes(format)).sum()
            }
        }
    }
}

impl TrellisLayout {
    /// The buffer's tiles that have each format.
    pub fn grades(&self) -> impl Iterator<Item = (Range<usize>, Trellis)> + use<> {
        let tiles = self.stored_rows.div_ceil(LANES);
        let tile = move |eighth: usize| (eighth * tiles).div_ceil(8);
        self.format
            .grades()
            .map(move |(eighths, format)| (tile(eighths.start)..tile(eighths.end), format))
    }

    /// The format of a row's codes.
    #[inline]
    pub fn format_of(&self, row: usize) -> Trellis {
        let tile = (self.first_row + row) / LANES;
        self.grades().find(|(tiles, _)| tiles.contains(&tile)).expect("the row is in the buffer").1
    }

    /// The words in a row.
    pub fn words(&self, format: Trellis) -> usize {
        self.cols.div_ceil(STEP) * format.bits()
    }

    /// A file has each row's scale and then its words.
    pub fn file_row_bytes(&self, format: Trellis) -> usize {
        if self.cols == 0 { 0 } else { 2 + 4 * self.words(format) }
    }

    /// Where one of the buffer's tiles starts.
    #[inline]
    fn tile_at(&self, tile: usize) -> usize {
        let lines = self.grades().map(|(tiles, format)| {
            (tile.clamp(tiles.start, tiles.end) - tiles.start) * self.words(format)
        });
        lines.sum::<usize>() * size_of::<Line>()
    }

    #[inline]
    pub fn scales_at(&self) -> usize {
        self.tile_at(self.stored_rows.div_ceil(LANES))
    }

    pub fn levels_at(&self) -> usize {
        self.scales_at() + 2 * self.stored_rows.next_multiple_of(LANES)
    }

    #[inline]
    pub fn tile<'a>(&self, bytes: &'a [u8], index: usize) -> (Tile<'a>, Trellis) {
        let (format, index) = (self.format_of(index * LANES), self.first_row / LANES + index);
        let codes = &bytes[self.tile_at(index)..][..self.words(format) * size_of::<Line>()];
        (Tile::new(codes, &bytes[self.scales_at() + index * 2 * LANES..][..2 * LANES]), format)
    }

    /// The tiles of a new buffer, whose levels it writes.
    pub fn tiles_mut<'a>(
        &self,
        bytes: &'a mut [u8],
    ) -> impl Iterator<Item = TileMut<'a>> + use<'a> {
        bytes[self.levels_at()..self.memory_bytes()]
            .copy_from_slice(bytemuck::cast_slice(&Trellis::all_levels()));
        let (layout, (codes, scales)) =
            (*self, bytes[..self.levels_at()].split_at_mut(self.scales_at()));
        let mut lines = codes.as_chunks_mut().0;
        (0..).step_by(LANES).zip(scales.chunks_exact_mut(2 * LANES)).map(move |(row, headers)| {
            let lines = lines.split_off_mut(..layout.words(layout.format_of(row)));
            TileMut { lines: lines.expect("the buffer has every tile"), headers }
        })
    }

    /// Appends a row as a file has it.
    pub fn read_row(&self, bytes: &[u8], row: usize, out: &mut Vec<u8>) {
        let ((tile, _), lane) = (self.tile(bytes, row / LANES), row % LANES);
        out.extend(&tile.headers[2 * lane..][..2]);
        out.extend(tile.lines.iter().flat_map(|line| line.as_chunks::<4>().0[lane]));
    }

    /// The inverse of [`TrellisLayout::read_row`].
    pub fn write_row(tile: &mut TileMut<'_>, lane: usize, row: &[u8]) {
        tile.headers[2 * lane..][..2].copy_from_slice(&row[..2]);
        for (line, word) in tile.lines.iter_mut().zip(row[2..].as_chunks::<4>().0) {
            line.as_chunks_mut().0[lane] = *word;
        }
    }

    /// The rows in a file's levels.
    pub fn file_rows<'a>(&self, mut file: &'a [u8]) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let layout = *self;
        (0..self.rows).map(move |row| {
            file.split_off(..layout.file_row_bytes(layout.format_of(row)))
                .expect("its length has been checked")
        })
    }
}
