//! Lets this repository's tests reach inside. Nothing here is part of the API.
#![allow(missing_docs)]

#[cfg(feature = "testing-gpu")]
mod gpu;
#[cfg(feature = "remote")]
pub mod remote;

use burn::backend::{DispatchTensor, Flex, TensorMetadata};
use burn::tensor::Device;
use burn_flex::FlexTensor;
use burn_quant_kernels::format::SchemeLayout;

#[cfg(feature = "testing-gpu")]
pub use self::gpu::*;
pub use crate::backend::matmul::matmul_under;
pub use crate::backend::pieces::{PIECE_SIZE, Scaling, VALUES, layout_of};
use crate::buffer::Buffer;
pub use crate::checkpoint::room_in;
use crate::ops::{Part, as_bytes};
use crate::{Mode, PackedTensor, Policy, QTensor, Result};

/// The mode that a request comes to under a ladder and a probe, with each fallback on the way.
pub fn resolve(
    asked: Mode,
    ladder: &[Mode],
    probe: impl Fn(Mode) -> Result<()>,
) -> Result<(Mode, Vec<String>)> {
    Policy::default().resolve(asked, ladder, false, probe)
}

/// The device and the bytes of each part of a tensor.
pub fn parts<const D: usize>(tensor: &QTensor<D>) -> Vec<(Device, usize)> {
    let size = |part: &Buffer<DispatchTensor>| {
        (Device::new(part.words().device()), 4 * part.layout().words())
    };
    tensor.parts().iter().map(size).collect()
}

/// What a packed tensor is made of.
pub trait Inside {
    fn layout(&self) -> &SchemeLayout;
    fn bytes(&self) -> &[u8];
    fn global(&self) -> FlexTensor;
    fn decode(&self, part: Part) -> FlexTensor;
}

impl Inside for PackedTensor<Flex> {
    fn layout(&self) -> &SchemeLayout {
        self.layout()
    }

    fn bytes(&self) -> &[u8] {
        as_bytes(self.buffer.words())
    }

    fn global(&self) -> FlexTensor {
        self.global()
    }

    fn decode(&self, part: Part) -> FlexTensor {
        self.decode(part)
    }
}

pub use crate::device::private_device;
