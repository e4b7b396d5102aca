//! Hands every op that is not quantized to the inner backend.

// A provided method left out here would quietly replace the inner backend's own fast one.
#![deny(clippy::missing_trait_methods)]

use burn::backend::distributed::{DistributedConfig, DistributedOps, DistributedParams, TensorRef};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Backend, BackendGraph, DType, DTypeUsage, DTypeUsageSet, MemoryPoolUsage, ProfileDuration,
    ProfileOptions, ProfileToken, SlicedPoolReport, TensorMetadata,
};
use burn_quant_kernels::format::scheme;

use super::forward::names::*;
use super::forward::{
    activation_ops, bool_ops, collective_ops, float_ops, forward, int_ops, module_ops,
};
use super::matmul::{float_matmul, output_shape};
use super::{Packed, PackedBackend, compute::ComputeType};

/// Defines `call!`. The ops whose result may dwarf their operands tell `M` of its shape first.
macro_rules! route {
    ($d:tt given { $($given:ident)* } expanded { $($expanded:ident)* } repeated { $($repeated:ident)* } broadcast { $($broadcast:ident)* }) => {
        macro_rules! call {
            $(($given($d shape:ident $d($d rest:tt)*)) => {{
                M::admit(|| $d shape.to_vec());
                B::$given($d shape $d($d rest)*)
            }};)*
            $(($expanded($d tensor:ident, $d shape:ident)) => {{
                M::admit(|| $d shape.to_vec());
                B::$expanded($d tensor, $d shape)
            }};)*
            $(($repeated($d tensor:ident, $d axis:ident, $d times:ident)) => {{
                M::admit(|| vec![$d tensor.shape().num_elements(), $d times]);
                B::$repeated($d tensor, $d axis, $d times)
            }};)*
            $(($broadcast($d lhs:ident, $d rhs:ident)) => {{
                M::admit(|| $d lhs.shape().iter().zip($d rhs.shape().iter()).map(|(&a, &b)| a.max(b)).collect());
                B::$broadcast($d lhs, $d rhs)
            }};)*
            (float_matmul($d lhs:ident, $d rhs:ident)) => {{
                M::admit(|| output_shape(&$d lhs.shape(), &$d rhs.shape()).to_vec());
                float_matmul::<B>($d lhs, $d rhs)
            }};
            ($d name:ident $d args:tt) => { B::$d name $d args };
        }
    };
}

route! { $
    given {
        float_empty float_zeros float_ones float_full float_random
        int_empty int_zeros int_ones int_full int_random bool_empty bool_zeros bool_ones
    }
    expanded { float_expand int_expand bool_expand }
    repeated { float_repeat_dim int_repeat_dim bool_repeat_dim }
    broadcast { float_add float_sub float_mul float_div int_add int_sub int_mul int_div }
}

impl<B: PackedBackend, M: ComputeType> FloatTensorOps<Self> for Packed<B, M> {
    float_ops!();
}

impl<B: PackedBackend, M: ComputeType> IntTensorOps<Self> for Packed<B, M> {
    int_ops!();
}

impl<B: PackedBackend, M: ComputeType> BoolTensorOps<Self> for Packed<B, M> {
    bool_ops!();
}

impl<B: PackedBackend, M: ComputeType> ModuleOps<Self> for Packed<B, M> {
    module_ops!();
}

impl<B: PackedBackend, M: ComputeType> ActivationOps<Self> for Packed<B, M> {
    activation_ops!();
}

impl<B: PackedBackend, M: ComputeType> CollectiveOps<Self> for Packed<B, M> {
    collective_ops!();
}

impl<B: PackedBackend, M: ComputeType> Backend for Packed<B, M> {
    fn name(device: &Device<B>) -> String {
        format!("packed<{}>", B::name(device))
    }

    fn dtype_usage(device: &Device<B>, dtype: DType) -> DTypeUsageSet {
        match dtype {
            DType::QFloat(scheme) if scheme::check(&scheme, None).is_ok() => DTypeUsage::general(),
            DType::QFloat(_) => DTypeUsageSet::empty(),
            _ => B::dtype_usage(device, dtype),
        }
    }

