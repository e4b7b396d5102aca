//! The steps as kernels of their own on a GPU. Each gives `None` where Burn's ops must do the work.

mod overflow;
mod slots;

use burn::backend::{Dispatch, DispatchDevice};
use burn::module::Param;
use burn::nn::RmsNorm;
use burn::tensor::activation::silu;
use burn::tensor::{DType, Device, Tensor, TensorData};

pub use self::overflow::Overflow;
pub use self::slots::{Pin, Slots, overwrite, positions};
use crate::cube::is_trusted;
use crate::device::{from_member, member_of, to_member};
use crate::ops::StepOps;

/// The GPU that holds a tensor, if the kernels take it.
pub fn gpu_of<const D: usize>(tensor: &Tensor<D>) -> Option<Device> {
    let member = member_of(&tensor.device());
    let is_plain = matches!(tensor.dtype(), DType::F32 | DType::F16 | DType::BF16)
        && !member.is_autodiff()
        && !tensor.dims().contains(&0);
    (is_plain && matches!(member.as_dispatch(), DispatchDevice::Cube(_))).then_some(member)
}

/// Whether a step on `gpu` gives what Burn's ops do in f32. `run` gets the type to work in, and whether to use the kernel.
pub fn matches_burn<const D: usize>(
    (gpu, dtype): (&Device, DType),
    name: core::fmt::Arguments<'_>,
    key: impl core::hash::Hash,
    tolerance: f32,
    run: impl Fn(DType, bool) -> Tensor<D>,
) -> bool {
    let DispatchDevice::Cube(device) = gpu.as_dispatch() else { return false };
    let portable = || run(DType::F32, false).cast(dtype).try_into_data();
    let fast = || run(dtype, true).try_into_data();
    is_trusted(&device.client(), (key, dtype), name, tolerance, portable, fast)
}

/// Values that every float type holds.
pub fn sample<const D: usize>(
    dims: [usize; D],
    seed: u64,
    gpu: &Device,
    dtype: DType,
) -> Tensor<D> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = (0..dims.iter().product()).map(|_| f32::from(rng.i8(..)) / 64.0);
    Tensor::from_data(TensorData::new(values.collect(), dims), (gpu, dtype))
}

pub fn rms_norm<const D: usize>(norm: &RmsNorm, input: &Tensor<D>) -> Option<Tensor<D>> {
    fn fused<const D: usize>(norm: &RmsNorm, input: Tensor<D>) -> Tensor<D> {
        let gamma = to_member(norm.gamma.val()).into_dispatch();
        Tensor::from_dispatch(Dispatch::step_norm(
            input.into_dispatch(),
            gamma,
            norm.epsilon as f32,
        ))
    }

    let gamma = norm.gamma.val();
    let gpu = gpu_of(input).filter(|gpu| gpu_of(&gamma).as_ref() == Some(gpu))?;
    let check = |dtype, by_kernel| {
        let own = sample([300], 1, &gpu, if by_kernel { gamma.dtype() } else { dtype });
        let norm = RmsNorm { gamma: Param::from_tensor(own), epsilon: 0.25 };
        let input = sample([3, 300], 2, &gpu, dtype);
        if by_kernel { fused(&norm, input) } else { norm.forward(input) }
    };
    let key = ("norm", gamma.dtype());
    matches_burn((&gpu, input.dtype()), format_args!("RMS norms"), key, 1e-4, check)
        .then(|| from_member(fused(norm, to_member(input.clone())), &input.device()))
}

/// The two have one shape, type and device.
pub fn gate<const D: usize>(gate: &Tensor<D>, up: &Tensor<D>) -> Option<Tensor<D>> {
    fn fused<const D: usize>([gate, up]: [Tensor<D>; 2]) -> Tensor<D> {
        Tensor::from_dispatch(Dispatch::step_gate(gate.into_dispatch(), up.into_dispatch()))
    }

    let gpu = gpu_of(up).filter(|_| gpu_of(gate).is_some() && gate.dtype() == up.dtype())?;
    let check = |dtype, by_kernel| {
        let [gate, up] = [1, 2].map(|seed| sample([300], seed, &gpu, dtype));
        if by_kernel { fused([gate, up]) } else { silu(gate) * up }
    };
    matches_burn((&gpu, up.dtype()), format_args!("gates"), "gate", 1e-4, check)
        .then(|| from_member(fused([gate.clone(), up.clone()].map(to_member)), &up.device()))
}
