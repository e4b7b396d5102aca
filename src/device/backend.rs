//! The backend behind the device.

use burn::backend::distributed::DistributedOps;
use burn::backend::ir::{BackendIr, HandleKind, TensorHandle};
use burn::backend::ops::{CollectiveOps, QTensorOps, TransactionOps};
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::{
    Backend, BackendTypes, DType, DTypeUsageSet, Dispatch, DispatchDevice, DispatchTensor,
    ExecutionError, FloatDType, GraphUnsupported, Shape, Slice, TensorData, TensorMetadata,
    TensorPrimitive,
};

use super::View;
use super::float::Float;
use super::shield::shielded;
use crate::backend::handles;
use crate::{Packed, PackedTensor};

/// A backend whose float tensors are dense or packed. Burn sees no difference.
///
/// It reaches its member through `Dispatch`, so one copy of the code serves every backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hybrid;

/// It takes the tensors that Burn knows to be quantized.
type Schemes = Packed<Dispatch, crate::compute::Float16>;
type Quantized = PackedTensor<Dispatch>;

impl BackendTypes for Hybrid {
    type Device = DispatchDevice;
    type FloatTensorPrimitive = Float;
    type IntTensorPrimitive = DispatchTensor;
    type BoolTensorPrimitive = DispatchTensor;
    type QuantizedTensorPrimitive = Quantized;
    type GraphPrimitive = GraphUnsupported;
}

impl Backend for Hybrid {
    fn name(device: &DispatchDevice) -> String {
        Schemes::name(device)
    }

    fn seed(device: &DispatchDevice, seed: u64) {
        Dispatch::seed(device, seed);
    }

    fn sync(device: &DispatchDevice) -> Result<(), ExecutionError> {
        Dispatch::sync(device)
    }

    fn flush(device: &DispatchDevice) -> Result<(), ExecutionError> {
        Dispatch::flush(device)
    }

    fn dtype_usage(device: &DispatchDevice, dtype: DType) -> DTypeUsageSet {
        Schemes::dtype_usage(device, dtype)
    }

    fn device_count(type_id: u16) -> usize {
        Dispatch::device_count(type_id)
    }
}

impl BackendIr for Hybrid {
    handles!();
}

impl CollectiveOps<Self> for Hybrid {}
impl DistributedOps<Self> for Hybrid {}
impl TransactionOps<Self> for Hybrid {}

macro_rules! moves {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {$(
        fn $name(tensor: Quantized, $($arg: $type),*) -> Quantized {
            shielded(|| Schemes::$name(tensor, $($arg),*))
        }
    )*};
}

/// Burn answers the ops that are not here before they reach any group.
impl QTensorOps<Self> for Hybrid {
    fn q_from_data(data: TensorData, device: &DispatchDevice) -> Quantized {
        shielded(|| Schemes::q_from_data(data, device))
    }

    async fn q_into_data(tensor: Quantized) -> Result<TensorData, ExecutionError> {
        Schemes::q_into_data(tensor).await
    }

    fn quantize(
        tensor: Float,
        scheme: &QuantScheme,
        QuantizationParametersPrimitive { scales, global }: QuantizationParametersPrimitive<Self>,
    ) -> Quantized {
        shielded(|| {
            let (scales, global) = (scales.dense(), global.map(Float::dense));
            let qparams = QuantizationParametersPrimitive { scales, global };
            Schemes::quantize(tensor.dense(), scheme, qparams)
        })
    }

    /// Burn dequantizes ahead of lookups, convolutions and gradients, so this only relabels.
    fn dequantize(tensor: Quantized, dtype: FloatDType) -> Float {
        View::of_scheme(tensor, dtype).into()
    }

    fn q_matmul(lhs: TensorPrimitive<Self>, rhs: TensorPrimitive<Self>) -> TensorPrimitive<Self> {
        let operand = |tensor| match tensor {
            TensorPrimitive::<Self>::Float(float) => TensorPrimitive::Float(float.dense()),
            TensorPrimitive::QFloat(packed) => TensorPrimitive::QFloat(packed),
        };
        match shielded(|| Schemes::q_matmul(operand(lhs), operand(rhs))) {
            TensorPrimitive::Float(output) => TensorPrimitive::Float(output.into()),
            TensorPrimitive::QFloat(output) => TensorPrimitive::QFloat(output),
        }
    }

    fn q_gather(dim: usize, tensor: Quantized, indices: DispatchTensor) -> Quantized {
        shielded(|| Schemes::q_gather(dim, tensor, indices))
    }

    fn q_to_device(tensor: Quantized, device: &DispatchDevice) -> Quantized {
        if tensor.device() == *device { tensor } else { Schemes::q_to_device(tensor, device) }
    }

    moves! {
        q_reshape(shape: Shape);
        q_expand(shape: Shape);
        q_swap_dims(dim1: usize, dim2: usize);
        q_permute(axes: &[usize]);
        q_flip(axes: &[usize]);
        q_slice(slices: &[Slice]);
        q_select(dim: usize, indices: DispatchTensor);
    }
}
