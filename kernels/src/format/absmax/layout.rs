//! How a matrix in an [`Absmax`] format lies in memory.
//!
//! The buffer holds the codes in tiles, the tables for GPUs to read, the scales, and the zero
//! points if there are any. Scales and zero points stay in the order of the flattened tensor. Each
//! is an f32 for every block or, double quantized, a byte for every block padded to a whole word,
//! an f32 for every 256 blocks and an f32 offset.
//!
//! A file holds the codes of the flattened tensor, the first of two in the high nibble, and then
//! the scales and zero points as memory has them.

use super::Absmax;
use crate::format::{FamilyLayout, LANES, Line, MatrixLayout, STEP, Tile, TileMut};

/// The blocks that share a second-level scale.
pub const NESTED_BLOCK: usize = 256;

/// The 256 ascending levels of bitsandbytes' dynamic 8-bit type, as f32.
pub static DYNAMIC_LEVELS: &[u8; 1024] = include_bytes!("dynamic.bin");

#[inline(always)]
pub fn float_at(bytes: &[u8], index: usize) -> f32 {
    f32::from_le_bytes(bytes.as_chunks().0[index])
}

pub type AbsmaxLayout = MatrixLayout<Absmax>;

impl FamilyLayout for AbsmaxLayout {
    fn memory_bytes(&self) -> usize {
        self.scales_at() + self.number_bytes()
    }

    fn file_bytes(&self) -> usize {
        self.file_code_bytes() + Self::new(self.format, &self.matrix()).number_bytes()
    }

    /// Double quantization ties all scales together.
    fn can_start_at(&self, row: usize) -> bool {
        !self.format.double && (row * self.cols).is_multiple_of(self.block())
    }
}

impl AbsmaxLayout {
    /// The values that share a scale.
    pub fn block(&self) -> usize {
        self.format.block.map_or(self.cols, usize::from).min(self.stored_rows * self.cols).max(1)
    }

    /// The blocks in the whole buffer.
    pub fn blocks(&self) -> usize {
        (self.stored_rows * self.cols).div_ceil(self.block())
    }

    /// The blocks before the first row.
    pub fn first_block(&self) -> usize {
        self.first_row * self.cols / self.block()
    }

    /// Every row keeps its scale over aligned runs of this many columns.
    pub fn run(&self) -> usize {
        let (mut a, mut b) = (self.block(), self.cols);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        a
    }

    pub fn tile_bytes(&self) -> usize {
        self.cols.div_ceil(STEP) * self.format.levels.bits() * size_of::<Line>()
    }

    #[inline]
    pub fn tile<'a>(&self, bytes: &'a [u8], index: usize) -> Tile<'a> {
        let index = self.first_row / LANES + index;
        Tile::new(&bytes[index * self.tile_bytes()..][..self.tile_bytes()], &[])
    }

    pub fn tile_mut(codes: &mut [u8]) -> TileMut<'_> {
        TileMut { lines: codes.as_chunks_mut().0, headers: &mut [] }
    }

    pub fn tables_at(&self) -> usize {
        self.stored_rows.div_ceil(LANES) * self.tile_bytes()
    }

    /// The 16 levels of a 4-bit format, and the dynamic levels where they are used.
    pub fn tables(&self) -> impl Iterator<Item = u8> {
        let levels = if self.format.levels.bits() == 4 { self.format.levels.table() } else { &[] };
        let dynamic = if self.format.double { &DYNAMIC_LEVELS[..] } else { &[] };
        bytemuck::cast_slice(levels).iter().chain(dynamic).copied()
    }

    pub fn scales_at(&self) -> usize {
        self.tables_at() + self.tables().size_hint().0
    }

    /// The size of the scales, which the zero points have too.
    pub fn scale_bytes(&self) -> usize {
        match (self.blocks(), self.format.double) {
            (blocks, true) => 4 * (blocks.div_ceil(4) + blocks.div_ceil(NESTED_BLOCK) + 1),
            (blocks, false) => 4 * blocks,
        }
    }

    fn number_bytes(&self) -> usize {
        self.scale_bytes() * (1 + usize::from(self.format.zero_point))
    }

    pub fn file_code_bytes(&self) -> usize {
        (self.rows * self.cols * self.format.levels.bits()).div_ceil(8)
    }

    /// The scales and the zero points that start `bytes`, from the first row on.
    pub fn numbers<'a>(&self, bytes: &'a [u8]) -> (Numbers<'a>, Option<Numbers<'a>>) {
        let at = |start: usize| {
            let bytes = &bytes[start..][..self.scale_bytes()];
            let (codes, floats) = bytes.split_at(if self.format.double {
                self.blocks().next_multiple_of(4)
            } else {
                0
            });
            let offset = self.format.double.then(|| float_at(floats, floats.len() / 4 - 1));
            Numbers { codes, floats: &floats[4 * self.first_block()..], offset }
        };
        (at(0), self.format.zero_point.then(|| at(self.scale_bytes())))
    }
}

/// A number for each block.
#[derive(Clone, Copy)]
pub struct Numbers<'a> {
    pub codes: &'a [u8],
    pub floats: &'a [u8],
    /// Only double quantization has one.
    pub offset: Option<f32>,
}

impl Numbers<'_> {
    #[inline(always)]
    pub fn get(&self, block: usize) -> f32 {
        match self.offset {
            None => float_at(self.floats, block),
            Some(offset) => {
                float_at(DYNAMIC_LEVELS, self.codes[block].into())
                    * float_at(self.floats, block / NESTED_BLOCK)
                    + offset
            }
        }
    }
}
