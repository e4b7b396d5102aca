//! CubeCL kernels. They read the same buffers as the CPU's, so a move between devices is a copy.

// Each uses only those above it.
mod numbers;

mod launch;
mod trust;

mod view;

mod family;

mod decode;
mod encode;
mod transfer;

mod matmul;
pub mod steps;

pub mod attention;

#[cfg(feature = "testing-gpu")]
mod cuda_source;

#[cfg(feature = "testing-gpu")]
pub use cuda_source::{CudaSource, cuda_sources};
pub use decode::{decode, global_scale};
pub use encode::{Scales, encode};
pub use matmul::matmul;
pub use matmul::tiled::abilities::{has_fp8_units, needs_libdevice};
#[cfg(feature = "testing-gpu")]
pub use matmul::{Kernel, choice::matches_portable, float16, multiply, oriented, tiled};
pub use transfer::transfer;
pub use trust::{can_wait, is_trusted};
