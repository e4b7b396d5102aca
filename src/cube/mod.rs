//! CubeCL kernels. They read the same buffers as the CPU's, so a move between devices is a copy.

mod any_layout;
mod band;
mod coded;
#[cfg(feature = "testing")]
mod cuda_source;
mod decode;
mod encode;
mod launch;
mod matmul;
mod narrow;
mod numbers;
mod panels;
mod quarter;
mod read;
mod rounding;
mod scales;
mod stream;
mod tiles;

#[cfg(feature = "testing")]
pub use cuda_source::cuda_sources;
pub use decode::{decode, decode_rows, global_scale};
pub use encode::{Scales, encode};
pub use matmul::matmul;
#[cfg(feature = "testing")]
pub use matmul::{Kernel, multiply};
