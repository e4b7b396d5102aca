//! Everything needed to read a packed buffer.

use super::scheme::Coding;
use super::{
    Coded, Family, Format, Grid, LANES, Plain, Scaled, Tiles, spec::MAX_BLOCK, with_plain_codec,
};
use crate::{Error, Result};

/// The format and extent of a packed buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    Tiled(Tiles),
    Coded(Coded),
    Plain(Plain),
    Scaled(Scaled),
    Grid(Grid),
}

impl Layout {
    /// The layout of a tensor, whose leading axes all count as rows.
    pub(crate) fn new(format: Format, shape: &[usize]) -> Result<Self> {
        let invalid = |problem| Error::InvalidShape { shape: shape.to_vec(), problem };
        let (&cols, leading) = shape.split_last().ok_or_else(|| invalid("has no axis"))?;
        let rows = leading.iter().try_fold(1usize, |rows, &len| rows.checked_mul(len));
        // No format takes more than sixteen bytes a value, a tile of rows and a block of columns.
        let fits = |rows: &usize| {
            let values = rows.saturating_add(LANES).saturating_mul(cols.saturating_add(MAX_BLOCK));
            values <= usize::MAX / 16
        };
        let rows = rows.filter(fits).ok_or_else(|| invalid("is too large"))?;
        Ok(match format.family() {
            Family::Tiled(format) => Self::Tiled(Tiles { format, rows, cols }),
            Family::Plain(format) => Self::Plain(Plain { format, rows, cols }),
            Family::Coded(format) => Self::Coded(Coded { format, rows, cols }),
            Family::Absmax(format) => Self::Scaled(Scaled { format, rows, cols }),
            Family::Scheme(scheme) => Self::Grid(Grid::new(&scheme, shape)?),
        })
    }

    pub(crate) fn format(&self) -> Format {
        match self {
            Self::Tiled(tiles) => tiles.format.into(),
            Self::Plain(plain) => plain.format.into(),
            Self::Coded(coded) => coded.format.into(),
            Self::Scaled(scaled) => scaled.format.into(),
            Self::Grid(grid) => grid.scheme.into(),
        }
    }

    /// The rows and columns of the buffer as a matrix.
    pub(crate) fn matrix(&self) -> [usize; 2] {
        match self {
            Self::Tiled(Tiles { rows, cols, .. })
            | Self::Plain(Plain { rows, cols, .. })
            | Self::Coded(Coded { rows, cols, .. })
            | Self::Scaled(Scaled { rows, cols, .. }) => [*rows, *cols],
            Self::Grid(grid) => {
                let (leading, last) = grid.lines();
                [leading.iter().map(|axis| axis.len).product(), last.len]
            }
        }
    }

    /// The shape that the buffer decodes to. Only a grid knows more axes than two.
    pub(crate) fn dims(&self) -> Vec<usize> {
        match self {
            Self::Grid(grid) => grid.dims(),
            _ => self.matrix().to_vec(),
        }
    }

    pub(crate) fn dims_of_rows(&self, rows: usize) -> Vec<usize> {
        let mut dims = self.dims();
        dims[0] = rows;
        dims
    }

    /// The size in memory, in 32-bit words.
    pub(crate) fn words(&self) -> usize {
        let bytes = match self {
            Self::Tiled(tiles) => tiles.byte_len(),
            Self::Plain(plain) => plain.rows * plain.row_bytes(),
            Self::Coded(coded) => coded.codebook_at() + coded.format.spec().codebook().len(),
            Self::Scaled(scaled) => scaled.byte_len(),
            Self::Grid(grid) => 4 * grid.words(),
        };
        bytes.div_ceil(4)
    }

    /// Refuses a file's bytes if they are not as many as [`Layout::file_bytes`].
    pub(crate) fn check_file(&self, file: &[u8], shape: &[usize]) -> Result<()> {
        let (format, expected, found) = (self.format(), self.file_bytes(), file.len());
        (expected == found).then_some(()).ok_or_else(|| Error::ByteLength {
            format,
            shape: shape.to_vec(),
            expected,
            found,
        })
    }

    /// The size in a file, where a short last block is padded to a whole one.
    pub(crate) fn file_bytes(&self) -> usize {
        match self {
            Self::Tiled(tiles) => tiles.rows * tiles.blocks() * tiles.format.block_bytes(),
            Self::Plain(plain) => plain.rows * plain.row_bytes(),
            Self::Coded(coded) => coded.rows * coded.row_bytes(),
            Self::Scaled(scaled) => scaled.file_bytes(),
            Self::Grid(grid) => {
                burn_std::quantization::quantized_data_len(&grid.scheme, &grid.dims().into())
            }
        }
    }
}

impl Format {
    /// The bits that a weight takes when packed in whole blocks, their scales included.
    pub fn bits_per_weight(self) -> f64 {
        let (bytes, values) = match self.family() {
            Family::Tiled(format) => (format.block_bytes(), format.spec().block),
            Family::Plain(format) => (with_plain_codec!(format, C => size_of::<C>()), 1),
            Family::Coded(format) => (format.spec().bytes, format.spec().block),
            Family::Absmax(format) => return format.bits_per_weight(),
            Family::Scheme(scheme) => {
                let scale_bits = 8.0 * Coding::of(&scheme).scale_bytes() as f64;
                let shared = scheme
                    .block_size()
                    .map_or(0.0, |block| scale_bits / block.num_elements() as f64);
                return scheme.size_bits_value() as f64 + shared;
            }
        };
        8.0 * bytes as f64 / values as f64
    }

    /// Whether floats can be encoded in it. The others can only be read.
    pub fn can_encode(self) -> bool {
        !matches!(self.family(), Family::Coded(_))
    }

    /// The values in a block, for a format whose rows are stored one by one.
    pub(crate) fn row_block(self) -> Option<usize> {
        match self.family() {
            Family::Tiled(format) => Some(format.spec().block),
            Family::Coded(format) => Some(format.spec().block),
            Family::Plain(_) => Some(1),
            Family::Absmax(_) | Family::Scheme(_) => None,
        }
    }

    pub(crate) fn check_encodable(self) -> Result<()> {
        self.can_encode().then_some(()).ok_or(Error::NoEncoder { format: self })
    }
}
