//! Hands every op that is not quantized to an inner backend.
//!
//! The signatures are listed once, as macros. [`Packed`] and the device's backend both expand them,
//! each with a `call!` of its own.

// A provided method left out here would quietly replace the inner backend's own fast one.
#![deny(clippy::missing_trait_methods)]

mod device;
mod modules;
mod tensors;

use burn::backend::distributed::ReduceOperation;

use self::names::*;
use super::{Packed, PackedBackend, compute::ComputeType};

pub(crate) use modules::{activation_ops, collective_ops, module_ops};
pub(crate) use tensors::{bool_ops, float_ops, int_ops};

/// What the signatures name.
pub(crate) mod names {
    pub use burn::backend::ops::*;
    pub use burn::backend::tensor::{
        BoolTensor as Bool, Device, FloatTensor as Float, IntTensor as Int,
    };
    pub use burn::backend::{
        BoolDType, Distribution, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice,
        TensorData,
    };
    pub use burn::tensor::IndexingUpdateOp;
    pub use core::ops::Range;
}

/// Turns an argument into the inner backend's type for it, or a result back.
pub(crate) trait Convert<T> {
    fn convert(self) -> T;
}

impl<T> Convert<T> for T {
    #[inline(always)]
    fn convert(self) -> T {
        self
    }
}

/// Forwards trait methods, listed after the signature that they share.
///
/// `=> Name { fields }` rebuilds a result that is generic over the backend.
macro_rules! forward {
    ($($args:tt -> $output:ty { $($name:ident)* $(=> $result:ident { $($field:ident)* })? })*) => {$(
        $crate::backend::forward::forward!(@group $args, $output, [$($result $($field)*)?], $($name)*);
    )*};
    (@group $args:tt, $output:ty, $rebuild:tt, $($name:ident)*) => {
        $($crate::backend::forward::forward!(@one $name $args, $output, $rebuild);)*
    };
    (@one $name:ident ($($arg:ident: $type:ty),*), $output:ty, []) => {
        fn $name($($arg: $type),*) -> $output {
            $crate::backend::forward::Convert::convert(call!($name($($arg),*)))
        }
    };
    (@one $name:ident ($($arg:ident: $type:ty),*), $output:ty, [$result:ident $($field:ident)*]) => {
        fn $name($($arg: $type),*) -> $output {
            let $result { $($field),* } = call!($name($($arg),*));
            $result { $($field: $crate::backend::forward::Convert::convert($field)),* }
        }
    };
}
pub(crate) use forward;

macro_rules! call {
    (float_matmul $args:tt) => {
        super::matmul::float_matmul::<B> $args
    };
    ($name:ident $args:tt) => {
        B::$name $args
    };
}
use call;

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
