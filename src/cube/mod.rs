//! CubeCL kernels. They read the same buffers as the CPU's, so a move between devices is a copy.

// Each uses only those above it.
mod numbers;

mod launch;

mod view;

mod family;

mod decode;
mod encode;
mod transfer;

mod matmul;

#[cfg(feature = "testing")]
mod cuda_source;

#[cfg(feature = "testing")]
pub use cuda_source::cuda_sources;
pub use decode::{decode, global_scale};
pub use encode::{Scales, encode};
pub use matmul::matmul;
#[cfg(feature = "testing")]
pub use matmul::{Kernel, multiply};
pub use transfer::transfer;
