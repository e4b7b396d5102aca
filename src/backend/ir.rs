//! Handles for Burn's interpreters, such as the remote server.

use burn::backend::ir::{BackendIr, HandleKind, TensorHandle};

use super::{Packed, PackedBackend, compute::ComputeType};

/// The whole of `BackendIr`, for handles that are a `HandleKind`. Each kind's last part is given a tensor and its shape.
macro_rules! handles {
    () => {
        type Handle = HandleKind<Self>;

        handles! {
            Float(FloatTensorPrimitive): float_tensor, float_tensor_handle, |tensor, _| tensor;
            Int(IntTensorPrimitive): int_tensor, int_tensor_handle, |tensor, _| tensor;
            Bool(BoolTensorPrimitive): bool_tensor, bool_tensor_handle, |tensor, _| tensor;
            Quantized(QuantizedTensorPrimitive): quantized_tensor, quantized_tensor_handle, |tensor, _| tensor;
        }
    };
    ($($kind:ident($primitive:ident): $open:ident, $close:ident, $opened:expr;)+) => {$(
        fn $open(handle: TensorHandle<Self::Handle>) -> Self::$primitive {
            match handle.handle {
                HandleKind::$kind(tensor) => $opened(tensor, handle.shape),
                other => panic!("{} was given a handle of kind {}", stringify!($open), other.name()),
            }
        }

        fn $close(tensor: Self::$primitive) -> Self::Handle {
            HandleKind::$kind(tensor)
        }
    )+};
}
pub(crate) use handles;

impl<B: PackedBackend, M: ComputeType> BackendIr for Packed<B, M> {
    handles!();
}
