//! The ops on float, integer and boolean tensors.

use burn::backend::ops::*;
use burn::backend::tensor::{BoolTensor as Bool, Device, FloatTensor as Float, IntTensor as Int};
use burn::backend::{
    BoolDType, Distribution, ExecutionError, FloatDType, IntDType, Scalar, Shape, Slice, TensorData,
};
use burn::tensor::IndexingUpdateOp;
use core::ops::Range;

use super::forward;
use crate::backend::{Packed, PackedBackend, compute::ComputeType};

impl<B: PackedBackend, M: ComputeType> FloatTensorOps<Self> for Packed<B, M> {
    forward! {
        (a: TensorData, b: &Device<B>) -> Float<B> { float_from_data }
        (a: Shape, b: Distribution, c: &Device<B>, d: FloatDType) -> Float<B> { float_random }
        (a: Shape, b: &Device<B>, c: FloatDType) -> Float<B> { float_zeros float_ones float_empty }
        (a: Shape, b: Scalar, c: &Device<B>, d: FloatDType) -> Float<B> { float_full }
        (a: Float<B>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            float_into_data }
        (a: Float<B>, b: &Device<B>) -> Float<B> { float_to_device }
        (a: Float<B>, b: IntDType) -> Int<B> { float_into_int }
        (a: Float<B>, b: usize, c: usize) -> Float<B> { float_repeat_dim float_swap_dims float_topk
            }
        (a: Float<B>, b: Float<B>) -> Float<B> { float_add float_sub float_mul float_div
            float_remainder float_fmod float_matmul float_powf float_hypot float_atan2 }
        (a: Float<B>, b: Scalar) -> Float<B> { float_add_scalar float_clamp_min float_clamp_max
            float_sub_scalar float_mul_scalar float_div_scalar float_remainder_scalar
            float_fmod_scalar float_powi_scalar float_powi_scalar_impl float_powf_scalar
            float_powf_scalar_impl }
        (a: Float<B>, b: Scalar, c: Scalar) -> Float<B> { float_clamp }
        (a: Float<B>, b: Float<B>, c: usize) -> Float<B> { float_cross }
        (a: Float<B>) -> Float<B> { float_neg float_recip float_transpose float_detach float_sum
            float_prod float_mean float_exp float_log float_log1p float_sqrt float_abs float_cos
            float_sin float_tan float_cosh float_sinh float_tanh float_acos float_acosh float_asin
            float_asinh float_atan float_atanh float_round float_floor float_ceil float_trunc
            float_erf float_max float_min float_max_abs float_sign }
        (a: Float<B>, b: &[usize]) -> Float<B> { float_permute float_flip float_sum_dims }
        (a: Float<B>, b: Shape) -> Float<B> { float_reshape float_expand }
        (a: usize, b: Float<B>, c: Int<B>) -> Float<B> { float_gather }
        (a: usize, b: Float<B>, c: Int<B>, d: Float<B>, e: IndexingUpdateOp) -> Float<B> {
            float_scatter }
        (a: Float<B>, b: Int<B>, c: Float<B>, d: IndexingUpdateOp) -> Float<B> {
            float_scatter_nd }
        (a: Float<B>, b: Int<B>) -> Float<B> { float_gather_nd float_powi }
        (a: Float<B>, b: usize, c: Int<B>) -> Float<B> { float_select }
        (a: Float<B>, b: usize, c: Int<B>, d: Float<B>, e: IndexingUpdateOp) -> Float<B> {
            float_select_assign }
        (a: Float<B>, b: &[Slice]) -> Float<B> { float_slice }
        (a: Float<B>, b: &[Slice], c: Float<B>) -> Float<B> { float_slice_assign }
        (a: Float<B>, b: Bool<B>, c: Float<B>) -> Float<B> { float_mask_where }
        (a: Float<B>, b: Bool<B>, c: Scalar) -> Float<B> { float_mask_fill }
        (a: Float<B>, b: Bool<B>) -> impl Future<Output = Float<B>> + 'static + Send {
            float_mask_select }
        (a: Float<B>, b: Float<B>, c: BoolDType) -> Bool<B> { float_equal float_not_equal
            float_greater float_greater_equal float_lower float_lower_equal }
        (a: Float<B>, b: Scalar, c: BoolDType) -> Bool<B> { float_equal_elem float_not_equal_elem
            float_greater_elem float_greater_equal_elem float_lower_elem float_lower_equal_elem }
        (a: Float<B>, b: bool) -> Float<B> { float_set_require_grad }
        (a: &Float<B>) -> bool { float_is_require_grad }
        (a: Float<B>, b: usize) -> Float<B> { float_sum_dim float_prod_dim float_mean_dim
            float_cumsum float_cumprod float_cummin float_cummax float_max_dim float_min_dim
            float_max_abs_dim }
        (a: Float<B>, b: FloatDType) -> Float<B> { float_cast }
        (a: Vec<Float<B>>, b: usize) -> Float<B> { float_cat }
        (a: Float<B>, b: usize, c: IntDType) -> Int<B> { float_argmax float_argmin }
        (a: Float<B>, b: usize, c: usize, d: IntDType) -> Int<B> { float_argtopk }
        (a: Float<B>, b: usize, c: usize, d: IntDType) -> (Float<B>, Int<B>) {
            float_topk_with_indices }
        (a: Float<B>, b: usize, c: IntDType) -> (Float<B>, Int<B>) { float_max_dim_with_indices
            float_min_dim_with_indices }
        (a: Float<B>, b: BoolDType) -> Bool<B> { float_any float_all float_is_nan float_is_inf }
        (a: Float<B>, b: usize, c: BoolDType) -> Bool<B> { float_any_dim float_all_dim }
        (a: Float<B>, b: usize, c: bool) -> Float<B> { float_sort }
        (a: Float<B>, b: usize, c: bool, d: IntDType) -> (Float<B>, Int<B>) {
            float_sort_with_indices }
        (a: Float<B>, b: usize, c: bool, d: IntDType) -> Int<B> { float_argsort }
        (a: Float<B>, b: Float<B>, c: GridSampleOptions) -> Float<B> { float_grid_sample_2d }
        (a: Float<B>, b: usize, c: usize, d: usize) -> Float<B> { float_unfold }
        (a: Float<B>, b: &[(usize, usize)], c: PadMode) -> Float<B> { float_pad }
    }
}

