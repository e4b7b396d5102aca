//! The signatures of the ops on float, integer and boolean tensors.

macro_rules! float_ops {
    () => { $crate::backend::forward::forward! {
        (a: TensorData, b: &Device<Self>) -> Float<Self> { float_from_data }
        (a: Shape, b: Distribution, c: &Device<Self>, d: FloatDType) -> Float<Self> { float_random }
        (a: Shape, b: &Device<Self>, c: FloatDType) -> Float<Self> { float_zeros float_ones float_empty }
        (a: Shape, b: Scalar, c: &Device<Self>, d: FloatDType) -> Float<Self> { float_full }
        (a: Float<Self>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            float_into_data }
        (a: Float<Self>, b: &Device<Self>) -> Float<Self> { float_to_device }
        (a: Float<Self>, b: IntDType) -> Int<Self> { float_into_int }
        (a: Float<Self>, b: usize, c: usize) -> Float<Self> { float_repeat_dim float_swap_dims float_topk
            }
        (a: Float<Self>, b: Float<Self>) -> Float<Self> { float_add float_sub float_mul float_div
            float_remainder float_fmod float_matmul float_powf float_hypot float_atan2 }
        (a: Float<Self>, b: Scalar) -> Float<Self> { float_add_scalar float_clamp_min float_clamp_max
            float_sub_scalar float_mul_scalar float_div_scalar float_remainder_scalar
            float_fmod_scalar float_powi_scalar float_powi_scalar_impl float_powf_scalar
            float_powf_scalar_impl }
        (a: Float<Self>, b: Scalar, c: Scalar) -> Float<Self> { float_clamp }
        (a: Float<Self>, b: Float<Self>, c: usize) -> Float<Self> { float_cross }
        (a: Float<Self>) -> Float<Self> { float_neg float_recip float_transpose float_detach float_sum
            float_prod float_mean float_exp float_log float_log1p float_sqrt float_abs float_cos
            float_sin float_tan float_cosh float_sinh float_tanh float_acos float_acosh float_asin
            float_asinh float_atan float_atanh float_round float_floor float_ceil float_trunc
            float_erf float_max float_min float_max_abs float_sign }
        (a: Float<Self>, b: &[usize]) -> Float<Self> { float_permute float_flip float_sum_dims }
        (a: Float<Self>, b: Shape) -> Float<Self> { float_reshape float_expand }
        (a: usize, b: Float<Self>, c: Int<Self>) -> Float<Self> { float_gather }
        (a: usize, b: Float<Self>, c: Int<Self>, d: Float<Self>, e: IndexingUpdateOp) -> Float<Self> {
            float_scatter }
        (a: Float<Self>, b: Int<Self>, c: Float<Self>, d: IndexingUpdateOp) -> Float<Self> {
            float_scatter_nd }
        (a: Float<Self>, b: Int<Self>) -> Float<Self> { float_gather_nd float_powi }
        (a: Float<Self>, b: usize, c: Int<Self>) -> Float<Self> { float_select }
        (a: Float<Self>, b: usize, c: Int<Self>, d: Float<Self>, e: IndexingUpdateOp) -> Float<Self> {
            float_select_assign }
        (a: Float<Self>, b: &[Slice]) -> Float<Self> { float_slice }
        (a: Float<Self>, b: &[Slice], c: Float<Self>) -> Float<Self> { float_slice_assign }
        (a: Float<Self>, b: Bool<Self>, c: Float<Self>) -> Float<Self> { float_mask_where }
        (a: Float<Self>, b: Bool<Self>, c: Scalar) -> Float<Self> { float_mask_fill }
        (a: Float<Self>, b: Bool<Self>) -> impl Future<Output = Float<Self>> + 'static + Send {
            float_mask_select }
        (a: Float<Self>, b: Float<Self>, c: BoolDType) -> Bool<Self> { float_equal float_not_equal
            float_greater float_greater_equal float_lower float_lower_equal }
        (a: Float<Self>, b: Scalar, c: BoolDType) -> Bool<Self> { float_equal_elem float_not_equal_elem
            float_greater_elem float_greater_equal_elem float_lower_elem float_lower_equal_elem }
        (a: Float<Self>, b: bool) -> Float<Self> { float_set_require_grad }
        (a: &Float<Self>) -> bool { float_is_require_grad }
        (a: Float<Self>, b: usize) -> Float<Self> { float_sum_dim float_prod_dim float_mean_dim
            float_cumsum float_cumprod float_cummin float_cummax float_max_dim float_min_dim
            float_max_abs_dim }
        (a: Float<Self>, b: FloatDType) -> Float<Self> { float_cast }
        (a: Vec<Float<Self>>, b: usize) -> Float<Self> { float_cat }
        (a: Float<Self>, b: usize, c: IntDType) -> Int<Self> { float_argmax float_argmin }
        (a: Float<Self>, b: usize, c: usize, d: IntDType) -> Int<Self> { float_argtopk }
        (a: Float<Self>, b: usize, c: usize, d: IntDType) -> (Float<Self>, Int<Self>) {
            float_topk_with_indices }
        (a: Float<Self>, b: usize, c: IntDType) -> (Float<Self>, Int<Self>) { float_max_dim_with_indices
            float_min_dim_with_indices }
        (a: Float<Self>, b: BoolDType) -> Bool<Self> { float_any float_all float_is_nan float_is_inf }
        (a: Float<Self>, b: usize, c: BoolDType) -> Bool<Self> { float_any_dim float_all_dim }
        (a: Float<Self>, b: usize, c: bool) -> Float<Self> { float_sort }
        (a: Float<Self>, b: usize, c: bool, d: IntDType) -> (Float<Self>, Int<Self>) {
            float_sort_with_indices }
        (a: Float<Self>, b: usize, c: bool, d: IntDType) -> Int<Self> { float_argsort }
        (a: Float<Self>, b: Float<Self>, c: GridSampleOptions) -> Float<Self> { float_grid_sample_2d }
        (a: Float<Self>, b: usize, c: usize, d: usize) -> Float<Self> { float_unfold }
        (a: Float<Self>, b: &[(usize, usize)], c: PadMode) -> Float<Self> { float_pad }
    } };
}
pub(crate) use float_ops;

