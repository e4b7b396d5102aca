//! The activations of [`Compute::Fp8`](crate::Compute::Fp8).

use burn::backend::Dispatch;
use burn::tensor::{DType, FloatDType, Tensor};

use super::{PackedOps, Part};
use crate::Result;
use crate::format::scheme::{QuantScheme, QuantValue};
use crate::format::{Layout, SchemeLayout};

/// Rounds to E4M3 under a scale for each row.
pub fn rounded_to_fp8<const D: usize>(input: Tensor<D>) -> Result<Tensor<D>> {
    let (dims, dtype) = (input.dims(), input.dtype());
    if dims.contains(&0) {
        return Ok(input);
    }
    let values = input.clone().detach().cast(DType::F32);
    let scales = (values.clone().abs().max_dim(D - 1) / 448.0).clamp_min(f32::MIN_POSITIVE);
    // A row that is not finite must spoil no other, and here all rows share a scale of one.
    let levels = values.clone() / scales.clone();
    let levels = levels.clone().mask_fill(levels.is_finite().bool_not(), 0.0);
    let layout = SchemeLayout::new(&QuantScheme::default().with_value(QuantValue::E4M3), &dims)?;
    let one = || Tensor::<1>::ones([1], (&input.device(), DType::F32)).into_dispatch();
    let words = Dispatch::packed_encode_given(levels.into_dispatch(), layout.clone(), one(), one());
    let levels =
        Dispatch::packed_decode(words, Layout::Scheme(layout), Part::Values(FloatDType::F32));
    Ok(input + (Tensor::from_dispatch(levels) * scales - values).cast(dtype))
}
