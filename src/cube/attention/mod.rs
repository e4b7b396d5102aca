//! Appends tokens to a KV cache in place, and attends to it.
//!
//! Positions are read on the device, so the launches are the same for every token.

pub(super) mod append;
mod on_planes;
pub(super) mod portable;

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Slice, TensorMetadata};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;

pub use self::append::note_overflow;
use super::launch::{buffer, cube_dim, cubes_for, empty};

/// Which part of a cache some sequences have, and how they see it.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    pub first_sequence: usize,
    /// Position `capacity` takes the first slot again.
    pub capacity: usize,
    /// What scores are multiplied by.
    pub scale: f32,
}

/// The floats are `[batch, heads, tokens or slots, head_size]`, in the cache's type.
struct Problem {
    queries: CubeTensor,
    keys: CubeTensor,
    values: CubeTensor,
    /// The slots that each sequence's last token sees.
    lengths: CubeTensor,
    scale: f32,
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
    append::append::launch(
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

    let [keys, values] = [keys, values].map(|all| match all.shape()[0] == shape[0] {
        true => all,
        false => {
            CubeBackend::float_slice(all, &[Slice::from(first_sequence..first_sequence + shape[0])])
        }
    });
    let problem = Problem { queries, keys, values, lengths, scale };
    on_planes::attend(&problem, dtype).unwrap_or_else(|| portable::attend(&problem, dtype))
}
