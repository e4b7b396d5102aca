//! Appends tokens to a KV cache in place, and attends to it by cubek's kernels.
//!
//! Positions are read on the device, so the launches are the same for every token.

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Slice, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubecl::prelude::*;
use cubek::attention::kernels::{
    AttentionKernel, AttentionScoring, AttentionTensors, AttentionVisibility, CubeAttentionKernel,
    HypercubeAttentionKernel, QueryPlacement, ScoreScale,
};
use cubek::matmul::kernels::tensor::PlainTensor;
use cubek::std::Hardware;

use super::launch::{buffer, cube_dim, cubes_for, empty};
use super::steps::offset_of;

/// Which part of a cache some sequences have, and how they see it.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    pub first_sequence: usize,
    /// Position `capacity` takes the first slot again.
    pub capacity: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

/// Keeps a NaN, which `clamp` need not.
#[cube]
fn stored<F: Float, C: Float>(value: F) -> C {
    let (value, most) = (f32::cast_from(value), f32::cast_from(C::max_value()));
    C::cast_from(select(value > most, most, select(value < -most, -most, value)))
}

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
        queries[ABSOLUTE_POS] = stored::<F, C>(query[offset_of::<F>(query, ABSOLUTE_POS)]);
    }
    let (head, token) = (ABSOLUTE_POS / (size * tokens), ABSOLUTE_POS / size % tokens);
    let sequence = head / key.shape(1);
    if sequence < batch {
        let at = (first_sequence + sequence) * keys.stride(0)
            + head % key.shape(1) * keys.stride(1)
            + (usize::cast_from(starts[sequence]) + token) % capacity * keys.stride(2)
            + ABSOLUTE_POS % size;
        keys[at] = stored::<F, C>(key[offset_of::<F>(key, ABSOLUTE_POS)]);
        values[at] = stored::<F, C>(value[offset_of::<F>(value, ABSOLUTE_POS)]);
    }
    if ABSOLUTE_POS < batch {
        let end = usize::cast_from(starts[ABSOLUTE_POS]) + tokens;
        lengths[ABSOLUTE_POS] = u32::cast_from(min(end, capacity));
    }
}

/// All floats are `[batch, heads, tokens, head_size]`, but the result, which has its tokens before its heads.
///
/// `starts` has the position of each sequence's first new token. Only a single token may wrap around.
pub fn attend(
    [query, key, value]: [CubeTensor; 3],
    [keys, values]: [CubeTensor; 2],
    starts: &CubeTensor,
    Reach { first_sequence, capacity, scale }: Reach,
) -> CubeTensor {
    let (client, dtype, shape) = (&keys.client.clone(), query.dtype, query.shape());
    let (queries, lengths) =
        (empty(&keys, shape.clone(), keys.dtype), empty(&keys, [shape[0]], DType::U32));
    append::launch(
        client,
        cubes_for(client, shape.num_elements()),
        cube_dim(),
        query.into_tensor_arg(),
        key.into_tensor_arg(),
        value.into_tensor_arg(),
        buffer(starts),
        buffer(&queries),
        keys.clone().into_tensor_arg(),
        values.clone().into_tensor_arg(),
        buffer(&lengths),
        first_sequence,
        capacity,
        dtype_to_storage_type(dtype),
        dtype_to_storage_type(keys.dtype),
    );

    let (device, cached) = (keys.device.clone(), keys.dtype);
    let [keys, values] = [keys, values].map(|all| match all.shape()[0] == shape[0] {
        true => all,
        false => {
            CubeBackend::float_slice(all, &[Slice::from(first_sequence..first_sequence + shape[0])])
        }
    });
    let scoring = AttentionScoring {
        visibility: AttentionVisibility::new(shape[2] > 1, None, QueryPlacement::Last),
        scale: ScoreScale::Custom(scale),
    };
    let plain = |tensor: CubeTensor| {
        let dtype = dtype_to_storage_type(tensor.dtype);
        PlainTensor::new(tensor.binding(), dtype)
    };
    let [queries, keys, values, lengths] = [queries, keys, values, lengths].map(plain);
    let tensors = AttentionTensors::new(client, queries, keys, values, lengths, scoring)
        .expect("the cache has checked the types and the heads");
    // By cubek's rule and not its autotune, so that results do not depend on a measurement.
    let first = match shape[2] {
        1 => AttentionKernel::Hypercube(HypercubeAttentionKernel::LastArrivalShuffle),
        _ => AttentionKernel::Cube(CubeAttentionKernel::Fragment),
    };
    let hardware = Hardware::from_client(client);
    let out = core::iter::successors(Some(first), AttentionKernel::instead_by_rule)
        .find_map(|kernel| kernel.launch_lead_on(&hardware, tensors.clone()).ok())
        .expect("cubek's last kernel takes every problem");
    let out = CubeTensor::new(client.clone(), out.handle, *out.metadata, device, cached);
    CubeBackend::float_cast(out, dtype.into())
}