impl<B: PackedBackend, M: ComputeType> IntTensorOps<Self> for Packed<B, M> {
    forward! {
        (a: Shape, b: &Device<B>, c: IntDType) -> Int<B> { int_empty int_zeros int_ones }
        (a: Int<B>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            int_into_data }
        (a: TensorData, b: &Device<B>) -> Int<B> { int_from_data }
        (a: Int<B>, b: &Device<B>) -> Int<B> { int_to_device }
        (a: Int<B>, b: Shape) -> Int<B> { int_reshape int_expand }
        (a: Int<B>, b: &[Slice]) -> Int<B> { int_slice }
        (a: Int<B>, b: &[Slice], c: Int<B>) -> Int<B> { int_slice_assign }
        (a: Int<B>, b: FloatDType) -> Float<B> { int_into_float }
        (a: Int<B>, b: Bool<B>, c: Int<B>) -> Int<B> { int_mask_where }
        (a: Int<B>, b: Bool<B>, c: Scalar) -> Int<B> { int_mask_fill }
        (a: Int<B>, b: Bool<B>) -> impl Future<Output = Int<B>> + 'static + Send { int_mask_select }
        (a: usize, b: Int<B>, c: Int<B>) -> Int<B> { int_gather }
        (a: usize, b: Int<B>, c: Int<B>, d: Int<B>, e: IndexingUpdateOp) -> Int<B> { int_scatter }
        (a: Int<B>, b: Int<B>, c: Int<B>, d: IndexingUpdateOp) -> Int<B> {
            int_scatter_nd }
        (a: Int<B>, b: Int<B>) -> Int<B> { int_gather_nd int_add int_powi int_sub int_mul int_div
            int_remainder int_matmul bitwise_and bitwise_or bitwise_xor bitwise_left_shift
            bitwise_right_shift }
        (a: Int<B>, b: usize, c: Int<B>) -> Int<B> { int_select }
        (a: Int<B>, b: usize, c: Int<B>, d: Int<B>, e: IndexingUpdateOp) -> Int<B> {
            int_select_assign }
        (a: Int<B>, b: usize, c: usize) -> Int<B> { int_repeat_dim int_argtopk int_topk
            int_swap_dims }
        (a: Vec<Int<B>>, b: usize) -> Int<B> { int_cat }
        (a: Int<B>, b: Int<B>, c: BoolDType) -> Bool<B> { int_equal int_not_equal int_greater
            int_greater_equal int_lower int_lower_equal }
        (a: Int<B>, b: Scalar, c: BoolDType) -> Bool<B> { int_equal_elem int_not_equal_elem
            int_greater_elem int_greater_equal_elem int_lower_elem int_lower_equal_elem }
        (a: Int<B>, b: Scalar) -> Int<B> { int_add_scalar int_powi_scalar int_powi_scalar_impl
            int_clamp_min int_clamp_max int_sub_scalar int_mul_scalar int_div_scalar
            int_remainder_scalar bitwise_and_scalar bitwise_or_scalar bitwise_xor_scalar
            bitwise_left_shift_scalar bitwise_right_shift_scalar }
        (a: Int<B>) -> Int<B> { int_square int_neg int_sum int_prod int_mean int_max int_max_abs
            int_min int_abs int_transpose int_sign bitwise_not }
        (a: Int<B>, b: Scalar, c: Scalar) -> Int<B> { int_clamp }
        (a: Shape, b: Scalar, c: &Device<B>, d: IntDType) -> Int<B> { int_full }
        (a: Int<B>, b: usize) -> Int<B> { int_sum_dim int_prod_dim int_mean_dim int_cumsum
            int_cumprod int_cummin int_cummax int_argmax int_argmin int_max_dim int_max_abs_dim
            int_min_dim }
        (a: Int<B>, b: usize, c: usize) -> (Int<B>, Int<B>) { int_topk_with_indices }
        (a: Int<B>, b: usize) -> (Int<B>, Int<B>) { int_max_dim_with_indices
            int_min_dim_with_indices }
        (a: Int<B>, b: &[usize]) -> Int<B> { int_permute int_flip }
        (a: Shape, b: Distribution, c: &Device<B>, d: IntDType) -> Int<B> { int_random }
        (a: Range<i64>, b: usize, c: &Device<B>, d: IntDType) -> Int<B> { int_arange_step }
        (a: Range<i64>, b: &Device<B>, c: IntDType) -> Int<B> { int_arange }
        (a: Int<B>, b: BoolDType) -> Bool<B> { int_any int_all }
        (a: Int<B>, b: usize, c: BoolDType) -> Bool<B> { int_any_dim int_all_dim }
        (a: Int<B>, b: usize, c: bool) -> Int<B> { int_sort int_argsort }
        (a: Int<B>, b: usize, c: bool) -> (Int<B>, Int<B>) { int_sort_with_indices }
        (a: Int<B>, b: IntDType) -> Int<B> { int_cast }
        (a: Int<B>, b: usize, c: usize, d: usize) -> Int<B> { int_unfold }
        (a: Int<B>, b: &[(usize, usize)], c: PadMode) -> Int<B> { int_pad }
    }
}

