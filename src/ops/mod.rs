//! The operations that a backend provides on packed buffers.

#[cfg(feature = "autodiff")]
mod autodiff;
mod buffer;
mod flex;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::FloatDType;

use crate::format::{Layout, Product};

pub(crate) use buffer::{as_bytes, packed_words};
pub(crate) use flex::as_f32;

/// A packed buffer is a tensor of `u32` words, and a [`Layout`] says what they mean.
///
/// Callers have checked the shapes and indices.
#[backend_extension(Flex, Autodiff: cfg(feature = "autodiff"))]
pub trait PackedOps: Backend {
    /// The whole matrix.
    fn packed_decode(
        words: IntTensor<Self>,
        layout: &Layout,
        dtype: FloatDType,
    ) -> FloatTensor<Self>;

    /// A matrix of the rows that a vector of `indices` names.
    fn packed_rows(
        words: IntTensor<Self>,
        layout: &Layout,
        indices: IntTensor<Self>,
        dtype: FloatDType,
    ) -> FloatTensor<Self>;

    /// The product along the last axis of an `input` of any rank, in the input's type.
    fn packed_matmul(
        input: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: &Layout,
        product: Product,
    ) -> FloatTensor<Self>;
}
