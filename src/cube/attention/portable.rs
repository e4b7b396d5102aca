//! Attention in plain arithmetic, for any device. Several cubes share the keys of one query.
//!
//! ```text
//! each cube, for each chunk of its keys:
//!     a unit scores one key
//!     the sums so far are scaled to the largest score so far
//!     a unit adds the chunk's values in its own channels
//! a second launch merges the cubes of a query in the same way
//! ```

use burn::backend::TensorMetadata;
use burn::backend::cubecl::dtype_to_storage_type;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubecl::prelude::*;

use super::Problem;
use crate::cube::launch::{buffer, cube_dim, cubes_for, empty};

/// The units of a cube, and so the keys of a chunk.
pub const CHUNK: usize = 64;
/// Keys are split until there are about so many cubes, which fill any device.
const CUBES: usize = 1024;

/// A cube writes its sum for each channel, its largest score, and the sum of its weights.
#[cube(launch)]
#[allow(clippy::too_many_arguments)]
pub fn attend_parts<C: Float>(
    queries: &Tensor<C>,
    keys: &Tensor<C>,
    values: &Tensor<C>,
    lengths: &[u32],
    parts: &mut [f32],
    splits: usize,
    scale: f32,
    #[comptime] size: usize,
    #[define(C)] _cached: ElemType,
) {
    let (heads, tokens, unit) = (queries.shape(1), queries.shape(2), usize::cast_from(UNIT_POS));
    let cubes = queries.shape(0) * heads * tokens * splits;
    let cube = min(CUBE_POS, cubes - 1);
    let (row, token) = (cube / splits, cube / splits % tokens);
    let (sequence, head) = (row / (tokens * heads), row / tokens % heads);
    let origin = sequence * keys.stride(0) + head / (heads / keys.shape(1)) * keys.stride(1);
    let visible = usize::cast_from(lengths[sequence]) + token + 1 - tokens;
    let share = visible.div_ceil(splits * CHUNK) * CHUNK;
    let start = cube % splits * share;
    let end = min(visible, start + share);

    let mut query = Shared::<[f32]>::new_slice(size);
    let mut scores = Shared::<[f32]>::new_slice(CHUNK);
    let mut weights = Shared::<[f32]>::new_slice(CHUNK);
    for channel in range_stepped(unit, size, CHUNK) {
        query[channel] = f32::cast_from(queries[row * size + channel]) * scale;
    }
    let turns = comptime!(size.div_ceil(CHUNK));
    let mut sums = Array::<f32>::new(turns);
    #[unroll]
    for turn in 0..turns {
        sums[turn] = 0f32;
    }
    let (mut peak, mut total) = (f32::min_value(), 0f32);
    for first in range_stepped(start, end, CHUNK) {
        sync_cube();
        let count = min(end - first, CHUNK);
        let key = origin + (first + min(unit, count - 1)) * keys.stride(2);
        let mut score = 0f32;
        for channel in 0..size {
            score += query[channel] * f32::cast_from(keys[key + channel]);
        }
        scores[unit] = score;
        sync_cube();
        let before = peak;
        for other in 0..count {
            peak = max(peak, scores[other]);
        }
        weights[unit] = (score - peak).exp();
        sync_cube();
        let kept = (before - peak).exp();
        total *= kept;
        #[unroll]
        for turn in 0..turns {
            sums[turn] *= kept;
        }
        for other in 0..count {
            let (weight, value) = (weights[other], origin + (first + other) * keys.stride(2));
            total += weight;
            #[unroll]
            for turn in 0..turns {
                let channel = min(turn * CHUNK + unit, size - 1);
                sums[turn] += weight * f32::cast_from(values[value + channel]);
            }
        }
    }
    if CUBE_POS < cubes {
        let part = cube * (size + 2);
        #[unroll]
        for turn in 0..turns {
            if turn * CHUNK + unit < size {
                parts[part + turn * CHUNK + unit] = sums[turn];
            }
        }
        if unit == 0 {
            parts[part + size] = peak;
            parts[part + size + 1] = total;
        }
    }
}

/// A unit takes one value of the result, which has its tokens before its heads.
#[cube(launch)]
pub fn merge_parts<F: Float>(
    parts: &[f32],
    out: &mut Tensor<F>,
    splits: usize,
    #[define(F)] _dtype: ElemType,
) {
    let (tokens, heads, size) = (out.shape(1), out.shape(2), out.shape(3));
    if ABSOLUTE_POS < out.shape(0) * tokens * heads * size {
        let (channel, place) = (ABSOLUTE_POS % size, ABSOLUTE_POS / size);
        let row =
            (place / (heads * tokens) * heads + place % heads) * tokens + place / heads % tokens;
        let (mut peak, mut sum, mut total) = (f32::min_value(), 0f32, 0f32);
        for split in 0..splits {
            peak = max(peak, parts[(row * splits + split) * (size + 2) + size]);
        }
        for split in 0..splits {
            let part = (row * splits + split) * (size + 2);
            let kept = (parts[part + size] - peak).exp();
            sum += kept * parts[part + channel];
            total += kept * parts[part + size + 1];
        }
        out[ABSOLUTE_POS] = F::cast_from(sum / total);
    }
}

pub(super) fn attend(problem: &Problem, dtype: DType) -> CubeTensor {
    let Problem { queries, keys, values, lengths, scale } = problem;
    let (client, [batch, heads, tokens, size]) = (&keys.client, queries.shape().dims());
    // It goes by the room and not by the length, so that a graph can repeat the launch.
    let rows = batch * heads * tokens;
    let splits = CUBES.div_ceil(rows).min(keys.shape()[2].div_ceil(CHUNK));
    let parts = empty(keys, [rows * splits, size + 2], DType::F32);
    let (out, units) =
        (empty(keys, [batch, tokens, heads, size], dtype), CubeDim::new_1d(CHUNK as u32));
    attend_parts::launch(
        client,
        cubecl::calculate_cube_count_elemwise(client, rows * splits * CHUNK, units),
        units,
        queries.clone().into_tensor_arg(),
        keys.clone().into_tensor_arg(),
        values.clone().into_tensor_arg(),
        buffer(lengths),
        buffer(&parts),
        splits,
        *scale,
        size,
        dtype_to_storage_type(keys.dtype),
    );
    merge_parts::launch(
        client,
        cubes_for(client, rows * size),
        cube_dim(),
        buffer(&parts),
        out.clone().into_tensor_arg(),
        splits,
        dtype_to_storage_type(dtype),
    );
    out
}
