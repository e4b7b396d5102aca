//! Sends each op to [`ops`](super::ops) if it is listed here, and to the member if not.

// A provided method left out here would quietly replace the member's own fast one.
#![deny(clippy::missing_trait_methods)]

use super::Hybrid;
use super::shield::member;
use super::{convolution, ops};
use crate::backend::forward::names::*;
use crate::backend::forward::{activation_ops, bool_ops, float_ops, int_ops, module_ops};

/// Defines `call!` for the impls that follow.
macro_rules! route {
    ($d:tt $($module:ident { $($name:ident)* })* _ => $($always:ident)?) => {
        macro_rules! call {
            $($(($name $d args:tt) => { $module::$name $d args };)*)*
            ($d name:ident $d args:tt) => { member!($($always)? $d name $d args) };
        }
    };
}

mod tensors {
    use super::*;

    route! { $
        ops {
            float_empty float_into_data float_mask_select float_is_require_grad float_to_device
            float_swap_dims float_permute float_reshape float_expand float_cast float_select float_slice
            float_matmul float_add float_sub float_mul float_div float_mul_scalar float_div_scalar
            float_mask_fill float_erf float_tanh gelu sigmoid softmax
        }
        _ =>
    }

    impl FloatTensorOps<Self> for Hybrid {
        float_ops!();
    }

    impl IntTensorOps<Self> for Hybrid {
        int_ops!();
    }

    impl BoolTensorOps<Self> for Hybrid {
        bool_ops!();
    }

    impl ActivationOps<Self> for Hybrid {
        activation_ops!();
    }
}

mod modules {
    use super::*;

    route! { $
        ops { linear linear_x_backward linear_weight_backward embedding layer_norm attention }
        convolution { conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d }
        _ => always
    }

    impl ModuleOps<Self> for Hybrid {
        module_ops!();
    }
}
