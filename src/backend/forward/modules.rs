//! The ops of layers and activations, and those across devices.

use burn::backend::distributed::ReduceOperation;
use burn::backend::ops::*;
use burn::backend::tensor::{BoolTensor as Bool, Device, FloatTensor as Float, IntTensor as Int};
use burn::backend::{IntDType, Scalar};

use super::forward;
use crate::backend::{Packed, PackedBackend, compute::ComputeType};

impl<B: PackedBackend, M: ComputeType> ModuleOps<Self> for Packed<B, M> {
    forward! {
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Float<B>, e: Float<B>, f: f64) -> Float<B> {
            batch_norm }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: f64) -> BatchNormTrain<Self> { batch_norm_train
            => BatchNormTrain { output mean variance } }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Float<B>, e: f64, f: Float<B>) ->
            BatchNormTrainBackward<Self> { batch_norm_train_backward => BatchNormTrainBackward {
            x_grad gamma_grad beta_grad } }
        (a: Float<B>, b: Int<B>) -> Float<B> { embedding }
        (a: Float<B>, b: Float<B>, c: Int<B>) -> Float<B> { embedding_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>) -> Float<B> { linear }
        (a: Float<B>, b: Float<B>) -> Float<B> { linear_x_backward linear_weight_backward
            adaptive_avg_pool2d_backward adaptive_avg_pool3d_backward adaptive_avg_pool1d_backward }
        (a: Float<B>) -> Float<B> { linear_bias_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvOptions<1>) -> Float<B> { conv1d }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvOptions<1>) -> Float<B> { conv1d_x_backward
            conv1d_weight_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>) -> Float<B> { conv1d_bias_backward
            conv2d_bias_backward conv3d_bias_backward conv_transpose1d_bias_backward
            conv_transpose2d_bias_backward conv_transpose3d_bias_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvOptions<2>) -> Float<B> { conv2d }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvOptions<2>) -> Float<B> { conv2d_x_backward
            conv2d_weight_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Option<Float<B>>, e: Option<Float<B>>,
            f: DeformConvOptions<2>) -> Float<B> { deform_conv2d }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Option<Float<B>>, e: Option<Float<B>>,
            f: Float<B>, g: DeformConvOptions<2>) -> DeformConv2dBackward<Self> {
            deform_conv2d_backward => DeformConv2dBackward { x_grad offset_grad weight_grad
            mask_grad bias_grad } }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvOptions<3>) -> Float<B> { conv3d }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvOptions<3>) -> Float<B> { conv3d_x_backward
            conv3d_weight_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvTransposeOptions<1>) -> Float<B> {
            conv_transpose1d }
        (a: Float<B>, b: Float<B>, c: ConvTransposeOptions<1>) -> Float<B> {
            conv_transpose1d_x_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvTransposeOptions<1>) -> Float<B> {
            conv_transpose1d_weight_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvTransposeOptions<2>) -> Float<B> {
            conv_transpose2d }
        (a: Float<B>, b: Float<B>, c: ConvTransposeOptions<2>) -> Float<B> {
            conv_transpose2d_x_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvTransposeOptions<2>) -> Float<B> {
            conv_transpose2d_weight_backward }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: ConvTransposeOptions<3>) -> Float<B> {
            conv_transpose3d }
        (a: Float<B>, b: Float<B>, c: ConvTransposeOptions<3>) -> Float<B> {
            conv_transpose3d_x_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: ConvTransposeOptions<3>) -> Float<B> {
            conv_transpose3d_weight_backward }
        (a: Float<B>, b: [usize; 2], c: UnfoldOptions) -> Float<B> { unfold4d }
        (a: Float<B>, b: [usize; 2], c: [usize; 2], d: UnfoldOptions) -> Float<B> { fold4d }
        (a: Float<B>, b: usize, c: usize, d: usize, e: usize, f: bool, g: bool) -> Float<B> {
            avg_pool1d }
        (a: Float<B>, b: Float<B>, c: usize, d: usize, e: usize, f: usize, g: bool, h: bool) ->
            Float<B> { avg_pool1d_backward }
        (a: Float<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool, g: bool)
            -> Float<B> { avg_pool2d }
        (a: Float<B>, b: Float<B>, c: [usize; 2], d: [usize; 2], e: [usize; 2], f: [usize; 2],
            g: bool, h: bool) -> Float<B> { avg_pool2d_backward }
        (a: Float<B>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool, g: bool)
            -> Float<B> { avg_pool3d }
        (a: Float<B>, b: Float<B>, c: [usize; 3], d: [usize; 3], e: [usize; 3], f: [usize; 3],
            g: bool, h: bool) -> Float<B> { avg_pool3d_backward }
        (a: Float<B>, b: [usize; 2]) -> Float<B> { adaptive_avg_pool2d }
        (a: Float<B>, b: [usize; 3]) -> Float<B> { adaptive_avg_pool3d }
        (a: Float<B>, b: usize) -> Float<B> { adaptive_avg_pool1d }
        (a: Float<B>, b: usize, c: usize, d: usize, e: usize, f: bool) -> Float<B> { max_pool1d }
        (a: Float<B>, b: usize, c: usize, d: usize, e: usize, f: bool, g: IntDType) ->
            MaxPool1dWithIndices<Self> { max_pool1d_with_indices => MaxPool1dWithIndices { output
            indices } }
        (a: Float<B>, b: usize, c: usize, d: usize, e: usize, f: bool, g: Float<B>, h: Int<B>) ->
            MaxPool1dBackward<Self> { max_pool1d_with_indices_backward => MaxPool1dBackward { x_grad
            } }
        (a: Float<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool) ->
            Float<B> { max_pool2d }
        (a: Float<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool,
            g: IntDType) -> MaxPool2dWithIndices<Self> { max_pool2d_with_indices =>
            MaxPool2dWithIndices { output indices } }
        (a: Float<B>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool,
            g: Float<B>, h: Int<B>) -> MaxPool2dBackward<Self> { max_pool2d_with_indices_backward =>
            MaxPool2dBackward { x_grad } }
        (a: Float<B>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool) ->
            Float<B> { max_pool3d }
        (a: Float<B>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool,
            g: IntDType) -> MaxPool3dWithIndices<Self> { max_pool3d_with_indices =>
            MaxPool3dWithIndices { output indices } }
        (a: Float<B>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool,
            g: Float<B>, h: Int<B>) -> MaxPool3dBackward<Self> { max_pool3d_with_indices_backward =>
            MaxPool3dBackward { x_grad } }
        (a: Float<B>, b: [usize; 2], c: InterpolateOptions) -> Float<B> { interpolate }
        (a: Float<B>, b: Float<B>, c: [usize; 2], d: InterpolateOptions) -> Float<B> {
            interpolate_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Option<Bool<B>>, e: Option<Float<B>>,
            f: AttentionModuleOptions) -> Float<B> { attention }
        () -> bool { has_attention_backward has_ctc_loss_backward }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: AttentionModuleOptions) -> (Float<B>, Float<B>) {
            attention_with_logsumexp }
        (a: Float<B>, b: Float<B>, c: Float<B>, d: Float<B>, e: Float<B>, f: Float<B>,
            g: AttentionModuleOptions) -> AttentionBackward<Self> { attention_backward =>
            AttentionBackward { query_grad key_grad value_grad } }
        (a: Float<B>, b: Float<B>, c: Option<Float<B>>, d: f64) -> Float<B> { layer_norm }
        (a: Float<B>, b: Int<B>, c: Int<B>, d: Int<B>, e: usize) -> Float<B> { ctc_loss }
        (a: Float<B>, b: Int<B>, c: Int<B>, d: Int<B>, e: Float<B>, f: usize) -> Float<B> {
            ctc_loss_backward }
    }
}

