//! The signatures of Burn's float, integer and boolean ops, listed once as macros.
//!
//! A backend that hands those ops to another expands the lists, with a `call!` of its own.

mod modules;
mod tensors;

pub(crate) use modules::{activation_ops, collective_ops, module_ops};
pub(crate) use tensors::{bool_ops, float_ops, int_ops};

/// What the signatures name.
pub(crate) mod names {
    pub use burn::backend::distributed::ReduceOperation;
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
