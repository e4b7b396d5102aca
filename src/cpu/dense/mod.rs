//! The float ops between a model's products, on all cores. Most work in place.

mod attention;
mod batched;
mod curves;
mod rows;
mod strided;

pub use attention::{Attention, attention};
pub use batched::batched_matmul;
pub use curves::{Curve, apply_curve};
pub use rows::{combine, layer_norm, map_values, softmax};
pub use strided::Strided;
