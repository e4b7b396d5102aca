//! The operations that a backend provides on packed buffers.

#[cfg(feature = "autodiff")]
mod autodiff;
#[cfg(feature = "cubecl")]
mod cube;
mod flex;
mod fp8;
mod host;
mod indices;
mod matrix;
mod range;
#[cfg(feature = "remote")]
pub mod remote;
mod split;
#[cfg(feature = "cubecl")]
mod steps;

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn::tensor::FloatDType;
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Layout, Memo, Product, SchemeLayout};

#[cfg(feature = "cubecl")]
pub(crate) use cube::{check_buffer, check_toolkit};
pub(crate) use flex::{as_f32, checked_indices, flex, float_tensor, from_flex, host_tensor};
pub(crate) use host::{HostWords, as_bytes, filled_words, packed_words};
pub(crate) use indices::{positions, read_positions};
pub(crate) use matrix::{Blocks, PackedMatrix};
pub(crate) use range::largest_finite;
pub(crate) use split::{Split, member_failed, split_products};
#[cfg(feature = "cubecl")]
pub(crate) use steps::StepOps;

/// What to decode for each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The value, in this type.
    Values(FloatDType),
    /// Its whole scale, in f32. Only schemes have it.
    Scales,
}

#[cfg(any(feature = "cubecl", feature = "fusion", feature = "remote"))]
impl Part {
    pub(crate) fn dtype(self) -> burn::tensor::DType {
        match self {
            Self::Values(dtype) => dtype.into(),
            Self::Scales => burn::tensor::DType::F32,
        }
    }
}

/// A packed buffer is a tensor of `u32` words, and a [`Layout`] says what they mean.
///
/// Callers have checked the shapes, and that scales fit their type. Encoding gives a NaN scale to a
/// block that is not finite.
#[backend_extension(
    Flex,
    Cube: cfg(feature = "cubecl"),
    Remote: cfg(feature = "remote"),
    Fusion: cfg(feature = "fusion"),
    Autodiff: cfg(feature = "autodiff")
)]
pub trait PackedOps: Backend {
    /// Everything, in the shape of [`Layout::dims`].
    #[fusion(dtype = part.dtype(), shape = layout.dims().into())]
    fn packed_decode(words: IntTensor<Self>, layout: Layout, part: Part) -> FloatTensor<Self>;

    /// The positions of the first axis that a vector of `indices` names.
    #[fusion(dtype = part.dtype(), shape = layout.dims_of_rows(indices[0]).into())]
    fn packed_rows(
        words: IntTensor<Self>,
        layout: Layout,
        indices: IntTensor<Self>,
        part: Part,
    ) -> FloatTensor<Self>;

    /// A scheme's global scale, as one f32.
    #[fusion(dtype = burn::tensor::DType::F32, shape = [1].into())]
    fn packed_global(words: IntTensor<Self>, layout: SchemeLayout) -> FloatTensor<Self>;

    /// The product along the last axis of an `input` of any rank, in the input's type.
    ///
    /// The weight is a matrix: any axes before its last two have length one.
    #[fusion(dtype = input, shape = product.output_dims(input, layout).into())]
    fn packed_matmul(
        input: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: Layout,
        memo: Memo,
        product: Product,
    ) -> FloatTensor<Self>;

    /// The `output` of a product with the rows of `input`, whose gradient also reaches `param`.
    ///
    /// That stands for the weight's values, or with a `group` for the logarithm of the scale of so many columns.
    #[fusion(dtype = output, shape = output)]
    fn packed_through(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        param: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: Layout,
        group: Option<usize>,
    ) -> FloatTensor<Self>;

    /// Copies codes and scales from `words` into a box of `out` that holds zeros. Only listed picks
    /// read `list`.
    #[fusion(dtype = out, shape = out)]
    fn packed_transfer(
        out: IntTensor<Self>,
        words: IntTensor<Self>,
        list: IntTensor<Self>,
        transfer: Transfer,
    ) -> IntTensor<Self>;

    /// Fills a new buffer, with Burn's scales or, if `tight`, the smallest that clip nothing.
    #[fusion(dtype = burn::tensor::DType::U32, shape = [layout.words()].into())]
    fn packed_encode(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        tight: bool,
    ) -> IntTensor<Self>;

    /// Fills a new buffer, with a given scale for each block.
    #[fusion(dtype = burn::tensor::DType::U32, shape = [layout.words()].into())]
    fn packed_encode_given(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        scales: FloatTensor<Self>,
        global: FloatTensor<Self>,
    ) -> IntTensor<Self>;

    /// Fills a new buffer with values that have moved, each with its [`Part::Scales`].
    ///
    /// A block whose values all had one scale keeps it, and so its codes. The others get the
    /// smallest scale that clips nothing.
    #[fusion(dtype = burn::tensor::DType::U32, shape = [layout.words()].into())]
    fn packed_encode_moved(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        scales: FloatTensor<Self>,
        global: FloatTensor<Self>,
    ) -> IntTensor<Self>;
}
