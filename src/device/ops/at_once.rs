//! The ops that cannot be deferred, most of them because they bring values in or out.

use burn::backend::ops::{
    BoolTensorOps, DeformConv2dBackward, DeformConvOptions, FloatTensorOps, IntTensorOps, ModuleOps,
};
use burn::backend::{
    Dispatch, DispatchDevice, ExecutionError, FloatDType, IntDType, Shape, TensorData,
    TensorMetadata,
};

use crate::device::engine::{Lazy, aside, member, read, read_in_rows};
use crate::device::float::Float;
use crate::device::handover;

macro_rules! kinds {
    ($($tensor:ty, $dense:expr => $from_data:ident $into_data:ident $mask_select:ident;)*) => {$(
        pub fn $from_data(data: TensorData, device: &DispatchDevice) -> Lazy {
            Lazy::made(Dispatch::$from_data(data, device))
        }

        /// Burn awaits it after it has let go of the device's lock.
        pub async fn $into_data(tensor: $tensor) -> Result<TensorData, ExecutionError> {
            Dispatch::$into_data(read_in_rows($dense(tensor))).await
        }

        pub async fn $mask_select(tensor: $tensor, mask: Lazy) -> $tensor {
            Dispatch::$mask_select(read($dense(tensor)), read(mask)).await.into()
        }
    )*};
}

kinds! {
    Float, Float::dense => float_from_data float_into_data float_mask_select;
    Lazy, Lazy::not_float => int_from_data int_into_data int_mask_select;
    Lazy, Lazy::not_float => bool_from_data bool_into_data bool_mask_select;
}

pub async fn bool_argwhere(tensor: Lazy, dtype: IntDType) -> Lazy {
    Dispatch::bool_argwhere(read(tensor), dtype).await.into()
}

pub fn float_empty(shape: Shape, device: &DispatchDevice, dtype: FloatDType) -> Float {
    handover::arrival().unwrap_or_else(|| member!(float_empty(shape, device, dtype)).into())
}

pub fn float_is_require_grad(_: &Float) -> bool {
    false
}

pub fn float_to_device(tensor: Float, device: &DispatchDevice) -> Float {
    if tensor.device() == *device {
        tensor
    } else {
        member!(float_to_device(tensor, device)).into()
    }
}

pub fn has_attention_backward() -> bool {
    Dispatch::has_attention_backward()
}

pub fn has_ctc_loss_backward() -> bool {
    Dispatch::has_ctc_loss_backward()
}

/// How many tensors it gives depends on its arguments.
pub fn deform_conv2d_backward(
    input: Float,
    offset: Float,
    weight: Float,
    mask: Option<Float>,
    bias: Option<Float>,
    gradient: Float,
    options: DeformConvOptions<2>,
) -> DeformConv2dBackward<Dispatch> {
    let [input, offset, weight, gradient] =
        [input, offset, weight, gradient].map(|one| one.dense().now());
    let [mask, bias] = [mask, bias].map(|one| one.map(|one| one.dense().now()));
    aside(|| Dispatch::deform_conv2d_backward(input, offset, weight, mask, bias, gradient, options))
}
