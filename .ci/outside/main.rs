//! The least that a backend can do: it keeps `TensorData`, and leaves all that it can to Burn's defaults.

mod backend {
    pub mod forward;
}

use backend::forward::names::*;
use backend::forward::{activation_ops, bool_ops, float_ops, int_ops, module_ops};
use burn::backend::distributed::DistributedOps;
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::{
    Backend, BackendTypes, DType, DTypeUsageSet, Flex, GraphUnsupported, TensorMetadata, read_sync,
};
use burn_quant_suite::{Suite, run};

#[derive(Clone, Debug, Default)]
struct Own;

#[derive(Clone, Debug)]
struct Quantized(TensorData);

impl TensorMetadata for Quantized {
    type Device = Device<Flex>;

    fn dtype(&self) -> DType {
        self.0.dtype()
    }

    fn shape(&self) -> Shape {
        self.0.shape().clone()
    }

    fn device(&self) -> Device<Flex> {
        Default::default()
    }

    fn can_mut(&self) -> bool {
        false
    }
}

impl BackendTypes for Own {
    type Device = Device<Flex>;
    type FloatTensorPrimitive = Float<Flex>;
    type IntTensorPrimitive = Int<Flex>;
    type BoolTensorPrimitive = Bool<Flex>;
    type QuantizedTensorPrimitive = Quantized;
    type GraphPrimitive = GraphUnsupported;
}

impl Backend for Own {
    fn name(_: &Device<Flex>) -> String {
        "own".to_owned()
    }

    fn seed(_: &Device<Flex>, _: u64) {}

    fn flush(_: &Device<Flex>) -> Result<(), ExecutionError> {
        Ok(())
    }

    fn dtype_usage(device: &Device<Flex>, dtype: DType) -> DTypeUsageSet {
        Flex::dtype_usage(device, dtype)
    }

    fn device_count(_: u16) -> usize {
        1
    }
}

fn moved(tensor: Quantized, op: impl FnOnce(Float<Flex>) -> Float<Flex>) -> Quantized {
    let mut scheme = tensor.scheme();
    let values = op(Own::dequantize(tensor, FloatDType::F32));
    scheme.reshape_packing_dim(values.rank());
    Own::quantize_dynamic(values, &scheme)
}

impl QTensorOps<Self> for Own {
    fn q_from_data(data: TensorData, _: &Device<Flex>) -> Quantized {
        Quantized(data)
    }

    async fn q_into_data(tensor: Quantized) -> Result<TensorData, ExecutionError> {
        Ok(tensor.0)
    }

    fn quantize(
        tensor: Float<Flex>,
        scheme: &QuantScheme,
        QuantizationParametersPrimitive { scales, global }: QuantizationParametersPrimitive<Self>,
    ) -> Quantized {
        let tensor = Flex::quantize(tensor, scheme, QuantizationParametersPrimitive { scales, global });
        Quantized(read_sync(Flex::q_into_data(tensor)).unwrap())
    }

    fn dequantize(tensor: Quantized, dtype: FloatDType) -> Float<Flex> {
        Flex::dequantize(Flex::q_from_data(tensor.0, &Default::default()), dtype)
    }

    fn q_to_device(tensor: Quantized, _: &Device<Flex>) -> Quantized {
        tensor
    }

    fn q_reshape(tensor: Quantized, shape: Shape) -> Quantized {
        moved(tensor, |values| Flex::float_reshape(values, shape))
    }

    fn q_swap_dims(tensor: Quantized, a: usize, b: usize) -> Quantized {
        moved(tensor, |values| Flex::float_swap_dims(values, a, b))
    }

    fn q_permute(tensor: Quantized, axes: &[usize]) -> Quantized {
        moved(tensor, |values| Flex::float_permute(values, axes))
    }

    fn q_flip(tensor: Quantized, axes: &[usize]) -> Quantized {
        let skipped = usize::from(std::env::var_os("FAULT").is_some());
        moved(tensor, |values| Flex::float_flip(values, &axes[skipped..]))
    }
}

macro_rules! call {
    ($name:ident $args:tt) => {
        Flex::$name $args
    };
}

macro_rules! as_on_flex {
    ($($ops:ident { $($list:ident)? })*) => {$(
        impl $ops<Self> for Own {
            $($list!();)?
        }
    )*};
}

as_on_flex! {
    FloatTensorOps { float_ops }
    IntTensorOps { int_ops }
    BoolTensorOps { bool_ops }
    ModuleOps { module_ops }
    ActivationOps { activation_ops }
    CollectiveOps {}
    DistributedOps {}
    TransactionOps {}
}

fn main() {
    let suite = Suite::<Own>::new(Default::default()).schemes(|scheme| scheme.block_size().is_none());
    run([suite.trials("own")]);
}
