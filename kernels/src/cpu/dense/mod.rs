//! The float ops between a model's products, on all cores. Most work in place.

mod arithmetic;
mod attention;
mod batched;
mod curves;
mod rows;
mod strided;

pub use arithmetic::{Operator, combine, combine_with_number, mask_fill};
pub use attention::{Attention, attention};
pub use batched::batched_matmul;
pub use curves::{Curve, apply_curve};
pub use rows::{layer_norm, softmax};
pub use strided::Strided;
