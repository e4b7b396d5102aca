//! The float ops between a model's products, on all cores.

mod batched;
mod columns;
mod curves;
mod map;
mod prefix;
mod program;
mod rows;
mod step;
mod strided;

pub use batched::Products;
pub(super) use columns::{BAND, Columns, Run, Target};
pub use curves::Curve;
pub use map::{join_rows, map, widen};
pub(super) use prefix::{Prefix, write_lanes};
pub(super) use program::{Block, Program};
pub use rows::layer_norm;
pub use step::{Half, Operator, Step, Steps};
pub use strided::Strided;