impl<B: PackedBackend, M: ComputeType> ActivationOps<Self> for Packed<B, M> {
    forward! {
        (a: Float<B>, b: Scalar) -> Float<B> { leaky_relu }
        (a: Float<B>) -> Float<B> { relu gelu sigmoid log_sigmoid }
        (a: Float<B>, b: Float<B>) -> Float<B> { relu_backward prelu gelu_backward sigmoid_backward
            log_sigmoid_backward }
        (a: Float<B>, b: Scalar, c: Scalar) -> Float<B> { hard_sigmoid }
        (a: Float<B>, b: usize) -> Float<B> { softmax log_softmax softmin }
    }
}

impl<B: PackedBackend, M: ComputeType> CollectiveOps<Self> for Packed<B, M> {
    forward! {
        (a: Vec<Float<B>>, b: ReduceOperation) -> Vec<Float<B>> { float_all_reduce }
        (a: Vec<Float<B>>, b: usize) -> Vec<Float<B>> { float_all_gather }
        (a: Vec<Float<B>>, b: usize, c: ReduceOperation) -> Vec<Float<B>> { float_reduce_scatter }
        (a: Vec<Float<B>>, b: usize, c: usize) -> Vec<Float<B>> { float_all_to_all }
        (a: Float<B>, b: &[Device<B>]) -> Vec<Float<B>> { float_broadcast }
        (a: Vec<Int<B>>, b: ReduceOperation) -> Vec<Int<B>> { int_all_reduce }
        (a: Vec<Int<B>>, b: usize) -> Vec<Int<B>> { int_all_gather }
        (a: Vec<Int<B>>, b: usize, c: ReduceOperation) -> Vec<Int<B>> { int_reduce_scatter }
        (a: Vec<Int<B>>, b: usize, c: usize) -> Vec<Int<B>> { int_all_to_all }
        (a: Int<B>, b: &[Device<B>]) -> Vec<Int<B>> { int_broadcast }
        (a: Vec<Bool<B>>, b: usize) -> Vec<Bool<B>> { bool_all_gather }
        (a: Vec<Bool<B>>, b: usize, c: usize) -> Vec<Bool<B>> { bool_all_to_all }
        (a: Bool<B>, b: &[Device<B>]) -> Vec<Bool<B>> { bool_broadcast }
    }
}
