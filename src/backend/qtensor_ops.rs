//! `QTensorOps`. The arithmetic that is not here decodes and runs in float, as Burn provides it.

use burn::backend::ops::QTensorOps;
use burn::backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn::backend::tensor::{Device, FloatTensor, IntTensor};
use burn::backend::{
    ExecutionError, FloatDType, IntDType, Shape, Slice, TensorData, TensorMetadata,
    TensorPrimitive, get_device_settings,
};

use super::{Packed, PackedBackend, PackedTensor, compute::ComputeType, matmul::matmul};
use crate::error::or_panic;
use crate::ops::Part;

fn index_type<B: PackedBackend>(tensor: &PackedTensor<B>) -> IntDType {
    get_device_settings::<B>(&tensor.device()).int_dtype
}

impl<B: PackedBackend, M: ComputeType> QTensorOps<Self> for Packed<B, M> {
    fn q_from_data(data: TensorData, device: &Device<B>) -> PackedTensor<B> {
        or_panic(PackedTensor::from_data(&data, device), "q_from_data")
    }

    async fn q_into_data(tensor: PackedTensor<B>) -> Result<TensorData, ExecutionError> {
        tensor.into_data().await
    }

    fn quantize(
        tensor: FloatTensor<B>,
        scheme: &QuantScheme,
        qparams: QuantizationParametersPrimitive<Self>,
    ) -> PackedTensor<B> {
        let qparams =
            QuantizationParametersPrimitive { scales: qparams.scales, global: qparams.global };
        or_panic(PackedTensor::encode_given(tensor, scheme, qparams), "quantize")
    }

    fn quantize_dynamic(tensor: FloatTensor<B>, scheme: &QuantScheme) -> PackedTensor<B> {
        or_panic(PackedTensor::encode(tensor, scheme, false), "quantize")
    }

    fn dequantize(tensor: PackedTensor<B>, dtype: FloatDType) -> FloatTensor<B> {
        tensor.decode(Part::Values(dtype))
    }

    fn q_to_device(tensor: PackedTensor<B>, device: &Device<B>) -> PackedTensor<B> {
        PackedTensor { buffer: tensor.buffer.map_words(|words| B::int_to_device(words, device)) }
    }

    fn q_matmul(lhs: TensorPrimitive<Self>, rhs: TensorPrimitive<Self>) -> TensorPrimitive<Self> {
        matmul(lhs, rhs)
    }

    fn q_reshape(tensor: PackedTensor<B>, shape: Shape) -> PackedTensor<B> {
        tensor.reshape(shape)
    }

    fn q_swap_dims(tensor: PackedTensor<B>, dim1: usize, dim2: usize) -> PackedTensor<B> {
        tensor.swap_dims(dim1, dim2)
    }

    fn q_permute(tensor: PackedTensor<B>, axes: &[usize]) -> PackedTensor<B> {
        tensor.permute(axes)
    }

    fn q_flip(tensor: PackedTensor<B>, axes: &[usize]) -> PackedTensor<B> {
        tensor.flip(axes)
    }

    fn q_expand(tensor: PackedTensor<B>, shape: Shape) -> PackedTensor<B> {
        let own = tensor.shape();
        let grows = |(&from, &to): (&usize, &usize)| from == to || from == 1;
        assert!(
            own.len() <= shape.len() && own.iter().rev().zip(shape.iter().rev()).all(grows),
            "q_expand: the shape {own} cannot be expanded to {shape}"
        );
        match own.num_elements() == shape.num_elements() && shape.num_elements() > 0 {
            true => tensor.reshape(shape),
            false => tensor.expand(&shape),
        }
    }

    fn q_slice(tensor: PackedTensor<B>, slices: &[Slice]) -> PackedTensor<B> {
        tensor.slice(slices)
    }

    fn q_select(tensor: PackedTensor<B>, dim: usize, indices: IntTensor<B>) -> PackedTensor<B> {
        tensor.select(dim, indices)
    }

    fn q_gather(dim: usize, tensor: PackedTensor<B>, indices: IntTensor<B>) -> PackedTensor<B> {
        tensor.gather(dim, &indices)
    }

    fn q_cat(tensors: Vec<PackedTensor<B>>, dim: usize) -> PackedTensor<B> {
        PackedTensor::cat(&tensors, dim)
    }

    fn q_repeat_dim(tensor: PackedTensor<B>, dim: usize, times: usize) -> PackedTensor<B> {
        tensor.repeat_dim(dim, times)
    }

    fn q_abs(tensor: PackedTensor<B>) -> PackedTensor<B> {
        tensor.abs()
    }

    fn q_argmax(tensor: PackedTensor<B>, dim: usize, out_dtype: IntDType) -> IntTensor<B> {
        B::float_argmax(tensor.values(), dim, out_dtype)
    }

    fn q_argmin(tensor: PackedTensor<B>, dim: usize, out_dtype: IntDType) -> IntTensor<B> {
        B::float_argmin(tensor.values(), dim, out_dtype)
    }

    fn q_argsort(
        tensor: PackedTensor<B>,
        dim: usize,
        descending: bool,
        out_dtype: IntDType,
    ) -> IntTensor<B> {
        B::float_argsort(tensor.values(), dim, descending, out_dtype)
    }

    fn q_argtopk(
        tensor: PackedTensor<B>,
        dim: usize,
        k: usize,
        out_dtype: IntDType,
    ) -> IntTensor<B> {
        B::float_argtopk(tensor.values(), dim, k, out_dtype)
    }

    fn q_max(tensor: PackedTensor<B>) -> PackedTensor<B> {
        tensor.pick(|values| B::float_argmax(values, 0, index_type(&tensor)))
    }

    fn q_min(tensor: PackedTensor<B>) -> PackedTensor<B> {
        tensor.pick(|values| B::float_argmin(values, 0, index_type(&tensor)))
    }

    fn q_max_abs(tensor: PackedTensor<B>) -> PackedTensor<B> {
        Self::q_abs(
            tensor.pick(|values| B::float_argmax(B::float_abs(values), 0, index_type(&tensor))),
        )
    }

    fn q_max_abs_dim(tensor: PackedTensor<B>, dim: usize) -> PackedTensor<B> {
        let indices = B::float_argmax(B::float_abs(tensor.values()), dim, index_type(&tensor));
        Self::q_abs(tensor.gather(dim, &indices))
    }

    fn q_sort(tensor: PackedTensor<B>, dim: usize, descending: bool) -> PackedTensor<B> {
        let dtype = index_type(&tensor);
        Self::q_sort_with_indices(tensor, dim, descending, dtype).0
    }

    fn q_sort_with_indices(
        tensor: PackedTensor<B>,
        dim: usize,
        descending: bool,
        out_dtype: IntDType,
    ) -> (PackedTensor<B>, IntTensor<B>) {
        let indices = Self::q_argsort(tensor.clone(), dim, descending, out_dtype);
        (tensor.gather(dim, &indices), indices)
    }

    fn q_topk(tensor: PackedTensor<B>, dim: usize, k: usize) -> PackedTensor<B> {
        let dtype = index_type(&tensor);
        Self::q_topk_with_indices(tensor, dim, k, dtype).0
    }

    fn q_topk_with_indices(
        tensor: PackedTensor<B>,
        dim: usize,
        k: usize,
        out_dtype: IntDType,
    ) -> (PackedTensor<B>, IntTensor<B>) {
        let indices = Self::q_argtopk(tensor.clone(), dim, k, out_dtype);
        (tensor.gather(dim, &indices), indices)
    }
}
