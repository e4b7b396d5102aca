//! What this package's tests and examples share.
#![allow(missing_docs)]

pub mod table;
#[cfg(feature = "gpu")]
pub mod which_gpu;
