//! Encoding under what a layer sees and how much its outputs matter.
//!
//! With `Δ` the error of a weight, the loss grows by about `½ tr(G Δ H Δᵀ)`. `H` sums the products of
//! the layer's inputs, and `G` those of the gradient at its outputs. `moments` sums the two, `factor`
//! takes each apart, `feedback` rounds under them, `trellis` does
//! the same along a chain of codes, and `guide` does either for a whole layer.

mod errors;
mod factor;
mod feedback;
mod guide;
mod held_out;
mod layer;
mod moments;
mod regression;
mod store;
mod trellis;
mod trial;

pub use errors::{ErrorSum, Errors};
pub use guide::Guide;
pub use held_out::HeldOut;
pub use layer::{LayerStatistics, of_another_model};
pub use moments::{Moments, add_squares};
pub use regression::Regression;
pub use store::{Room, Store};
pub use trellis::encode_stack;
pub use trial::Trial;
