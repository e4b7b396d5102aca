//! Writes new tokens into a cache, and finds values that it cannot hold.

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;

use crate::cube::launch::{buffer, cube_dim, cubes_for};
use crate::cube::numbers::{INFINITY, MAGNITUDE};
use crate::cube::steps::offset_of;

/// A unit takes one value of the query, and the key's and the value's at its place if there is one.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn append<F: Float, C: Float>(
    query: &Tensor<F>,
    key: &Tensor<F>,
    value: &Tensor<F>,
    starts: &[u32],
    queries: &mut [C],
    keys: &mut Tensor<C>,
    values: &mut Tensor<C>,
    lengths: &mut [u32],
    first_sequence: usize,
    capacity: usize,
    #[define(F)] _dtype: ElemType,
    #[define(C)] _cached: ElemType,
) {
    let (batch, tokens, size) = (key.shape(0), key.shape(2), key.shape(3));
    if ABSOLUTE_POS < batch * query.shape(1) * tokens * size {
        queries[ABSOLUTE_POS] = C::cast_from(query[offset_of::<F>(query, ABSOLUTE_POS)]);
    }
    let (head, token) = (ABSOLUTE_POS / (size * tokens), ABSOLUTE_POS / size % tokens);
    let sequence = head / key.shape(1);
    if sequence < batch {
        let at = (first_sequence + sequence) * keys.stride(0)
            + head % key.shape(1) * keys.stride(1)
            + (usize::cast_from(starts[sequence]) + token) % capacity * keys.stride(2)
            + ABSOLUTE_POS % size;
        keys[at] = C::cast_from(key[offset_of::<F>(key, ABSOLUTE_POS)]);
        values[at] = C::cast_from(value[offset_of::<F>(value, ABSOLUTE_POS)]);
    }
    if ABSOLUTE_POS < batch {
        let end = usize::cast_from(starts[ABSOLUTE_POS]) + tokens;
        lengths[ABSOLUTE_POS] = u32::cast_from(min(end, capacity));
    }
}

/// Whether the value with a row-major `index`, if there is one, is finite and beyond f16.
#[cube]
fn is_too_large<F: Float>(values: &Tensor<F>, index: usize) -> bool {
    let len = values.shape(0) * values.shape(1) * values.shape(2) * values.shape(3);
    let value = f32::cast_from(values[offset_of::<F>(values, min(index, len - 1))]);
    let bits = u32::reinterpret(value) & MAGNITUDE;
    bits > comptime!(65504f32.to_bits()) && bits < INFINITY
}

#[cube(launch)]
pub fn flag_overflow<F: Float>(
    query: &Tensor<F>,
    key: &Tensor<F>,
    value: &Tensor<F>,
    flag: &mut [u32],
    #[define(F)] _dtype: ElemType,
) {
    let in_cache = is_too_large::<F>(key, ABSOLUTE_POS) || is_too_large::<F>(value, ABSOLUTE_POS);
    if in_cache || is_too_large::<F>(query, ABSOLUTE_POS) {
        flag[0] = 1u32;
    }
}

/// Sets `flag` to one, in place, if a finite value is beyond f16. The query has the most values.
pub fn note_overflow([query, key, value]: [CubeTensor; 3], flag: CubeTensor) -> CubeTensor {
    let (client, dtype) = (&flag.client, dtype_to_storage_type(query.dtype));
    flag_overflow::launch(
        client,
        cubes_for(client, query.shape().num_elements()),
        cube_dim(),
        query.into_tensor_arg(),
        key.into_tensor_arg(),
        value.into_tensor_arg(),
        buffer(&flag),
        dtype,
    );
    flag
}
