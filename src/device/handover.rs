//! Passes tensors between the device and the rest of this crate, without a copy.
//!
//! Burn has no call for that, but it gives each op to the backend at once and on the caller's thread. So a tensor
//! waits in a thread-local slot: `Tensor::empty` takes it in, and swapping an axis with itself puts
//! it there.

use std::cell::Cell;

use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, TensorMetadata};
use burn::tensor::{DType, Device, Tensor};
use burn_flex::FlexTensor;

use super::engine::read;
use super::float::Float;
use super::{View, group_of, member_of};
use crate::ops::{flex, from_flex, host_tensor};

thread_local! {
    static ARRIVING: Cell<Option<Float>> = const { Cell::new(None) };
    static WANTED: Cell<bool> = const { Cell::new(false) };
    static DEPARTED: Cell<Option<Float>> = const { Cell::new(None) };
}

/// The tensor that the backend is to return as an empty one.
pub(super) fn arrival() -> Option<Float> {
    ARRIVING.take()
}

/// Shows the backend's tensor to whoever asked for it.
pub(super) fn departure(tensor: &Float) {
    if WANTED.take() {
        DEPARTED.set(Some(tensor.clone()));
    }
}

fn enter<const D: usize>(tensor: Float, device: &Device) -> Tensor<D> {
    let (dims, dtype) = (tensor.shape().dims::<D>(), tensor.dtype());
    ARRIVING.set(Some(tensor));
    Tensor::empty(dims, (device, dtype))
}

/// Takes a tensor of one of this module's devices.
fn leave<const D: usize>(tensor: Tensor<D>) -> Float {
    let tensor = tensor.dequantize().without_autodiff().into_dispatch();
    WANTED.set(true);
    drop(Dispatch::float_swap_dims(tensor, 0, 0));
    DEPARTED.take().expect("the backend has shown the tensor")
}

/// A packed float tensor on one of this module's devices.
pub fn from_view<const D: usize>(view: View, device: &Device) -> Tensor<D> {
    enter(view.into(), device)
}

/// The packed weight behind a tensor, if there is one.
pub fn to_view<const D: usize>(tensor: &Tensor<D>) -> Option<View> {
    group_of(&tensor.device())?;
    leave(tensor.clone()).view().map(|view| View::clone(view))
}

/// A tensor of a device's member, as one of the device.
pub fn from_member<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    match group_of(device) {
        Some(_) => enter(tensor.without_autodiff().into_dispatch().into(), device),
        None => tensor,
    }
}

/// The values of a tensor, on its device's member. Gradients do not pass.
pub fn to_member<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    match group_of(&tensor.device()) {
        Some(_) => Tensor::from_dispatch(read(leave(tensor).dense())),
        None => tensor.dequantize(),
    }
}

/// The memory behind a float tensor, if it is on the CPU and outside autodiff.
pub fn on_host<const D: usize>(tensor: &Tensor<D>) -> Option<FlexTensor> {
    let device = tensor.device();
    let plain = !device.is_autodiff()
        && !matches!(tensor.dtype(), DType::QFloat(_))
        && member_of(&device) == Device::flex();
    let tensor: DispatchTensor = plain.then(|| to_member(tensor.clone()).into_dispatch())?;
    flex(&tensor).cloned()
}

/// A tensor with the device and the type of one that [`on_host`] takes.
pub fn from_host<const D: usize>(
    values: Vec<f32>,
    dims: [usize; D],
    like: &Tensor<D>,
) -> Tensor<D> {
    let tensor = from_flex(host_tensor(values, dims.into(), like.dtype().into()));
    from_member(Tensor::from_dispatch(tensor), &like.device())
}

/// Hands a tensor of [`device`](crate::device) or [`device_on`](crate::device_on) to the backend
/// that does its work, such as Flex, without a copy.
///
/// Burn cannot run extension ops, such as burn-signal's FFT, on this crate's devices. Run them between
/// this and [`from_backend`]. A tensor that tracks gradients is copied, so that they pass. One of any other device is returned as it is.
///
/// ```
/// use burn::prelude::*;
///
/// let device = burn_quant::device();
/// let on_flex = burn_quant::to_backend(Tensor::<2>::ones([4, 512], &device));
/// assert_eq!(on_flex.device(), Device::flex());
/// let back = burn_quant::from_backend(on_flex.sin(), &device);
/// assert_eq!(back.device(), device);
/// ```
pub fn to_backend<const D: usize>(tensor: Tensor<D>) -> Tensor<D> {
    let member = member_of(&tensor.device());
    match group_of(&tensor.device()) {
        None => tensor,
        Some(_) if member.is_autodiff() => tensor.to_device(&member),
        Some(_) => to_member(tensor),
    }
}

/// The inverse of [`to_backend`]. A tensor that is not on the backend of `device` is copied there.
pub fn from_backend<const D: usize>(tensor: Tensor<D>, device: &Device) -> Tensor<D> {
    let own = tensor.device();
    let is_plain = !own.is_autodiff() && !matches!(tensor.dtype(), DType::QFloat(_));
    if is_plain && own == member_of(device) {
        from_member(tensor, device)
    } else {
        tensor.to_device(device)
    }
}
