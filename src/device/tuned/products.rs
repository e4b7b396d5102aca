//! Products of the member's tensors, on whichever kernel suits their shapes.

use burn::backend::ops::{AttentionModuleOptions, FloatTensorOps, ModuleOps};
use burn::backend::{Dispatch, DispatchTensor, FloatDType, Shape, TensorMetadata};
use burn_quant_kernels::cpu::dense::{self, Attention};
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::{Compute, Layout, PlainFormat, PlainLayout, Product};

use super::{add, as_rows, filled, flex, floats, from_values, in_rows, reshape, strided};
use crate::device::shield::{is_exposed, may_be_large, member};
use crate::ops::checked_indices;

/// The most values in the right operand of a small product, which then stays in the level 2 cache.
const SMALL_OPERAND: usize = 64 * 1024;
/// With fewer rows, copying the right operand costs more than the product.
const FEW_ROWS: usize = 4;
/// The rows for which Flex's copy of the right operand costs more than the product.
const STREAMED_ROWS: core::ops::RangeInclusive<usize> = 2..=16;

/// The product of a few rows with one large matrix, as a layer makes it.
fn streamed(lhs: &DispatchTensor, rhs: &DispatchTensor) -> Option<Vec<f32>> {
    let (input, weight) = (floats(lhs)?.as_slice::<f32>()?, strided::<f32>(rhs)?);
    let (&[.., depth, cols], &[.., down, across]) = (&weight.dims[..], &weight.strides[..]) else {
        return None;
    };
    let (rows, sums_rows) = (input.len() / depth, [down, across] == [cols, 1]);
    let suits = STREAMED_ROWS.contains(&rows)
        && depth * cols > SMALL_OPERAND
        && depth * cols == weight.dims.iter().product::<usize>()
        && (sums_rows || [down, across] == [1, depth]);
    suits.then(|| {
        let stored = if sums_rows { [depth, cols] } else { [cols, depth] };
        let layout = Layout::from(PlainLayout::new(PlainFormat::F32, &stored));
        let (bytes, compute) = (bytemuck::cast_slice(weight.values), Compute::Exact);
        let product = Product { sums_rows, compute };
        cpu::Matrix::new(&layout, bytes).linear(AnyIsa::selected(), product, (rows, input))
    })
}

pub fn matmul(lhs: DispatchTensor, rhs: DispatchTensor) -> DispatchTensor {
    let (left, right) = (lhs.shape(), rhs.shape());
    let axes = left.num_dims() - 2;
    let batch = |axis: usize| if left[axis] == 1 { right[axis] } else { left[axis] };
    let shape =
        Shape::from(Vec::from_iter((0..axes).map(batch).chain([left[axes], right[axes + 1]])));
    // Flex's batched product reads past the end of an empty operand.
    if left.contains(&0) || right.contains(&0) {
        return Dispatch::float_zeros(shape, &lhs.device(), lhs.dtype().into());
    }
    if let Some(values) = streamed(&lhs, &rhs) {
        return from_values(values, shape);
    }
    let many_and_small = shape[..axes].iter().product::<usize>() > 1
        && left[axes] >= FEW_ROWS
        && right[axes] * right[axes + 1] <= SMALL_OPERAND;
    let operands = || {
        Some((in_rows(&lhs)?.broadcast(&shape[..axes])?, strided(&rhs)?.broadcast(&shape[..axes])?))
    };
    match many_and_small.then(operands).flatten() {
        Some((lhs, rhs)) => {
            from_values(dense::batched_matmul(AnyIsa::selected(), &lhs, &rhs), shape)
        }
        None => {
            // Two operands of one shape would count as one.
            let large =
                is_exposed() && may_be_large(&[Some(shape), Some(Shape::new([right[axes]]))]);
            member!(large, float_matmul(lhs, rhs))
        }
    }
}

pub fn add_bias(output: DispatchTensor, bias: Option<DispatchTensor>) -> DispatchTensor {
    let Some(bias) = bias else { return output };
    let mut shape = vec![1; output.rank() - 1];
    shape.push(bias.shape().num_elements());
    add(output, reshape(bias, shape.into()))
}

pub fn linear(
    input: DispatchTensor,
    weight: DispatchTensor,
    bias: Option<DispatchTensor>,
) -> DispatchTensor {
    if flex(&input).is_none() {
        return Dispatch::linear(input, weight, bias);
    }
    let mut shape = input.shape();
    *shape.last_mut().expect("an input has an axis") = weight.shape()[1];
    Dispatch::float_reshape(add_bias(matmul(as_rows(input), weight), bias), shape)
}

/// Some columns of a packed matrix, each as a row.
pub fn packed_columns(
    matrix: cpu::Matrix<'_>,
    indices: &DispatchTensor,
    dtype: FloatDType,
) -> DispatchTensor {
    let [rows, cols] = matrix.layout.matrix();
    let picked =
        checked_indices(flex(indices).expect("they are on the matrix's device").clone(), cols);
    filled(Shape::new([picked.len(), rows]), dtype, |out| {
        cpu::columns(AnyIsa::selected(), matrix.layout, matrix.bytes, &picked, out);
    })
}

pub fn attention(
    [query, key, value]: [&DispatchTensor; 3],
    mask: Option<&DispatchTensor>,
    bias: Option<&DispatchTensor>,
    options: &AttentionModuleOptions,
) -> Option<DispatchTensor> {
    let (query, key, value) = (in_rows(query)?, strided(key)?, strided(value)?);
    let [batch, heads, tokens, size] = query.dims[..] else { return None };
    // Flex skips what a causal mask hides, and takes long sequences in tiles.
    let fits = key.dims[2] * size.max(value.dims[3]) <= SMALL_OPERAND && tokens >= FEW_ROWS;
    if !fits || options.is_causal || options.softcap.is_some() {
        return None;
    }
    let scores = [batch, heads, tokens, key.dims[2]];
    let (mask, bias) = (
        mask.map(|mask| strided(mask)?.broadcast(&scores))
            .map_or(Some(None), |mask| mask.map(Some))?,
        bias.map(|bias| strided(bias)?.broadcast(&scores))
            .map_or(Some(None), |bias| bias.map(Some))?,
    );
    let shape = Shape::new([batch, heads, tokens, value.dims[3]]);
    let scale = options.scale.unwrap_or((size as f64).powf(-0.5)) as f32;
    let operands = Attention { query, key, value, mask, bias, scale };
    Some(from_values(dense::attention(AnyIsa::selected(), &operands), shape))
}
