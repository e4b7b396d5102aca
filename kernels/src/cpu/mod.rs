//! CPU kernels on plain slices.
//!
//! The crate's README draws a tile and has the glossary: step, quad, line, band, patch, panel.

pub mod attention;
mod bands;
pub mod buffers;
mod columns;
mod convert;
pub mod convolution;
pub mod dense;
pub mod elementwise;
mod family;
mod float;
mod int8;
pub(crate) mod isa;
mod known;
mod matmul;
mod measures;
mod order;
pub mod rotated;
pub mod threads;
pub(crate) mod trellis;
pub mod tuning;
mod unpack;

pub use columns::columns;
pub use convert::{
    copy_rows, decode, encode, from_file, place_order, place_rows, rounder, to_file,
};
pub use family::{Floats, Rounder, Subject, TileRounder, absmax, scheme};
pub use float::cut;
pub use int8::{Expert, Multiplier, Projection, expert_products, products};
pub use isa::AnyIsa;
pub use matmul::Matrix;
pub use measures::Measures;
