//! Matrices whose inputs are scaled and rotated first, with a byte or a trellis code for each level.
//!
//! A weight is `factor[input] * (H · levels)[input] * scale[output]`, where `H` is the Hadamard
//! transform of each of [`blocks`]. The factors even out the columns and have random signs, so after
//! the rotation no weight and no activation stands out, and one scale serves a whole row.
//!
//! A convolution's row has several *taps* for each channel. Its channels are rotated for each tap,
//! and its levels lie tap after tap. A buffer and a file hold the levels as [`RotatedLayout::levels`]
//! says, then the count of taps as a `u32`, and then a bf16 factor for each column. Only the first
//! factors are used, one for each channel. A file of trellis codes starts with the CRC-32 of all that
//! follows, since any bits are valid codes.

use core::ops::Range;

use half::bf16;

use super::grouped::{Codes, Offset, ScaleType};
use super::{
    FamilyFormat, FamilyLayout, Format, Grouped, GroupedLayout, MatrixLayout, Trellis,
    TrellisLayout,
};
use crate::{Error, Result};

/// The longest block of the rotation.
pub const BLOCK: usize = 64;
/// With several taps, the channels are a multiple of this.
pub const CHANNEL_UNIT: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rotated {
    Bytes,
    Trellis(Trellis),
}

pub type RotatedLayout = MatrixLayout<Rotated>;

/// The matrix of the rotated weights.
#[derive(Clone, Copy)]
pub enum LevelsLayout {
    Bytes(GroupedLayout),
    Trellis(TrellisLayout),
}

/// Evaluates an expression for what a [`LevelsLayout`] holds, whatever its type.
#[doc(hidden)]
#[macro_export]
macro_rules! with_levels {
    ($value:expr, $levels:ident => $body:expr) => {
        match $value {
            $crate::format::rotated::LevelsLayout::Bytes($levels) => $body,
            $crate::format::rotated::LevelsLayout::Trellis($levels) => $body,
        }
    };
}
pub use with_levels;

impl From<Rotated> for Format {
    fn from(format: Rotated) -> Self {
        match format {
            Rotated::Bytes => Self::Rotated8,
            Rotated::Trellis(format) => format.into(),
        }
    }
}

impl Rotated {
    /// The format that holds any choice of a matrix's rows with their values as they are.
    pub fn for_other_rows(self) -> Self {
        if matches!(self, Self::Trellis(format) if format.is_graded()) { Self::Bytes } else { self }
    }
}

/// Blocks of 64 channels, and then one for each bit of what is left, the longest first.
pub fn blocks(channels: usize) -> impl Iterator<Item = Range<usize>> {
    let block = move |first: usize| {
        (first < channels).then(|| first..first + (1 << (channels - first).min(BLOCK).ilog2()))
    };
    core::iter::successors(block(0), move |before| block(before.end))
}

impl FamilyFormat for Rotated {
    type Layout = RotatedLayout;

    fn layout(self, shape: &[usize]) -> Result<RotatedLayout> {
        Ok(RotatedLayout::new(self, shape))
    }

    /// What a whole row or column shares is left out.
    fn bits_per_weight(self) -> f64 {
        let Self::Trellis(format) = self else { return 8.0 };
        format.grades().map(|(eighths, own)| (eighths.len() * own.bits()) as f64 / 8.0).sum()
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        Some((1e30, "f32 scales"))
    }

    fn row_block(self) -> Option<usize> {
        None
    }
}

impl FamilyLayout for RotatedLayout {
    /// A row's grade depends on how many there are.
    fn can_start_at(&self, _: usize) -> bool {
        self.format.for_other_rows() == self.format
    }

    fn memory_bytes(&self) -> usize {
        self.rotation_at() + self.rotation_bytes()
    }

    fn file_bytes(&self) -> usize {
        self.checksum_bytes()
            + with_levels!(self.levels(), levels => levels.file_bytes())
            + self.rotation_bytes()
    }
}

impl RotatedLayout {
    /// They start a buffer.
    pub fn levels(&self) -> LevelsLayout {
        let Self { format, rows, cols, first_row, stored_rows } = *self;
        if let Rotated::Trellis(format) = format {
            return LevelsLayout::Trellis(TrellisLayout {
                format,
                rows,
                cols,
                first_row,
                stored_rows,
            });
        }
        let codes = Codes::Integers(8, Offset::Middle);
        let format = Grouped { codes, group: None, scale: ScaleType::F32, ordered: false };
        LevelsLayout::Bytes(GroupedLayout { format, rows, cols, first_row, stored_rows })
    }

    pub fn checksum_bytes(&self) -> usize {
        if self.format == Rotated::Bytes || self.rotation_bytes() == 0 { 0 } else { 4 }
    }

    pub fn rotation_at(&self) -> usize {
        with_levels!(self.levels(), levels => levels.memory_bytes())
    }

    pub fn rotation_bytes(&self) -> usize {
        if self.stored_rows * self.cols == 0 { 0 } else { 4 + (2 * self.cols).next_multiple_of(4) }
    }

    /// A buffer's or a file's levels, and its rotation.
    pub fn split<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        bytes.split_at(bytes.len() - self.rotation_bytes())
    }

    /// The taps that a convolution's filters are stored with, if it has so many.
    pub fn fitting_taps(&self, taps: usize) -> usize {
        if taps > 0 && self.cols.is_multiple_of(taps.saturating_mul(CHANNEL_UNIT)) {
            taps
        } else {
            1
        }
    }

    /// The taps, and the factor of each channel, from a buffer or a file that is not empty.
    pub fn read_rotation(&self, bytes: &[u8]) -> Result<(usize, Vec<f32>)> {
        let (taps, factors) = self.split(bytes).1.split_first_chunk().expect("it is not empty");
        let taps = u32::from_le_bytes(*taps) as usize;
        let factors = factors.as_chunks().0.iter().take(self.cols / taps.max(1));
        let factors = Vec::from_iter(factors.map(|&bits| bf16::from_le_bytes(bits).to_f32()));
        // An encoder's factors are below one, which keeps every weight finite.
        match self.fitting_taps(taps) == taps
            && factors.iter().fold(true, |all, one| all & (one.abs() <= 1.0))
        {
            true => Ok((taps, factors)),
            false => Err(Error::InvalidData("its rotation is damaged".to_owned())),
        }
    }

    /// The inverse of [`RotatedLayout::read_rotation`], for factors that bf16 holds.
    pub fn write_rotation(&self, taps: usize, factors: &[f32], bytes: &mut [u8]) {
        let start = bytes.len() - self.rotation_bytes();
        bytes[start..][..4].copy_from_slice(&(taps as u32).to_le_bytes());
        for (out, &factor) in bytes[start + 4..].as_chunks_mut().0.iter_mut().zip(factors) {
            *out = bf16::from_f32(factor).to_le_bytes();
        }
    }
}
