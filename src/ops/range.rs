//! Range checks from Burn's own ops, so that they run where the caller can report them.

use burn::backend::tensor::FloatTensor;
use burn::backend::{Backend, FloatDType, TensorMetadata, get_device_settings, read_sync};

/// The largest magnitude that is finite, or zero.
pub fn largest_finite<B: Backend>(numbers: FloatTensor<B>) -> f32 {
    if numbers.shape().num_elements() == 0 {
        return 0.0;
    }
    let bool_dtype = get_device_settings::<B>(&numbers.device()).bool_dtype;
    let magnitudes = B::float_abs(B::float_cast(numbers, FloatDType::F32));
    let not_finite =
        B::bool_not(B::float_lower_equal_elem(magnitudes.clone(), f32::MAX.into(), bool_dtype));
    let largest = B::float_max(B::float_mask_fill(magnitudes, not_finite, 0.into()));
    let data = read_sync(B::float_into_data(largest)).expect("the device failed");
    data.iter().next().expect("a maximum is one value")
}
