#![doc = include_str!("../README.md")]

#[cfg(target_endian = "big")]
compile_error!("burn-quant's formats and kernels are little-endian");

#[allow(missing_docs)]
pub mod calibration;
mod catalog;
#[allow(missing_docs)]
pub mod cpu;
mod error;
#[allow(missing_docs)]
pub mod format;
#[allow(missing_docs)]
pub mod hadamard;

pub use catalog::{Absmax, Format, Grouped, Trellis};
pub use error::{Error, IoError, Result};
pub use format::Compute;
