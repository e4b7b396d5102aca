//! The product of two of the member's tensors that are there, on whichever kernel suits their shapes.

use burn::backend::ops::FloatTensorOps;
use burn::backend::{DType, Dispatch, DispatchTensor, FloatDType, Shape, TensorMetadata};
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::{Compute, Layout, PlainFormat, PlainLayout, Product};

use crate::device::engine::{Value, half_of};
use crate::ops::{flex, from_flex, host_tensor};

/// The most values in the right operand of a small product, which then stays in the level 2 cache.
pub(super) const SMALL_OPERAND: usize = 64 * 1024;
/// The rows for which Flex's copy of the right operand costs more than the product.
const STREAMED_ROWS: core::ops::RangeInclusive<usize> = 2..=16;

/// As a matrix, with its leading axes for rows.
pub fn as_rows(tensor: DispatchTensor) -> DispatchTensor {
    match &tensor.shape()[..] {
        [_, _] | [] => tensor,
        [leading @ .., cols] => {
            Dispatch::float_reshape(tensor, Shape::new([leading.iter().product(), *cols]))
        }
    }
}

/// The product with one large matrix, read where it lies. That pays for a few rows, and for 16-bit weights.
fn streamed(lhs: &Value, rhs: &Value) -> Option<Vec<f32>> {
    let (shape, order) = (rhs.shape(), rhs.order()?);
    let (&[.., depth, cols], rank) = (&shape[..], order.len()) else { return None };
    let (rows, sums_rows) = (lhs.shape().num_elements() / depth, order[rank - 1] == rank - 1);
    let format = match rhs.dtype() {
        DType::F16 => PlainFormat::F16,
        DType::BF16 => PlainFormat::BF16,
        _ => STREAMED_ROWS.contains(&rows).then_some(PlainFormat::F32)?,
    };
    (depth * cols > SMALL_OPERAND && depth * cols == shape.num_elements() && depth.min(cols) > 1)
        .then(|| {
            let layout = Layout::from(PlainLayout::new(
                format,
                &if sums_rows { [depth, cols] } else { [cols, depth] },
            ));
            let bytes = if format == PlainFormat::F32 {
                bytemuck::cast_slice(rhs.values::<f32>())
            } else {
                bytemuck::cast_slice(rhs.values::<u16>())
            };
            let (input, product) =
                (lhs.clone().in_rows(), Product { sums_rows, compute: Compute::Exact });
            cpu::Matrix::new(&layout, bytes).linear(
                AnyIsa::selected(),
                product,
                (rows, input.values()),
            )
        })
}

/// On the CPU, the product of 16-bit floats is given in f32.
pub fn matmul(lhs: Value, rhs: Value) -> Value {
    let (left, right) = (lhs.shape(), rhs.shape());
    let axes = left.num_dims() - 2;
    let batch = |axis: usize| if left[axis] == 1 { right[axis] } else { left[axis] };
    let shape =
        Shape::from(Vec::from_iter((0..axes).map(batch).chain([left[axes], right[axes + 1]])));
    // Flex's batched product reads past the end of an empty operand.
    if left.contains(&0) || right.contains(&0) {
        return Dispatch::float_zeros(shape, &lhs.tensor().device(), lhs.dtype().into()).into();
    }
    let suits = |one: &Value| {
        flex(one.tensor()).is_some()
            && (one.dtype() == DType::F32 || half_of(one.dtype()).is_some())
    };
    if !suits(&lhs) || !suits(&rhs) {
        return Dispatch::float_matmul(lhs.into_tensor(), rhs.into_tensor()).into();
    }
    if let Some(values) = streamed(&lhs, &rhs) {
        return from_flex(host_tensor(values, shape, FloatDType::F32)).into();
    }
    let [lhs, rhs] = [lhs, rhs].map(Value::readable);
    Dispatch::float_matmul(lhs.tensor().clone(), rhs.tensor().clone()).into()
}
