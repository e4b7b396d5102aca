//! What every launch needs.

use burn::backend::TensorMetadata;
use burn::backend::ops::{FloatTensorOps, PadMode};
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::into_contiguous;
use burn_cubecl::ops::numeric::empty_device_contiguous_dtype;
use burn_cubecl::tensor::CubeTensor;
use burn_std::{DType, Shape};
use cubecl::prelude::*;

/// The units of a cube. Every API guarantees this many.
pub const UNITS: usize = 256;

pub fn cube_dim() -> CubeDim {
    CubeDim::new_1d(UNITS as u32)
}

/// At least `units` units, spread over the grid's axes as the device's limits ask.
pub fn cubes_for(client: &Client, units: usize) -> CubeCount {
    assert!(units < 1 << 32, "a kernel cannot index {units} values");
    cubecl::calculate_cube_count_elemwise(client, units, cube_dim())
}

/// A new tensor beside `like`, without the padding that some runtimes give to rows.
pub fn empty(like: &CubeTensor, shape: impl Into<Shape>, dtype: DType) -> CubeTensor {
    empty_device_contiguous_dtype(like.client.clone(), like.device.clone(), shape.into(), dtype)
}

/// A tensor's values in row-major order, copied if it is a view or has padded rows.
pub fn buffer(tensor: &CubeTensor) -> BufferArg {
    into_contiguous(tensor.clone()).into_buffer_arg()
}

/// With zeros after each row, up to `pitch` values.
pub fn padded(input: CubeTensor, pitch: usize) -> CubeTensor {
    let mut padding = vec![(0, 0); input.rank()];
    let extra = pitch - input.shape()[input.rank() - 1];
    padding[input.rank() - 1].1 = extra;
    if extra == 0 { input } else { CubeBackend::float_pad(input, &padding, PadMode::Constant(0.0)) }
}
