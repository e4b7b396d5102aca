//! The sizes and shapes of layouts and formats, whatever their family.

use core::ops::Range;

use super::block::MAX_BLOCK;
use super::{
    AbsmaxLayout, BlockLayout, CodebookLayout, Family, FamilyFormat, FamilyLayout, Format,
    GroupedLayout, LANES, PlainLayout, RotatedLayout, SchemeLayout,
};
use crate::{Error, Result};

macro_rules! families {
    ($d:tt $($name:ident($layout:ty),)*) => {
        /// Everything needed to read a packed buffer.
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Layout {
            $($name($layout),)*
        }

        $(impl From<$layout> for Layout {
            fn from(layout: $layout) -> Self {
                Self::$name(layout)
            }
        })*

        $(impl<'a> TryFrom<&'a Layout> for &'a $layout {
            type Error = ();

            fn try_from(layout: &'a Layout) -> Result<Self, ()> {
                if let Layout::$name(layout) = layout { Ok(layout) } else { Err(()) }
            }
        })*

        /// Evaluates an expression for what a [`Family`](super::Family) or a [`Layout`] holds, whatever its type.
        #[doc(hidden)]
        #[macro_export]
        macro_rules! with_family {
            ($d choice:ident: $d value:expr, $d inner:ident => $d body:expr) => {
                match $d value {
                    $($crate::format::$d choice::$name($d inner) => $d body,)*
                }
            };
        }
        pub use with_family;
    };
}

families! {$
    Block(BlockLayout),
    Codebook(CodebookLayout),
    Absmax(AbsmaxLayout),
    Grouped(GroupedLayout),
    Rotated(RotatedLayout),
    Scheme(SchemeLayout),
    Plain(PlainLayout),
}

impl Layout {
    /// The layout of a tensor, whose leading axes all count as rows.
    pub fn new(format: Format, shape: &[usize]) -> Result<Self> {
        let invalid = |problem| Error::InvalidShape { shape: shape.to_vec(), problem };
        let (&cols, leading) = shape.split_last().ok_or_else(|| invalid("has no axis"))?;
        let rows = leading.iter().try_fold(1usize, |rows, &len| rows.checked_mul(len));
        // No format takes more than sixteen bytes a value, a tile of rows and a block of columns.
        let fits = |rows: &usize| {
            let values = rows.saturating_add(LANES).saturating_mul(cols.saturating_add(MAX_BLOCK));
            values <= usize::MAX / 16
        };
        rows.filter(fits).ok_or_else(|| invalid("is too large"))?;
        with_family!(Family: format.family(), format => format.layout(shape).map(Self::from))
    }

    pub fn format(&self) -> Format {
        with_family!(Layout: self, layout => layout.format())
    }

    /// Its rows and columns as a matrix.
    pub fn matrix(&self) -> [usize; 2] {
        with_family!(Layout: self, layout => layout.matrix())
    }

    /// The shape that it decodes to. Only a scheme's has more axes than two.
    pub fn dims(&self) -> Vec<usize> {
        with_family!(Layout: self, layout => layout.dims())
    }

    pub fn dims_of_rows(&self, rows: usize) -> Vec<usize> {
        let mut dims = self.dims();
        dims[0] = rows;
        dims
    }

    /// The size of the whole buffer, in 32-bit words.
    pub fn words(&self) -> usize {
        with_family!(Layout: self, layout => layout.memory_bytes()).div_ceil(4)
    }

    /// A file's or a buffer's bytes before the order of the inputs, and that order, if there is one.
    pub fn split_order<'a>(&self, bytes: &'a [u8]) -> (&'a [u8], &'a [u8]) {
        bytes.split_at(bytes.len() - self.order_bytes())
    }

    pub fn order_bytes(&self) -> usize {
        with_family!(Layout: self, layout => layout.order_bytes())
    }

    /// Where in a buffer's rows each input lies, unless that is its own place.
    pub fn order<'a>(&self, buffer: &'a [u8]) -> Option<&'a [u32]> {
        Some(self.split_order(buffer).1).filter(|order| !order.is_empty()).map(bytemuck::cast_slice)
    }

    /// Whether it shows only a part of its buffer.
    pub fn is_window(&self) -> bool {
        with_family!(Layout: self, layout => layout.is_window())
    }

    /// Some positions of the first axis in the same buffer, if they start a tile and a block.
    pub fn rows(&self, rows: Range<usize>) -> Option<Self> {
        let len = self.dims()[0];
        if rows == (0..len) {
            return Some(self.clone());
        }
        let fits = !rows.is_empty() && rows.end <= len && rows.start.is_multiple_of(LANES);
        with_family!(Layout: self, layout => {
            (fits && layout.can_start_at(rows.start)).then(|| layout.row_window(rows).into())
        })
    }

    /// Refuses a file's bytes if they are not as many as [`Layout::file_bytes`].
    pub fn check_file(&self, file: &[u8], shape: &[usize]) -> Result<()> {
        let (format, expected, found) = (self.format(), self.file_bytes(), file.len());
        (expected == found).then_some(()).ok_or_else(|| Error::ByteLength {
            format,
            shape: shape.to_vec(),
            expected,
            found,
        })
    }

    /// The size in a file, where a short last block is padded to a whole one.
    pub fn file_bytes(&self) -> usize {
        with_family!(Layout: self, layout => layout.file_bytes())
    }
}

impl Format {
    /// The bits that a weight takes when packed in whole blocks, their scales included.
    pub fn bits_per_weight(self) -> f64 {
        with_family!(Family: self.family(), format => format.bits_per_weight())
    }

    /// The format in which any choice of a matrix's rows keeps its values.
    #[doc(hidden)]
    pub fn for_other_rows(self) -> Self {
        if let Family::Rotated(format) = self.family() {
            format.for_other_rows().into()
        } else {
            self
        }
    }

    /// The values in a block, for a format whose rows are stored one by one.
    #[doc(hidden)]
    pub fn row_block(self) -> Option<usize> {
        with_family!(Family: self.family(), format => format.row_block())
    }
}
