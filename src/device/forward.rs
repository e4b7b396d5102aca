//! Sends each op to [`ops`](super::ops) if it is listed here, and records it for the member if not.

// A provided method left out here would quietly replace the member's own fast one.
#![deny(clippy::missing_trait_methods)]

use burn::backend::{Dispatch, DispatchTensor};

use super::Hybrid;
use super::engine::{Lazy, Outcome, member};
use super::ops::{
    at_once, attention, convolution, elementwise, norms, pooling, products, unfrozen, views,
};
use crate::backend::forward::names::*;
use crate::backend::forward::{activation_ops, bool_ops, float_ops, int_ops, module_ops};

/// Defines `call!` for the impls that follow.
macro_rules! route {
    ($d:tt $($module:ident { $($name:ident)* })* $(@$threads:ident { $($known:ident)* })* _ => $($usual:ident)?) => {
        macro_rules! call {
            $($(($name $d args:tt) => { $module::$name $d args };)*)*
            $($(($known $d args:tt) => { member!($threads $known $d args) };)*)*
            ($d name:ident $d args:tt) => { member!($($usual)? $d name $d args) };
        }
    };
}

macro_rules! outcomes {
    ($($name:ident { $($field:ident)* })*) => {$(
        impl Outcome for $name<Dispatch> {
            type Deferred = $name<Hybrid>;
            const COUNT: usize = [$(stringify!($field)),*].len();

            fn into_tensors(self) -> Vec<DispatchTensor> {
                vec![$(self.$field),*]
            }

            #[allow(clippy::useless_conversion)]
            fn deferred(mut next: impl FnMut() -> Lazy) -> $name<Hybrid> {
                $name { $($field: next().into()),* }
            }
        }
    )*};
}

outcomes! {
    BatchNormTrain { output mean variance }
    BatchNormTrainBackward { x_grad gamma_grad beta_grad }
    AttentionBackward { query_grad key_grad value_grad }
    MaxPool1dWithIndices { output indices }
    MaxPool2dWithIndices { output indices }
    MaxPool3dWithIndices { output indices }
    MaxPool1dBackward { x_grad }
    MaxPool2dBackward { x_grad }
    MaxPool3dBackward { x_grad }
}

mod tensors {
    use super::*;

    route! { $
        at_once {
            float_from_data int_from_data bool_from_data float_into_data int_into_data bool_into_data
            float_mask_select int_mask_select bool_mask_select bool_argwhere
            float_empty float_is_require_grad float_to_device
        }
        views { float_permute float_expand float_select float_slice float_cat }
        elementwise {
            float_add_scalar float_sub_scalar float_clamp_min float_clamp_max
            float_erf float_tanh relu leaky_relu hard_sigmoid gelu sigmoid softmax
        }
        unfrozen {
            float_add float_sub float_mul float_div float_mul_scalar float_div_scalar float_clamp
            float_mask_fill float_cast float_sign float_reshape float_swap_dims float_sum_dim float_matmul
        }
        // Flex does these in place where it can, which needs the op to have its input to itself.
        @Own { float_slice_assign int_slice_assign bool_slice_assign }
        @Serial {
            float_neg float_recip float_exp float_log float_log1p float_sqrt float_abs float_cos float_sin
            float_round float_floor float_ceil float_powf_scalar_impl float_powi_scalar_impl
            float_mask_where relu_backward gelu_backward sigmoid_backward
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
        at_once { has_attention_backward has_ctc_loss_backward deform_conv2d_backward }
        views { embedding }
        products { linear linear_x_backward }
        unfrozen {
            linear_weight_backward embedding_backward
            conv1d_weight_backward conv2d_weight_backward conv3d_weight_backward
            conv_transpose1d_weight_backward conv_transpose2d_weight_backward conv_transpose3d_weight_backward
        }
        attention { attention }
        norms { layer_norm batch_norm }
        convolution { conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d }
        pooling {
            max_pool1d max_pool2d avg_pool1d avg_pool2d adaptive_avg_pool1d adaptive_avg_pool2d interpolate
        }
        _ => Rayon
    }

    impl ModuleOps<Self> for Hybrid {
        module_ops!();
    }
}
