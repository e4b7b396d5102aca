//! What a transformer does between its products, each in one launch and in f32.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use super::launch::{UNITS, buffer, cube_dim, cubes_for, empty};

/// Where the value with a row-major `index` lies in a tensor of rank four.
#[cube]
pub fn offset_of<N: Numeric>(tensor: &Tensor<N>, index: usize) -> usize {
    let (mut rest, mut offset) = (index, 0usize);
    #[unroll]
    for from_last in 0..4usize {
        let axis = comptime!(3 - from_last);
        offset += rest % tensor.shape(axis) * tensor.stride(axis);
        rest /= tensor.shape(axis);
    }
    offset
}

/// A cube takes a row.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn norm_rows<F: Float, G: Float>(
    input: &[F],
    gamma: &[G],
    out: &mut [F],
    rows: usize,
    len: usize,
    epsilon: f32,
    #[define(F)] _dtype: ElemType,
    #[define(G)] _gamma_dtype: ElemType,
) {
    let (unit, first) = (usize::cast_from(UNIT_POS), min(CUBE_POS, rows - 1) * len);
    let (mut squares, mut own) = (Shared::<[f32]>::new_slice(UNITS), 0f32);
    for at in range_stepped(unit, len, UNITS) {
        let value = f32::cast_from(input[first + at]);
        own += value * value;
    }
    squares[unit] = own;
    #[unroll]
    for level in 1..comptime!(UNITS.ilog2() as usize + 1) {
        sync_cube();
        if unit < comptime!(UNITS >> level) {
            let other = squares[unit + comptime!(UNITS >> level)];
            squares[unit] += other;
        }
    }
    sync_cube();
    let scale = 1f32 / (squares[0] / f32::cast_from(len) + epsilon).sqrt();
    if CUBE_POS < rows {
        for at in range_stepped(unit, len, UNITS) {
            let value = f32::cast_from(input[first + at]) * scale;
            out[first + at] = F::cast_from(value * f32::cast_from(gamma[at]));
        }
    }
}

pub fn rms_norm(input: &CubeTensor, gamma: &CubeTensor, epsilon: f32) -> CubeTensor {
    let (out, len) = (empty(input, input.shape(), input.dtype), gamma.meta.num_elements());
    let rows = input.meta.num_elements() / len;
    norm_rows::launch(
        &input.client,
        cubes_for(&input.client, UNITS * rows),
        cube_dim(),
        buffer(input),
        buffer(gamma),
        buffer(&out),
        rows,
        len,
        epsilon,
        dtype_to_storage_type(input.dtype),
        dtype_to_storage_type(gamma.dtype),
    );
    out
}

/// The tables have `turns` values, and start over for each sequence if they hold only one.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn rotate_heads<F: Float>(
    input: &Tensor<F>,
    cos: &[f32],
    sin: &[f32],
    out: &mut [F],
    len: usize,
    turns: usize,
    #[comptime] neighbours: bool,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < len {
        let (heads, size) = (input.shape(2), input.shape(3));
        let own = ABSOLUTE_POS % size;
        let partner = if neighbours { own ^ 1 } else { (own + size / 2) % size };
        let head = offset_of::<F>(input, ABSOLUTE_POS - own);
        let turn = (ABSOLUTE_POS / (heads * size) * size + own) % turns;
        out[ABSOLUTE_POS] = F::cast_from(
            f32::cast_from(input[head + own * input.stride(3)]) * cos[turn]
                + f32::cast_from(input[head + partner * input.stride(3)]) * sin[turn],
        );
    }
}

/// The input is `[batch, tokens, heads, head_size]`.
pub fn rotate(input: &CubeTensor, [cos, sin]: [&CubeTensor; 2], neighbours: bool) -> CubeTensor {
    let (out, len) = (empty(input, input.shape(), input.dtype), input.meta.num_elements());
    rotate_heads::launch(
        &input.client,
        cubes_for(&input.client, len),
        cube_dim(),
        input.clone().into_tensor_arg(),
        buffer(cos),
        buffer(sin),
        buffer(&out),
        len,
        cos.meta.num_elements(),
        neighbours,
        dtype_to_storage_type(input.dtype),
    );
    out
}

#[cube(launch)]
pub fn gate_values<F: Float>(
    gate: &[F],
    up: &[F],
    out: &mut [F],
    len: usize,
    #[define(F)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < len {
        let gate = f32::cast_from(gate[ABSOLUTE_POS]);
        // A shader's `exp` need not overflow to infinity.
        let silu = gate / (1f32 + min(-gate, 88f32).exp());
        out[ABSOLUTE_POS] = F::cast_from(silu * f32::cast_from(up[ABSOLUTE_POS]));
    }
}

/// `silu(gate) * up`.
pub fn gate(gate: &CubeTensor, up: &CubeTensor) -> CubeTensor {
    let (out, len) = (empty(up, up.shape(), up.dtype), up.meta.num_elements());
    gate_values::launch(
        &up.client,
        cubes_for(&up.client, len),
        cube_dim(),
        buffer(gate),
        buffer(up),
        buffer(&out),
        len,
        dtype_to_storage_type(up.dtype),
    );
    out
}

#[cube(launch)]
pub fn copy_corner<N: Numeric>(
    source: &Tensor<N>,
    target: &mut Tensor<N>,
    len: usize,
    #[define(N)] _dtype: ElemType,
) {
    if ABSOLUTE_POS < len {
        let (mut rest, mut offset) = (ABSOLUTE_POS, 0usize);
        #[unroll]
        for from_last in 0..4usize {
            let axis = comptime!(3 - from_last);
            offset += rest % source.shape(axis) * target.stride(axis);
            rest /= source.shape(axis);
        }
        target[offset] = source[offset_of::<N>(source, ABSOLUTE_POS)];
    }
}

/// Writes `source` over the first positions of each of `target`'s four axes, whoever else holds that buffer.
pub fn overwrite(target: CubeTensor, source: CubeTensor) -> CubeTensor {
    let len = source.meta.num_elements();
    copy_corner::launch(
        &target.client,
        cubes_for(&target.client, len),
        cube_dim(),
        source.into_tensor_arg(),
        target.clone().into_tensor_arg(),
        len,
        dtype_to_storage_type(target.dtype),
    );
    target
}
