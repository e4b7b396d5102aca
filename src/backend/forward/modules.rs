//! The signatures of the ops of layers and activations, and those across devices.

macro_rules! module_ops {
    () => { $crate::backend::forward::forward! {
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Float<Self>, e: Float<Self>, f: f64) -> Float<Self> {
            batch_norm }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: f64) -> BatchNormTrain<Self> { batch_norm_train
            => BatchNormTrain { output mean variance } }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Float<Self>, e: f64, f: Float<Self>) ->
            BatchNormTrainBackward<Self> { batch_norm_train_backward => BatchNormTrainBackward {
            x_grad gamma_grad beta_grad } }
        (a: Float<Self>, b: Int<Self>) -> Float<Self> { embedding }
        (a: Float<Self>, b: Float<Self>, c: Int<Self>) -> Float<Self> { embedding_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>) -> Float<Self> { linear }
        (a: Float<Self>, b: Float<Self>) -> Float<Self> { linear_x_backward linear_weight_backward
            adaptive_avg_pool2d_backward adaptive_avg_pool3d_backward adaptive_avg_pool1d_backward }
        (a: Float<Self>) -> Float<Self> { linear_bias_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvOptions<1>) -> Float<Self> { conv1d }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvOptions<1>) -> Float<Self> { conv1d_x_backward
            conv1d_weight_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>) -> Float<Self> { conv1d_bias_backward
            conv2d_bias_backward conv3d_bias_backward conv_transpose1d_bias_backward
            conv_transpose2d_bias_backward conv_transpose3d_bias_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvOptions<2>) -> Float<Self> { conv2d }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvOptions<2>) -> Float<Self> { conv2d_x_backward
            conv2d_weight_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Option<Float<Self>>, e: Option<Float<Self>>,
            f: DeformConvOptions<2>) -> Float<Self> { deform_conv2d }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Option<Float<Self>>, e: Option<Float<Self>>,
            f: Float<Self>, g: DeformConvOptions<2>) -> DeformConv2dBackward<Self> {
            deform_conv2d_backward => DeformConv2dBackward { x_grad offset_grad weight_grad
            mask_grad bias_grad } }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvOptions<3>) -> Float<Self> { conv3d }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvOptions<3>) -> Float<Self> { conv3d_x_backward
            conv3d_weight_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvTransposeOptions<1>) -> Float<Self> {
            conv_transpose1d }
        (a: Float<Self>, b: Float<Self>, c: ConvTransposeOptions<1>) -> Float<Self> {
            conv_transpose1d_x_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvTransposeOptions<1>) -> Float<Self> {
            conv_transpose1d_weight_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvTransposeOptions<2>) -> Float<Self> {
            conv_transpose2d }
        (a: Float<Self>, b: Float<Self>, c: ConvTransposeOptions<2>) -> Float<Self> {
            conv_transpose2d_x_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvTransposeOptions<2>) -> Float<Self> {
            conv_transpose2d_weight_backward }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: ConvTransposeOptions<3>) -> Float<Self> {
            conv_transpose3d }
        (a: Float<Self>, b: Float<Self>, c: ConvTransposeOptions<3>) -> Float<Self> {
            conv_transpose3d_x_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: ConvTransposeOptions<3>) -> Float<Self> {
            conv_transpose3d_weight_backward }
        (a: Float<Self>, b: [usize; 2], c: UnfoldOptions) -> Float<Self> { unfold4d }
        (a: Float<Self>, b: [usize; 2], c: [usize; 2], d: UnfoldOptions) -> Float<Self> { fold4d }
        (a: Float<Self>, b: usize, c: usize, d: usize, e: usize, f: bool, g: bool) -> Float<Self> {
            avg_pool1d }
        (a: Float<Self>, b: Float<Self>, c: usize, d: usize, e: usize, f: usize, g: bool, h: bool) ->
            Float<Self> { avg_pool1d_backward }
        (a: Float<Self>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool, g: bool)
            -> Float<Self> { avg_pool2d }
        (a: Float<Self>, b: Float<Self>, c: [usize; 2], d: [usize; 2], e: [usize; 2], f: [usize; 2],
            g: bool, h: bool) -> Float<Self> { avg_pool2d_backward }
        (a: Float<Self>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool, g: bool)
            -> Float<Self> { avg_pool3d }
        (a: Float<Self>, b: Float<Self>, c: [usize; 3], d: [usize; 3], e: [usize; 3], f: [usize; 3],
            g: bool, h: bool) -> Float<Self> { avg_pool3d_backward }
        (a: Float<Self>, b: [usize; 2]) -> Float<Self> { adaptive_avg_pool2d }
        (a: Float<Self>, b: [usize; 3]) -> Float<Self> { adaptive_avg_pool3d }
        (a: Float<Self>, b: usize) -> Float<Self> { adaptive_avg_pool1d }
        (a: Float<Self>, b: usize, c: usize, d: usize, e: usize, f: bool) -> Float<Self> { max_pool1d }
        (a: Float<Self>, b: usize, c: usize, d: usize, e: usize, f: bool, g: IntDType) ->
            MaxPool1dWithIndices<Self> { max_pool1d_with_indices => MaxPool1dWithIndices { output
            indices } }
        (a: Float<Self>, b: usize, c: usize, d: usize, e: usize, f: bool, g: Float<Self>, h: Int<Self>) ->
            MaxPool1dBackward<Self> { max_pool1d_with_indices_backward => MaxPool1dBackward { x_grad
            } }
        (a: Float<Self>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool) ->
            Float<Self> { max_pool2d }
        (a: Float<Self>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool,
            g: IntDType) -> MaxPool2dWithIndices<Self> { max_pool2d_with_indices =>
            MaxPool2dWithIndices { output indices } }
        (a: Float<Self>, b: [usize; 2], c: [usize; 2], d: [usize; 2], e: [usize; 2], f: bool,
            g: Float<Self>, h: Int<Self>) -> MaxPool2dBackward<Self> { max_pool2d_with_indices_backward =>
            MaxPool2dBackward { x_grad } }
        (a: Float<Self>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool) ->
            Float<Self> { max_pool3d }
        (a: Float<Self>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool,
            g: IntDType) -> MaxPool3dWithIndices<Self> { max_pool3d_with_indices =>
            MaxPool3dWithIndices { output indices } }
        (a: Float<Self>, b: [usize; 3], c: [usize; 3], d: [usize; 3], e: [usize; 3], f: bool,
            g: Float<Self>, h: Int<Self>) -> MaxPool3dBackward<Self> { max_pool3d_with_indices_backward =>
            MaxPool3dBackward { x_grad } }
        (a: Float<Self>, b: [usize; 2], c: InterpolateOptions) -> Float<Self> { interpolate }
        (a: Float<Self>, b: Float<Self>, c: [usize; 2], d: InterpolateOptions) -> Float<Self> {
            interpolate_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Option<Bool<Self>>, e: Option<Float<Self>>,
            f: AttentionModuleOptions) -> Float<Self> { attention }
        () -> bool { has_attention_backward has_ctc_loss_backward }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: AttentionModuleOptions) -> (Float<Self>, Float<Self>) {
            attention_with_logsumexp }
        (a: Float<Self>, b: Float<Self>, c: Float<Self>, d: Float<Self>, e: Float<Self>, f: Float<Self>,
            g: AttentionModuleOptions) -> AttentionBackward<Self> { attention_backward =>
            AttentionBackward { query_grad key_grad value_grad } }
        (a: Float<Self>, b: Float<Self>, c: Option<Float<Self>>, d: f64) -> Float<Self> { layer_norm }
        (a: Float<Self>, b: Int<Self>, c: Int<Self>, d: Int<Self>, e: usize) -> Float<Self> { ctc_loss }
        (a: Float<Self>, b: Int<Self>, c: Int<Self>, d: Int<Self>, e: Float<Self>, f: usize) -> Float<Self> {
            ctc_loss_backward }
    } };
}
pub(crate) use module_ops;

