//! CPU kernels on plain slices.

pub mod attention;
mod bands;
mod columns;
mod convert;
pub mod convolution;
pub mod dense;
pub mod elementwise;
mod float;
mod fresh;
pub mod grid;
mod int8;
mod isa;
mod matmul;
mod patches;
mod pool;
mod scaled;
#[cfg(test)]
mod tests;
mod unpack;

pub use columns::columns;
pub use convert::{decode, encode, from_file, place_rows, to_file};
pub use int8::{Outputs, Projection, products};
pub use isa::AnyIsa;
pub use matmul::{linear, multiplier};
