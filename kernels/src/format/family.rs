//! What each family of formats must provide.

use crate::Result;

/// What a family says of each of its formats.
pub trait FamilyFormat: Copy {
    type Layout: FamilyLayout;

    /// The layout of a new buffer. The shape has an axis, and its size can be counted.
    fn layout(self, shape: &[usize]) -> Result<Self::Layout>;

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