    fn supports_dtype(device: &Device<B>, dtype: DType) -> bool {
        match dtype {
            DType::QFloat(_) => !Self::dtype_usage(device, dtype).is_empty(),
            _ => B::supports_dtype(device, dtype),
        }
    }

    fn memory_persistent_allocations<O: Send, I: Send, F: Fn(I) -> O + Send>(
        device: &Device<B>,
        input: I,
        func: F,
    ) -> O {
        B::memory_persistent_allocations(device, input, func)
    }

    fn profile<O: Send + 'static>(
        device: &Device<B>,
        options: ProfileOptions,
        func: impl FnOnce() -> O + Send,
    ) -> Result<(O, ProfileDuration), ExecutionError> {
        B::profile(device, options, func)
    }

    fn staging<'a, I: Iterator<Item = &'a mut TensorData>>(data: I, device: &Device<B>) {
        B::staging(data, device);
    }

    unsafe fn graph_replay(
        device: &Device<B>,
        graph: &BackendGraph<B>,
    ) -> Result<(), ExecutionError> {
        // SAFETY: the graph is `B`'s own, and the caller promises what `B` asks.
        unsafe { B::graph_replay(device, graph) }
    }

    forward! {
        (a: &Device<B>) -> bool { ad_enabled }
        (a: &Device<B>) -> () { memory_cleanup }
        (a: &Device<B>) -> Option<Vec<SlicedPoolReport>> { memory_pool_report }
        (a: &Device<B>) -> Option<MemoryPoolUsage> { memory_pool_usage }
        (a: &Device<B>) -> Option<u64> { memory_capacity }
        (a: &Device<B>, b: u64) -> () { seed }
        (a: &Device<B>) -> Result<(), ExecutionError> { sync flush graph_prepare graph_start_capture }
        (a: &Device<B>) -> Result<BackendGraph<B>, ExecutionError> { graph_stop_capture }
        (a: &Device<B>) -> Result<Option<ProfileToken>, ExecutionError> { profile_start }
        (a: &Device<B>, b: ProfileToken, c: ProfileOptions) -> Result<ProfileDuration, ExecutionError> { profile_end }
        (a: &Device<B>, b: ProfileToken) -> () { profile_abandon }
        (a: u16) -> usize { device_count }
    }
}

impl<B: PackedBackend, M: ComputeType> TransactionOps<Self> for Packed<B, M> {
    async fn tr_execute(
        reads: TransactionPrimitive<Self>,
    ) -> Result<TransactionPrimitiveData, ExecutionError> {
        let inner = TransactionPrimitive::new(
            reads.read_floats,
            Vec::new(),
            reads.read_ints,
            reads.read_bools,
        );
        let mut data = B::tr_execute(inner).await?;
        for tensor in reads.read_qfloats {
            data.read_qfloats.push(Self::q_into_data(tensor).await?);
        }
        Ok(data)
    }
}

impl<B: PackedBackend, M: ComputeType> DistributedOps<Self> for Packed<B, M> {
    fn submit_gradient_sync(tensor: TensorRef<Self>, params: DistributedParams) {
        B::submit_gradient_sync(TensorRef(tensor.0), params);
    }

    unsafe fn comm_device(tensor: &TensorRef<Self>) -> Device<B> {
        // SAFETY: the pointer is to `B`'s own primitive, and the caller promises what `B` asks.
        unsafe { B::comm_device(&TensorRef(tensor.0)) }
    }

    unsafe fn float_from_ref(tensor: &TensorRef<Self>) -> FloatTensor<B> {
        // SAFETY: as in `comm_device`.
        unsafe { B::float_from_ref(&TensorRef(tensor.0)) }
    }

    forward! {
        (a: &[Device<B>], b: DistributedConfig) -> () { start_communication_server }
        (a: &Device<B>) -> () { close_communication_server submit_sync_collective }
        (a: &Device<B>, b: Vec<DistributedParams>) -> () { register_sync_parameters }
    }
}
