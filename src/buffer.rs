//! Packed words together with their layout.

use core::ops::Range;

use burn::backend::TensorMetadata;
use burn_quant_kernels::format::{Layout, Memo};

/// A tensor of `u32` words that is exactly as long as its layout calls for.
///
/// Every way to make or change one checks that, so a kernel that takes it may skip bounds checks.
#[derive(Clone, Debug)]
pub struct Buffer<W> {
    words: W,
    layout: Layout,
    memo: Memo,
}

impl<W: TensorMetadata> Buffer<W> {
    /// Panics if the two do not fit, which no input can cause.
    pub fn new(words: W, layout: impl Into<Layout>) -> Self {
        let (layout, bytes) = (layout.into(), words.shape().num_elements() * words.dtype().size());
        assert_eq!(bytes, 4 * layout.words(), "a buffer's size does not fit {layout:?}");
        Self { words, layout, memo: Memo::default() }
    }

    /// With what products have learned about these words.
    pub fn with_memo(self, memo: Memo) -> Self {
        Self { memo, ..self }
    }

    pub fn memo(&self) -> &Memo {
        &self.memo
    }

    pub fn words(&self) -> &W {
        &self.words
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    pub fn into_parts(self) -> (W, Layout) {
        (self.words, self.layout)
    }

    /// Another view of the same memory.
    pub fn with_layout(&self, layout: impl Into<Layout>) -> Self {
        Self::new(self.words.clone(), layout).with_memo(self.memo.clone())
    }

    /// The same words, as another backend or device holds them.
    pub fn map_words<V: TensorMetadata>(self, map: impl FnOnce(W) -> V) -> Buffer<V> {
        Buffer::new(map(self.words), self.layout)
    }

    /// A view of some rows, if [`Layout::rows`] has one.
    pub fn rows(&self, rows: Range<usize>) -> Option<Self> {
        self.layout.rows(rows).map(|layout| Self::new(self.words.clone(), layout))
    }
}
