//! The backend behind the device.

use burn::backend::distributed::DistributedOps;
use burn::backend::ir::{BackendIr, HandleKind, TensorHandle};
use burn::backend::ops::{CollectiveOps, QTensorOps, TransactionOps};
use burn::backend::quantization::{QuantPropagation, QuantScheme, QuantizationParametersPrimitive};
use burn::backend::{
    Backend, BackendTypes, DType, DTypeUsageSet, Dispatch, DispatchDevice, DispatchTensor,
    ExecutionError, FloatDType, GraphUnsupported, Shape, Slice, TensorData, TensorMetadata,
    TensorPrimitive, get_device_settings,
};

use super::View;
use super::engine::{Kind, Lazy, Op, Threads, aside, finish_all};
use super::float::Float;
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
    type IntTensorPrimitive = Lazy;
    type BoolTensorPrimitive = Lazy;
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
        finish_all();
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

fn not_float(tensor: Lazy, shape: Shape) -> Lazy {
    tensor.not_float().with_shape(shape)
}

/// Runs an op on the member's quantized tensors, which cannot be deferred.
fn shielded<T: Send>(device: &DispatchDevice, op: impl FnOnce() -> T + Send) -> T {
    if matches!(device, DispatchDevice::Flex(_)) { aside(op) } else { op() }
}

impl BackendIr for Hybrid {
    type Handle = HandleKind<Self>;

    handles! {
        Float(FloatTensorPrimitive): float_tensor, float_tensor_handle, Float::with_shape;
        Int(IntTensorPrimitive): int_tensor, int_tensor_handle, not_float;
        Bool(BoolTensorPrimitive): bool_tensor, bool_tensor_handle, not_float;
        Quantized(QuantizedTensorPrimitive): quantized_tensor, quantized_tensor_handle, |tensor, _| tensor;
    }
}

impl CollectiveOps<Self> for Hybrid {}
impl DistributedOps<Self> for Hybrid {}
impl TransactionOps<Self> for Hybrid {}

macro_rules! moves {
    ($($name:ident($($arg:ident: $type:ty),*);)*) => {$(
        fn $name(tensor: Quantized, $($arg: $type),*) -> Quantized {
            shielded(&tensor.device(), || Schemes::$name(tensor, $($arg),*))
        }
    )*};
}

/// Burn answers the ops that are not here before they reach any group.
impl QTensorOps<Self> for Hybrid {
    fn q_from_data(data: TensorData, device: &DispatchDevice) -> Quantized {
        shielded(device, || Schemes::q_from_data(data, device))
    }

    async fn q_into_data(tensor: Quantized) -> Result<TensorData, ExecutionError> {
        Schemes::q_into_data(tensor).await
    }

    fn quantize(
        tensor: Float,
        scheme: &QuantScheme,
        QuantizationParametersPrimitive { scales, global }: QuantizationParametersPrimitive<Self>,
    ) -> Quantized {
        let now = |tensor: Float| tensor.dense().now();
        let (tensor, qparams) = (
            now(tensor),
            QuantizationParametersPrimitive { scales: now(scales), global: global.map(now) },
        );
        shielded(&tensor.device(), || Schemes::quantize(tensor, scheme, qparams))
    }

    /// Burn dequantizes ahead of lookups, convolutions and gradients, so this only relabels.
    fn dequantize(tensor: Quantized, dtype: FloatDType) -> Float {
        View::of_scheme(tensor, dtype).into()
    }

    fn q_matmul(lhs: TensorPrimitive<Self>, rhs: TensorPrimitive<Self>) -> TensorPrimitive<Self> {
        let split = |tensor| match tensor {
            TensorPrimitive::<Self>::Float(float) => (Some(float.dense()), None),
            TensorPrimitive::QFloat(packed) => (None, Some(packed)),
        };
        let settings = get_device_settings::<Dispatch>(&lhs.device());
        let ((left, left_packed), (right, right_packed)) = (split(lhs), split(rhs));
        let floats = Vec::from_iter(left.into_iter().chain(right));
        let device = left_packed.iter().chain(&right_packed).map(Quantized::device).next();
        let multiply = move |next: &mut dyn FnMut() -> DispatchTensor| {
            let [lhs, rhs] = [&left_packed, &right_packed].map(|packed| match packed {
                Some(packed) => TensorPrimitive::QFloat(packed.clone()),
                None => TensorPrimitive::Float(next()),
            });
            Schemes::q_matmul(lhs, rhs)
        };
        if let ([float], QuantPropagation::Inhibit) =
            (&floats[..], settings.quantization.propagation)
        {
            let dtype = float.dtype();
            let op = Op::new((Kind::Closed, Threads::Rayon), floats, move |inputs, _| {
                multiply(&mut || inputs.as_it_lies(0)).tensor().into()
            });
            return TensorPrimitive::Float(op.defer(Some(dtype)).into());
        }
        let mut floats = Vec::from_iter(floats.into_iter().map(Lazy::now)).into_iter();
        let device = device.expect("an operand is quantized");
        match shielded(&device, || multiply(&mut || floats.next().expect("the operand is float"))) {
            TensorPrimitive::Float(output) => TensorPrimitive::Float(output.into()),
            TensorPrimitive::QFloat(output) => TensorPrimitive::QFloat(output),
        }
    }

    fn q_gather(dim: usize, tensor: Quantized, indices: Lazy) -> Quantized {
        let indices = indices.now();
        shielded(&tensor.device(), || Schemes::q_gather(dim, tensor, indices))
    }

    fn q_select(tensor: Quantized, dim: usize, indices: Lazy) -> Quantized {
        let indices = indices.now();
        shielded(&tensor.device(), || Schemes::q_select(tensor, dim, indices))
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
    }
}
