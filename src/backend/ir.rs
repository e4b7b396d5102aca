//! Handles for Burn's interpreters, such as the remote server.

use burn::backend::ir::{BackendIr, HandleKind, TensorHandle};
use burn::backend::tensor::{BoolTensor, FloatTensor, IntTensor, QuantizedTensor};

use super::{Packed, PackedBackend, compute::ComputeType};

macro_rules! handles {
    ($($kind:ident($primitive:ident): $open:ident, $close:ident;)*) => {$(
        fn $open(handle: TensorHandle<Self::Handle>) -> $primitive<Self> {
            match handle.handle {
                HandleKind::$kind(tensor) => tensor,
                other => panic!("{} was given a handle of kind {}", stringify!($open), other.name()),
            }
        }

        fn $close(tensor: $primitive<Self>) -> Self::Handle {
            HandleKind::$kind(tensor)
        }
    )*};
}

impl<B: PackedBackend, M: ComputeType> BackendIr for Packed<B, M> {
    type Handle = HandleKind<Self>;

    handles! {
        Float(FloatTensor): float_tensor, float_tensor_handle;
        Int(IntTensor): int_tensor, int_tensor_handle;
        Bool(BoolTensor): bool_tensor, bool_tensor_handle;
        Quantized(QuantizedTensor): quantized_tensor, quantized_tensor_handle;
    }
}
