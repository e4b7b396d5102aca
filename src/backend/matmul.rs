//! Products with one or two packed operands, for any backend.

use burn::backend::quantization::QuantPropagation;
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    DeviceSettings, Shape, Slice, TensorMetadata, TensorPrimitive, get_device_settings,
};
use burn_quant_kernels::format::{Compute, Product};

use super::{Packed, PackedBackend, PackedTensor, compute::ComputeType};
use crate::error::or_panic;

/// The rows of a packed left operand that are decoded at once, when the right one is packed too.
const SLAB_ROWS: usize = 256;

type Operand<B, M> = TensorPrimitive<Packed<B, M>>;

pub fn matmul<B: PackedBackend, M: ComputeType>(
    lhs: Operand<B, M>,
    rhs: Operand<B, M>,
) -> Operand<B, M> {
    let settings = get_device_settings::<B>(&lhs.device());
    matmul_under(&settings, lhs, rhs)
}

/// The product under these settings, in place of the device's own.
pub fn matmul_under<B: PackedBackend, M: ComputeType>(
    settings: &DeviceSettings,
    lhs: Operand<B, M>,
    rhs: Operand<B, M>,
) -> Operand<B, M> {
    use TensorPrimitive::{Float, QFloat};

    let shape = output_shape(&lhs.shape(), &rhs.shape());
    let zeros = |dtype| B::float_zeros(shape.clone(), &lhs.device(), dtype);
    let (output, scheme) = match (lhs.clone(), rhs) {
        (Float(lhs), Float(rhs)) => return Float(float_matmul::<B>(lhs, rhs)),
        (Float(float), QFloat(packed)) | (QFloat(packed), Float(float)) if shape.contains(&0) => {
            (zeros(float.dtype().into()), packed.scheme())
        }
        (QFloat(_), QFloat(rhs)) if shape.contains(&0) => {
            (zeros(settings.float_dtype), rhs.scheme())
        }
        (Float(lhs), QFloat(rhs)) => {
            (by_batch(lhs, &rhs, Product { sums_rows: true, compute: M::COMPUTE }), rhs.scheme())
        }
        (QFloat(lhs), Float(rhs)) => {
            let turned = by_batch(B::float_transpose(rhs), &lhs, Product::forward(M::COMPUTE));
            (B::float_transpose(turned), lhs.scheme())
        }
        (QFloat(lhs), QFloat(rhs)) => {
            (B::float_cast(by_slab(&lhs, &rhs, M::COMPUTE), settings.float_dtype), rhs.scheme())
        }
    };
    match settings.quantization.propagation {
        QuantPropagation::Inhibit => Float(output),
        QuantPropagation::Propagate => {
            QFloat(or_panic(PackedTensor::encode(output, &scheme, false), "q_matmul"))
        }
    }
}

/// Flex's batched product reads past the end of an empty operand.
pub fn float_matmul<B: PackedBackend>(lhs: FloatTensor<B>, rhs: FloatTensor<B>) -> FloatTensor<B> {
    let (left, right) = (lhs.shape(), rhs.shape());
    match left.contains(&0) || right.contains(&0) {
        true => B::float_zeros(output_shape(&left, &right), &lhs.device(), lhs.dtype().into()),
        false => B::float_matmul(lhs, rhs),
    }
}

pub fn output_shape(lhs: &[usize], rhs: &[usize]) -> Shape {
    let fit = match (lhs, rhs) {
        ([lhs_batch @ .., _, k], [rhs_batch @ .., rows, _]) => {
            let broadcasts = |(&a, &b): (&usize, &usize)| a == b || a == 1 || b == 1;
            k == rows
                && lhs_batch.len() == rhs_batch.len()
                && lhs_batch.iter().zip(rhs_batch).all(broadcasts)
        }
        _ => false,
    };
    assert!(fit, "q_matmul: the shapes {lhs:?} and {rhs:?} cannot be multiplied");
    let mut dims: Vec<_> = lhs.iter().zip(rhs).map(|(&a, &b)| if a == 1 { b } else { a }).collect();
    let rank = dims.len();
    (dims[rank - 2], dims[rank - 1]) = (lhs[rank - 2], rhs[rank - 1]);
    dims.into()
}

/// One product for each matrix of the weight. Batches that share a matrix are rows of one product.
fn by_batch<B: PackedBackend>(
    input: FloatTensor<B>,
    weight: &PackedTensor<B>,
    product: Product,
) -> FloatTensor<B> {
    let (shape, dims) = (input.shape(), weight.layout().dims());
    let batch = &dims[..dims.len() - 2];
    let Some(axis) = batch.iter().position(|&len| len != 1) else {
        let (layout, memo) = (weight.buffer.layout().clone(), weight.buffer.memo().clone());
        return B::packed_matmul(input, weight.words(), layout, memo, product);
    };
    let part = |index: usize| {
        let mut slices = vec![Slice::full(); axis + 1];
        slices[axis] = Slice::index(index.min(shape[axis] - 1) as isize);
        by_batch(
            B::float_slice(input.clone(), &slices),
            &weight.view(weight.layout().window(axis, index..index + 1)),
            product,
        )
    };
    B::float_cat((0..batch[axis]).map(part).collect(), axis)
}

fn by_slab<B: PackedBackend>(
    lhs: &PackedTensor<B>,
    rhs: &PackedTensor<B>,
    compute: Compute,
) -> FloatTensor<B> {
    let axis = lhs.rank() - 2;
    let rows = lhs.layout().axes[axis];
    // A window starts a block or lies within one.
    let slab = if rows.blocks() > 1 { SLAB_ROWS.next_multiple_of(rows.block) } else { SLAB_ROWS };
    let part = |first: usize| {
        let input = lhs.view(lhs.layout().window(axis, first..rows.len.min(first + slab))).values();
        by_batch(input, rhs, Product { sums_rows: true, compute })
    };
    B::float_cat((0..rows.len).step_by(slab).map(part).collect(), axis)
}
