//! A transformer's steps between its products, on a GPU.

use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Backend, backend_extension};
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

use crate::cube::attention::{self, Reach};
use crate::cube::steps;

/// Callers have checked the shapes, and that no tensor is empty. There are no gradients.
#[backend_extension(Cube, Fusion: cfg(feature = "fusion"))]
pub trait StepOps: Backend {
    #[fusion(dtype = input, shape = input)]
    fn step_norm(
        input: FloatTensor<Self>,
        gamma: FloatTensor<Self>,
        epsilon: f32,
    ) -> FloatTensor<Self>;

    /// As [`steps::rotate`].
    #[fusion(dtype = input, shape = input)]
    fn step_rotate(
        input: FloatTensor<Self>,
        cos: FloatTensor<Self>,
        sin: FloatTensor<Self>,
        neighbours: bool,
    ) -> FloatTensor<Self>;

    #[fusion(dtype = up, shape = up)]
    fn step_gate(gate: FloatTensor<Self>, up: FloatTensor<Self>) -> FloatTensor<Self>;

    /// As [`attention::attend`], which writes to `keys` and `values`.
    #[fusion(dtype = query, shape = [query[0], query[2], query[1], query[3]].into())]
    fn step_attend(
        query: FloatTensor<Self>,
        key: FloatTensor<Self>,
        value: FloatTensor<Self>,
        keys: FloatTensor<Self>,
        values: FloatTensor<Self>,
        starts: IntTensor<Self>,
        reach: Reach,
    ) -> FloatTensor<Self>;

    /// As [`attention::note_overflow`].
    #[fusion(dtype = flag, shape = flag)]
    fn step_note_overflow(
        query: FloatTensor<Self>,
        key: FloatTensor<Self>,
        value: FloatTensor<Self>,
        flag: IntTensor<Self>,
    ) -> IntTensor<Self>;

    /// As [`steps::overwrite`].
    #[fusion(dtype = target, shape = target)]
    fn step_overwrite(target: FloatTensor<Self>, source: FloatTensor<Self>) -> FloatTensor<Self>;

    #[fusion(dtype = target, shape = target)]
    fn step_overwrite_int(target: IntTensor<Self>, source: IntTensor<Self>) -> IntTensor<Self>;
}

impl StepOps for CubeBackend {
    fn step_norm(input: CubeTensor, gamma: CubeTensor, epsilon: f32) -> CubeTensor {
        steps::rms_norm(&input, &gamma, epsilon)
    }

    fn step_rotate(
        input: CubeTensor,
        cos: CubeTensor,
        sin: CubeTensor,
        neighbours: bool,
    ) -> CubeTensor {
        steps::rotate(&input, [&cos, &sin], neighbours)
    }

    fn step_gate(gate: CubeTensor, up: CubeTensor) -> CubeTensor {
        steps::gate(&gate, &up)
    }

    fn step_attend(
        query: CubeTensor,
        key: CubeTensor,
        value: CubeTensor,
        keys: CubeTensor,
        values: CubeTensor,
        starts: CubeTensor,
        reach: Reach,
    ) -> CubeTensor {
        attention::attend([query, key, value], [keys, values], &starts, reach)
    }

    fn step_note_overflow(
        query: CubeTensor,
        key: CubeTensor,
        value: CubeTensor,
        flag: CubeTensor,
    ) -> CubeTensor {
        attention::note_overflow([query, key, value], flag)
    }

    fn step_overwrite(target: CubeTensor, source: CubeTensor) -> CubeTensor {
        steps::overwrite(target, source)
    }

    fn step_overwrite_int(target: CubeTensor, source: CubeTensor) -> CubeTensor {
        steps::overwrite(target, source)
    }
}