macro_rules! int_ops {
    () => { $crate::backend::forward::forward! {
        (a: Shape, b: &Device<Self>, c: IntDType) -> Int<Self> { int_empty int_zeros int_ones }
        (a: Int<Self>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            int_into_data }
        (a: TensorData, b: &Device<Self>) -> Int<Self> { int_from_data }
        (a: Int<Self>, b: &Device<Self>) -> Int<Self> { int_to_device }
        (a: Int<Self>, b: Shape) -> Int<Self> { int_reshape int_expand }
        (a: Int<Self>, b: &[Slice]) -> Int<Self> { int_slice }
        (a: Int<Self>, b: &[Slice], c: Int<Self>) -> Int<Self> { int_slice_assign }
        (a: Int<Self>, b: FloatDType) -> Float<Self> { int_into_float }
        (a: Int<Self>, b: Bool<Self>, c: Int<Self>) -> Int<Self> { int_mask_where }
        (a: Int<Self>, b: Bool<Self>, c: Scalar) -> Int<Self> { int_mask_fill }
        (a: Int<Self>, b: Bool<Self>) -> impl Future<Output = Int<Self>> + 'static + Send { int_mask_select }
        (a: usize, b: Int<Self>, c: Int<Self>) -> Int<Self> { int_gather }
        (a: usize, b: Int<Self>, c: Int<Self>, d: Int<Self>, e: IndexingUpdateOp) -> Int<Self> { int_scatter }
        (a: Int<Self>, b: Int<Self>, c: Int<Self>, d: IndexingUpdateOp) -> Int<Self> {
            int_scatter_nd }
        (a: Int<Self>, b: Int<Self>) -> Int<Self> { int_gather_nd int_add int_powi int_sub int_mul int_div
            int_remainder int_matmul bitwise_and bitwise_or bitwise_xor bitwise_left_shift
            bitwise_right_shift }
        (a: Int<Self>, b: usize, c: Int<Self>) -> Int<Self> { int_select }
        (a: Int<Self>, b: usize, c: Int<Self>, d: Int<Self>, e: IndexingUpdateOp) -> Int<Self> {
            int_select_assign }
        (a: Int<Self>, b: usize, c: usize) -> Int<Self> { int_repeat_dim int_argtopk int_topk
            int_swap_dims }
        (a: Vec<Int<Self>>, b: usize) -> Int<Self> { int_cat }
        (a: Int<Self>, b: Int<Self>, c: BoolDType) -> Bool<Self> { int_equal int_not_equal int_greater
            int_greater_equal int_lower int_lower_equal }
        (a: Int<Self>, b: Scalar, c: BoolDType) -> Bool<Self> { int_equal_elem int_not_equal_elem
            int_greater_elem int_greater_equal_elem int_lower_elem int_lower_equal_elem }
        (a: Int<Self>, b: Scalar) -> Int<Self> { int_add_scalar int_powi_scalar int_powi_scalar_impl
            int_clamp_min int_clamp_max int_sub_scalar int_mul_scalar int_div_scalar
            int_remainder_scalar bitwise_and_scalar bitwise_or_scalar bitwise_xor_scalar
            bitwise_left_shift_scalar bitwise_right_shift_scalar }
        (a: Int<Self>) -> Int<Self> { int_square int_neg int_sum int_prod int_mean int_max int_max_abs
            int_min int_abs int_transpose int_sign bitwise_not }
        (a: Int<Self>, b: Scalar, c: Scalar) -> Int<Self> { int_clamp }
        (a: Shape, b: Scalar, c: &Device<Self>, d: IntDType) -> Int<Self> { int_full }
        (a: Int<Self>, b: usize) -> Int<Self> { int_sum_dim int_prod_dim int_mean_dim int_cumsum
            int_cumprod int_cummin int_cummax int_argmax int_argmin int_max_dim int_max_abs_dim
            int_min_dim }
        (a: Int<Self>, b: usize, c: usize) -> (Int<Self>, Int<Self>) { int_topk_with_indices }
        (a: Int<Self>, b: usize) -> (Int<Self>, Int<Self>) { int_max_dim_with_indices
            int_min_dim_with_indices }
        (a: Int<Self>, b: &[usize]) -> Int<Self> { int_permute int_flip }
        (a: Shape, b: Distribution, c: &Device<Self>, d: IntDType) -> Int<Self> { int_random }
        (a: Range<i64>, b: usize, c: &Device<Self>, d: IntDType) -> Int<Self> { int_arange_step }
        (a: Range<i64>, b: &Device<Self>, c: IntDType) -> Int<Self> { int_arange }
        (a: Int<Self>, b: BoolDType) -> Bool<Self> { int_any int_all }
        (a: Int<Self>, b: usize, c: BoolDType) -> Bool<Self> { int_any_dim int_all_dim }
        (a: Int<Self>, b: usize, c: bool) -> Int<Self> { int_sort int_argsort }
        (a: Int<Self>, b: usize, c: bool) -> (Int<Self>, Int<Self>) { int_sort_with_indices }
        (a: Int<Self>, b: IntDType) -> Int<Self> { int_cast }
        (a: Int<Self>, b: usize, c: usize, d: usize) -> Int<Self> { int_unfold }
        (a: Int<Self>, b: &[(usize, usize)], c: PadMode) -> Int<Self> { int_pad }
    } };
}
pub(crate) use int_ops;

