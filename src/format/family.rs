//! The families of formats. Those of one family share a memory layout and kernels.

use super::scheme::QuantScheme;
use super::{
    Absmax, AbsmaxLayout, BlockFormat, BlockLayout, CodebookFormat, CodebookLayout, Grouped,
    GroupedLayout, PlainFormat, PlainLayout, SchemeLayout,
};
use crate::Result;

/// What a family says of each of its formats.
pub trait FamilyFormat: Copy {
    /// The layout of a new buffer. The shape has an axis, and its size can be counted.
    fn layout(self, shape: &[usize]) -> Result<Layout>;

    /// As [`Format::bits_per_weight`](super::Format::bits_per_weight).
    fn bits_per_weight(self) -> f64;

    /// The largest magnitude that can be encoded, and the number type that sets it. A format with
    /// no encoder has none.
    fn limit(self) -> Option<(f32, &'static str)>;

    /// The values in a block, if a file stores the rows one by one. It is the largest `usize` if
    /// a row is more than a run of blocks.
    fn row_block(self) -> Option<usize>;
}

/// What a family says of each of its layouts.
pub trait FamilyLayout {
    /// The size of the whole buffer.
    fn memory_bytes(&self) -> usize;

    /// The size of the values that it shows in a file, where a short last block is padded.
    fn file_bytes(&self) -> usize;

    /// The size of the order of its inputs, which ends both a buffer and a file.
    fn order_bytes(&self) -> usize {
        0
    }

    /// Whether the rows from `row` on share no scale with those before.
    fn can_start_at(&self, _row: usize) -> bool {
        true
    }
}

macro_rules! families {
    ($d:tt $($name:ident($format:ty, $layout:ty),)*) => {
        /// A format, by its family.
        #[derive(Clone, Copy, Debug)]
        pub enum Family {
            $($name($format),)*
        }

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

        /// Evaluates an expression for what a [`Family`] or a [`Layout`] holds, whatever its type.
        macro_rules! with_family {
            ($d choice:ident: $d value:expr, $d inner:ident => $d body:expr) => {
                match $d value {
                    $($crate::format::$d choice::$name($d inner) => $d body,)*
                }
            };
        }
        pub(crate) use with_family;
    };
}

families! {$
    Block(BlockFormat, BlockLayout),
    Codebook(CodebookFormat, CodebookLayout),
    Absmax(Absmax, AbsmaxLayout),
    Grouped(Grouped, GroupedLayout),
    Scheme(QuantScheme, SchemeLayout),
    Plain(PlainFormat, PlainLayout),
}
