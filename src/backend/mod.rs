//! A Burn backend whose quantized tensors stay packed.

mod cat;
pub mod compute;
pub(crate) mod forward;
mod inner;
mod ir;
pub(crate) mod matmul;
mod moves;
pub(crate) mod pieces;
mod qtensor_ops;
mod source;
mod tensor;

use core::marker::PhantomData;

use burn::backend::BackendTypes;

use crate::ops::PackedOps;

pub(crate) use ir::handles;
pub use tensor::PackedTensor;

/// The backend `B`, with quantized tensors that stay packed and are multiplied as they are.
///
/// It takes every `QuantScheme` and leaves all other ops to `B`. Products keep their activations
/// in float, as Burn's own do; `Packed<B, compute::Int8>` and `compute::Float16` let them be rounded.
///
/// ```
/// use burn::backend::ops::{FloatTensorOps, QTensorOps};
/// use burn::backend::{Flex, FloatDType, TensorMetadata, TensorPrimitive};
/// use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
/// use burn_quant::Packed;
///
/// type B = Packed<Flex>;
/// let ones = |dims: [usize; 2]| B::float_ones(dims.into(), &Default::default(), FloatDType::F32);
/// let scheme = QuantScheme::default().with_value(QuantValue::Q4S).per_block([32], ScaleDtype::F16);
/// let weight = B::quantize_dynamic(ones([256, 64]), &scheme);
/// let output = B::q_matmul(TensorPrimitive::Float(ones([1, 256])), TensorPrimitive::QFloat(weight));
/// assert_eq!(output.shape().dims(), [1, 64]);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Packed<B, M = compute::Exact>(PhantomData<(B, M)>);

/// A backend that this crate has kernels for, such as `Flex`.
pub trait PackedBackend: PackedOps {}

impl<B: PackedOps> PackedBackend for B {}

impl<B: PackedBackend, M: compute::ComputeType> BackendTypes for Packed<B, M> {
    type Device = B::Device;
    type FloatTensorPrimitive = B::FloatTensorPrimitive;
    type IntTensorPrimitive = B::IntTensorPrimitive;
    type BoolTensorPrimitive = B::BoolTensorPrimitive;
    type QuantizedTensorPrimitive = PackedTensor<B>;
    type GraphPrimitive = B::GraphPrimitive;
}