macro_rules! activation_ops {
    () => { $crate::backend::forward::forward! {
        (a: Float<Self>, b: Scalar) -> Float<Self> { leaky_relu }
        (a: Float<Self>) -> Float<Self> { relu gelu sigmoid log_sigmoid }
        (a: Float<Self>, b: Float<Self>) -> Float<Self> { relu_backward prelu gelu_backward sigmoid_backward
            log_sigmoid_backward }
        (a: Float<Self>, b: Scalar, c: Scalar) -> Float<Self> { hard_sigmoid }
        (a: Float<Self>, b: usize) -> Float<Self> { softmax log_softmax softmin }
    } };
}
pub(crate) use activation_ops;

macro_rules! collective_ops {
    () => { $crate::backend::forward::forward! {
        (a: Vec<Float<Self>>, b: ReduceOperation) -> Vec<Float<Self>> { float_all_reduce }
        (a: Vec<Float<Self>>, b: usize) -> Vec<Float<Self>> { float_all_gather }
        (a: Vec<Float<Self>>, b: usize, c: ReduceOperation) -> Vec<Float<Self>> { float_reduce_scatter }
        (a: Vec<Float<Self>>, b: usize, c: usize) -> Vec<Float<Self>> { float_all_to_all }
        (a: Float<Self>, b: &[Device<Self>]) -> Vec<Float<Self>> { float_broadcast }
        (a: Vec<Int<Self>>, b: ReduceOperation) -> Vec<Int<Self>> { int_all_reduce }
        (a: Vec<Int<Self>>, b: usize) -> Vec<Int<Self>> { int_all_gather }
        (a: Vec<Int<Self>>, b: usize, c: ReduceOperation) -> Vec<Int<Self>> { int_reduce_scatter }
        (a: Vec<Int<Self>>, b: usize, c: usize) -> Vec<Int<Self>> { int_all_to_all }
        (a: Int<Self>, b: &[Device<Self>]) -> Vec<Int<Self>> { int_broadcast }
        (a: Vec<Bool<Self>>, b: usize) -> Vec<Bool<Self>> { bool_all_gather }
        (a: Vec<Bool<Self>>, b: usize, c: usize) -> Vec<Bool<Self>> { bool_all_to_all }
        (a: Bool<Self>, b: &[Device<Self>]) -> Vec<Bool<Self>> { bool_broadcast }
    } };
}
pub(crate) use collective_ops;
