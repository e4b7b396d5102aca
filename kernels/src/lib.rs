//! The formats and CPU kernels of `burn-quant`, on plain slices. Nothing here knows a tensor, a
//! device or a backend.
//!
//! Depend on `burn-quant`, which offers the types at this crate's root under the same names. The
//! modules are its internals, and change with every release.
//!
//! The kernels are compiled here and not in their callers, so a function that loops over values is
//! neither generic nor inlined if it is public. One profile line then optimizes them all.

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

pub use catalog::{Absmax, Format, Grouped};
pub use error::{Error, IoError, Result};
pub use format::Compute;
