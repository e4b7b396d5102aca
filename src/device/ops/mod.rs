//! The ops that keep a weight packed, or have a faster kernel than the member's.

// Each uses only those above it.
mod chain;
mod matmul;

pub mod at_once;
pub mod unfrozen;
pub mod views;

pub mod attention;
pub mod elementwise;
pub mod norms;
pub mod pooling;

pub mod products;

pub mod convolution;

pub(super) use matmul::{as_rows, matmul};
pub(super) use products::product_of;