macro_rules! bool_ops {
    () => { $crate::backend::forward::forward! {
        (a: Shape, b: &Device<Self>, c: BoolDType) -> Bool<Self> { bool_empty bool_zeros bool_ones }
        (a: Bool<Self>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            bool_into_data }
        (a: TensorData, b: &Device<Self>) -> Bool<Self> { bool_from_data }
        (a: Bool<Self>, b: IntDType) -> Int<Self> { bool_into_int }
        (a: Bool<Self>, b: FloatDType) -> Float<Self> { bool_into_float }
        (a: Bool<Self>, b: &Device<Self>) -> Bool<Self> { bool_to_device }
        (a: Bool<Self>, b: Shape) -> Bool<Self> { bool_reshape bool_expand }
        (a: Bool<Self>, b: &[Slice]) -> Bool<Self> { bool_slice }
        (a: Bool<Self>, b: &[Slice], c: Bool<Self>) -> Bool<Self> { bool_slice_assign }
        (a: Bool<Self>, b: Bool<Self>, c: Bool<Self>) -> Bool<Self> { bool_mask_where }
        (a: Bool<Self>, b: Bool<Self>, c: Scalar) -> Bool<Self> { bool_mask_fill }
        (a: Bool<Self>, b: Bool<Self>) -> impl Future<Output = Bool<Self>> + 'static + Send {
            bool_mask_select }
        (a: usize, b: Bool<Self>, c: Int<Self>) -> Bool<Self> { bool_gather }
        (a: usize, b: Bool<Self>, c: Int<Self>, d: Bool<Self>, e: IndexingUpdateOp) -> Bool<Self> { bool_scatter
            }
        (a: Bool<Self>, b: Int<Self>, c: Bool<Self>, d: IndexingUpdateOp) -> Bool<Self> { bool_scatter_nd }
        (a: Bool<Self>, b: Int<Self>) -> Bool<Self> { bool_gather_nd }
        (a: Bool<Self>, b: usize, c: Int<Self>) -> Bool<Self> { bool_select }
        (a: Bool<Self>, b: usize, c: Int<Self>, d: Bool<Self>, e: IndexingUpdateOp) -> Bool<Self> {
            bool_select_assign }
        (a: Bool<Self>, b: usize, c: usize) -> Bool<Self> { bool_repeat_dim bool_swap_dims }
        (a: Vec<Bool<Self>>, b: usize) -> Bool<Self> { bool_cat }
        (a: Bool<Self>, b: Bool<Self>) -> Bool<Self> { bool_equal bool_not_equal bool_and bool_or bool_xor }
        (a: Bool<Self>, b: Scalar) -> Bool<Self> { bool_equal_elem bool_not_equal_elem }
        (a: Bool<Self>) -> Bool<Self> { bool_not bool_transpose bool_any bool_all }
        (a: Bool<Self>, b: &[usize]) -> Bool<Self> { bool_permute bool_flip }
        (a: Bool<Self>, b: usize) -> Bool<Self> { bool_any_dim bool_all_dim }
        (a: Bool<Self>, b: IntDType) -> impl Future<Output = Int<Self>> + 'static + Send { bool_argwhere }
        (a: Bool<Self>, b: usize, c: usize, d: usize) -> Bool<Self> { bool_unfold }
    } };
}
pub(crate) use bool_ops;
