//! Finds the values that a cache in f16 cannot hold. A kernel can only set a flag, which the host must read.

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor};

use super::gpu_of;
use crate::device::to_member;
use crate::ops::StepOps;
use crate::transformer::window::Run;

#[derive(Clone)]
pub struct Overflow(Tensor<1, Int>);

impl Overflow {
    pub fn new(gpu: &Device) -> Self {
        Self(Tensor::zeros([1], (gpu, DType::U32)))
    }

    /// The GPU, if the query, the key or the value could be too large for the kernels' cache there.
    pub fn may_be_on(operands: [&Tensor<4>; 3]) -> Option<Device> {
        let is_wide = operands.iter().any(|one| one.dtype() != DType::F16);
        gpu_of(operands[0]).filter(|gpu| is_wide && gpu.supports_dtype(DType::F16))
    }

    /// Looks at each sequence's tokens, and not at their padding.
    pub fn note(&self, runs: &[Run], operands: [&Tensor<4>; 3]) {
        let (tokens, dtype) = (operands[0].dims()[2], operands[0].dtype());
        let dtype =
            if operands.iter().all(|one| one.dtype() == dtype) { dtype } else { DType::F32 };
        let operands = operands.map(|one| to_member(one.clone()).cast(dtype));
        let note = |operands: [Tensor<4>; 3]| {
            let [query, key, value] = operands.map(Tensor::into_dispatch);
            Dispatch::step_note_overflow(query, key, value, self.0.clone().into_dispatch());
        };
        if runs.iter().all(|&(_, count)| count == tokens) {
            return note(operands);
        }
        for (sequence, &(_, count)) in runs.iter().enumerate().filter(|(_, run)| run.1 > 0) {
            note(operands.clone().map(|all| all.narrow(0, sequence, 1).narrow(2, 0, count)));
        }
    }

    /// Waits for the device.
    pub fn is_set(&self) -> bool {
        self.0.clone().into_scalar::<u32>() != 0
    }
}