impl<B: PackedBackend, M: ComputeType> BoolTensorOps<Self> for Packed<B, M> {
    forward! {
        (a: Shape, b: &Device<B>, c: BoolDType) -> Bool<B> { bool_empty bool_zeros bool_ones }
        (a: Bool<B>) -> impl Future<Output = Result<TensorData, ExecutionError>> + Send {
            bool_into_data }
        (a: TensorData, b: &Device<B>) -> Bool<B> { bool_from_data }
        (a: Bool<B>, b: IntDType) -> Int<B> { bool_into_int }
        (a: Bool<B>, b: FloatDType) -> Float<B> { bool_into_float }
        (a: Bool<B>, b: &Device<B>) -> Bool<B> { bool_to_device }
        (a: Bool<B>, b: Shape) -> Bool<B> { bool_reshape bool_expand }
        (a: Bool<B>, b: &[Slice]) -> Bool<B> { bool_slice }
        (a: Bool<B>, b: &[Slice], c: Bool<B>) -> Bool<B> { bool_slice_assign }
        (a: Bool<B>, b: Bool<B>, c: Bool<B>) -> Bool<B> { bool_mask_where }
        (a: Bool<B>, b: Bool<B>, c: Scalar) -> Bool<B> { bool_mask_fill }
        (a: Bool<B>, b: Bool<B>) -> impl Future<Output = Bool<B>> + 'static + Send {
            bool_mask_select }
        (a: usize, b: Bool<B>, c: Int<B>) -> Bool<B> { bool_gather }
        (a: usize, b: Bool<B>, c: Int<B>, d: Bool<B>, e: IndexingUpdateOp) -> Bool<B> { bool_scatter
            }
        (a: Bool<B>, b: Int<B>, c: Bool<B>, d: IndexingUpdateOp) -> Bool<B> { bool_scatter_nd }
        (a: Bool<B>, b: Int<B>) -> Bool<B> { bool_gather_nd }
        (a: Bool<B>, b: usize, c: Int<B>) -> Bool<B> { bool_select }
        (a: Bool<B>, b: usize, c: Int<B>, d: Bool<B>, e: IndexingUpdateOp) -> Bool<B> {
            bool_select_assign }
        (a: Bool<B>, b: usize, c: usize) -> Bool<B> { bool_repeat_dim bool_swap_dims }
        (a: Vec<Bool<B>>, b: usize) -> Bool<B> { bool_cat }
        (a: Bool<B>, b: Bool<B>) -> Bool<B> { bool_equal bool_not_equal bool_and bool_or bool_xor }
        (a: Bool<B>, b: Scalar) -> Bool<B> { bool_equal_elem bool_not_equal_elem }
        (a: Bool<B>) -> Bool<B> { bool_not bool_transpose bool_any bool_all }
        (a: Bool<B>, b: &[usize]) -> Bool<B> { bool_permute bool_flip }
        (a: Bool<B>, b: usize) -> Bool<B> { bool_any_dim bool_all_dim }
        (a: Bool<B>, b: IntDType) -> impl Future<Output = Int<B>> + 'static + Send { bool_argwhere }
        (a: Bool<B>, b: usize, c: usize, d: usize) -> Bool<B> { bool_unfold }
    }
}
