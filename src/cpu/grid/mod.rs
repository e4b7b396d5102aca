//! Kernels for tensors in a `QuantScheme`.

mod decode;
mod encode;
mod line_scales;
mod matrix;
mod panels;

pub use decode::Reader;
pub use encode::{Scales, encode, write_parts};
pub(super) use matrix::GridMatrix;
pub(super) use panels::Panels;

/// The values that are worth a task of their own.
const TASK: usize = 32 * 1024;
