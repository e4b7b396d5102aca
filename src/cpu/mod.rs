//! CPU kernels on plain slices.

mod activations;
mod bands;
mod convert;
mod float;
pub mod grid;
mod int8;
mod isa;
mod matmul;
mod patches;
mod pool;
#[cfg(test)]
mod tests;
mod unpack;

pub use convert::{decode, encode, from_file, to_file};
pub use isa::AnyIsa;
pub use matmul::matmul;
