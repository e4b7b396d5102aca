//! Applies the scale of a whole tensor to what its blocks give.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, FloatDType, TensorMetadata};

use super::PackedOps;
use crate::format::{Buffer, Product};

/// `scale` times what `make` gives in the type that it is asked for.
pub fn scaled(
    scale: f32,
    dtype: FloatDType,
    make: impl FnOnce(FloatDType) -> DispatchTensor,
) -> DispatchTensor {
    if scale == 1.0 {
        return make(dtype);
    }
    // Without their scale the values are thousands of times as large, which f16 may not hold.
    Dispatch::float_cast(Dispatch::float_mul_scalar(make(FloatDType::F32), scale.into()), dtype)
}

pub fn scaled_product(
    scale: f32,
    input: DispatchTensor,
    packed: Buffer<DispatchTensor>,
    product: Product,
) -> DispatchTensor {
    let (own, (words, layout)) = (input.dtype().into(), packed.into_parts());
    scaled(scale, own, |dtype| {
        let input = if dtype == own { input } else { Dispatch::float_cast(input, dtype) };
        Dispatch::packed_matmul(input, words, layout, product)
    })
}
