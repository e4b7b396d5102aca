//! cubek's attention, on the devices whose planes suit it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{LazyLock, PoisonError, RwLock};

use burn::backend::cubecl::dtype_to_storage_type;
use burn::backend::ops::{FloatTensorOps, IntTensorOps};
use burn::backend::{Shape, TensorData, TensorMetadata, read_sync};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::tensor::CubeTensor;
use burn_std::DType;
use cubek::attention::kernels::{
    AttentionKernel, AttentionScoring, AttentionTensors, AttentionVisibility, CubeAttentionKernel,
    HypercubeAttentionKernel, QueryPlacement, ScoreScale,
};
use cubek::matmul::kernels::tensor::PlainTensor;
use cubek::std::Hardware;

use super::{Problem, portable};
use crate::cube::trust::{can_wait, is_trusted, variant};

/// For each variant of a problem.
static CHOSEN: LazyLock<RwLock<HashMap<u64, Option<AttentionKernel>>>> =
    LazyLock::new(Default::default);

/// The result in the cache's type, unless the kernel declines the problem.
fn launch(kernel: AttentionKernel, problem: &Problem) -> Option<CubeTensor> {
    let Problem { queries, keys, values, lengths, scale } = problem;
    let scoring = AttentionScoring {
        visibility: AttentionVisibility::new(queries.shape()[2] > 1, None, QueryPlacement::Last),
        scale: ScoreScale::Custom(*scale),
    };
    let plain = |tensor: &CubeTensor| {
        PlainTensor::new(tensor.clone().binding(), dtype_to_storage_type(tensor.dtype))
    };
    let (client, [query, key, value, lengths]) =
        (&keys.client, [queries, keys, values, lengths].map(plain));
    let tensors = AttentionTensors::new(client, query, key, value, lengths, scoring)
        .expect("the cache has checked the types and the heads");
    let out = kernel.launch_lead_on(&Hardware::from_client(client), tensors).ok()?;
    Some(CubeTensor::new(
        client.clone(),
        out.handle,
        *out.metadata,
        keys.device.clone(),
        keys.dtype,
    ))
}

/// A problem of the same shape, whose cache is nearly full.
fn sample(like: &Problem) -> Problem {
    let (device, mut rng) = (&like.keys.device, fastrand::Rng::with_seed(1));
    let mut values = |shape: Shape| {
        let values = (0..shape.num_elements()).map(|_| f32::from(rng.i8(..)) / 64.0);
        let data = TensorData::new(values.collect(), shape).convert_dtype(like.keys.dtype);
        into_contiguous(CubeBackend::float_from_data(data, device))
    };
    let ([batch, _, tokens, size], room) = (like.queries.shape().dims(), like.keys.shape()[2]);
    let lengths = (0..batch).map(|sequence| room.saturating_sub(3 + sequence).max(tokens) as u32);
    let (queries, keys) = (values(like.queries.shape()), values(like.keys.shape()));
    Problem {
        queries,
        values: values(keys.shape()),
        keys,
        lengths: CubeBackend::int_from_data(TensorData::new(lengths.collect(), [batch]), device),
        scale: (size as f32).powf(-0.5),
    }
}

/// The first of cubek's kernels that takes such a problem and matches the portable one on it.
fn choose(problem: &Problem, key: u64) -> Option<AttentionKernel> {
    let first = match problem.queries.shape()[2] {
        1 => AttentionKernel::Hypercube(HypercubeAttentionKernel::LastArrivalShuffle),
        _ => AttentionKernel::Cube(CubeAttentionKernel::Fragment),
    };
    let (sample, read) = (sample(problem), |out| read_sync(CubeBackend::float_into_data(out)));
    let matches = |&kernel: &AttentionKernel| {
        let out = catch_unwind(AssertUnwindSafe(|| launch(kernel, &sample)));
        out.transpose().is_some_and(|out| {
            is_trusted(
                &problem.keys.client,
                (key, kernel),
                format_args!("{} on {}", kernel.name(), problem.queries.shape()),
                1e-2,
                || read(portable::attend(&sample, problem.keys.dtype)),
                || read(out.unwrap_or_else(|panic| resume_unwind(panic))),
            )
        })
    };
    // Its last has one thread for each head, which is far slower than the portable kernel.
    let kernels = core::iter::successors(Some(first), AttentionKernel::instead_by_rule);
    kernels.filter(|&kernel| kernel != AttentionKernel::Unit).find(matches)
}

/// The result, if one of cubek's kernels has been found right for such a problem on this device.
pub(super) fn attend(problem: &Problem, dtype: DType) -> Option<CubeTensor> {
    let (client, [batch, heads, tokens, _]) =
        (&problem.keys.client, problem.queries.shape().dims());
    // cubek sizes its tiles by the tokens, and leaves out its checks where the tiles divide them.
    let tokens = (tokens.next_power_of_two(), tokens.trailing_zeros());
    let key = variant(client, (batch, heads, tokens, problem.keys.shape(), problem.keys.dtype));
    let known = CHOSEN.read().unwrap_or_else(PoisonError::into_inner).get(&key).copied();
    let kernel = match known {
        Some(kernel) => kernel,
        None if can_wait(client) => {
            let kernel = choose(problem, key);
            CHOSEN.write().unwrap_or_else(PoisonError::into_inner).insert(key, kernel);
            kernel
        }
        None => None,
    };
    Some(CubeBackend::float_cast(launch(kernel?, problem)?, dtype.into()))
}
