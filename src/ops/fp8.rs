//! The activations of [`Compute::Fp8`](crate::Compute::Fp8) on the CPU.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, FloatDType, Tensor};
use burn_quant_kernels::format::scheme::{QuantScheme, QuantValue};
use burn_quant_kernels::format::{Layout, SchemeLayout};

use super::{PackedOps, Part};
use crate::error::or_panic;

/// Rounds to E4M3 under a scale for each row.
pub fn rounded_to_fp8(input: DispatchTensor) -> DispatchTensor {
    let (shape, dtype) = (input.shape(), input.dtype());
    if shape.contains(&0) {
        return input;
    }
    let cols = shape[shape.num_dims() - 1];
    let dims = [shape.num_elements() / cols, cols];
    let input = Tensor::<2>::from_dispatch(Dispatch::float_reshape(input, dims.into()));
    let values = input.clone().detach().cast(DType::F32);
    let scales = (values.clone().abs().max_dim(1) / 448.0).clamp_min(f32::MIN_POSITIVE);
    // A row that is not finite must spoil no other, and here all rows share a scale of one.
    let levels = values.clone() / scales.clone();
    let levels = levels.clone().mask_fill(levels.is_finite().bool_not(), 0.0);
    let layout = SchemeLayout::new(&QuantScheme::default().with_value(QuantValue::E4M3), &dims);
    let layout = or_panic(layout, "matmul");
    let one = || Tensor::<1>::ones([1], (&input.device(), DType::F32)).into_dispatch();
    let words = Dispatch::packed_encode_given(levels.into_dispatch(), layout.clone(), one(), one());
    let levels =
        Dispatch::packed_decode(words, Layout::Scheme(layout), Part::Values(FloatDType::F32));
    let rounded = input + (Tensor::from_dispatch(levels) * scales - values).cast(dtype);
    Dispatch::float_reshape(rounded.into_dispatch(), shape)
}
