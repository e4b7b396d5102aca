//! Kernels for NF4 and the other [`Absmax`](crate::Absmax) formats.

mod convert;
mod encode;
mod matrix;

pub use convert::{from_file, to_file};
pub use encode::encode;
pub use matrix::ScaledMatrix;
