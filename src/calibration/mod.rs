//! Calibration: what a model's layers see and how much they matter, and encoding under that.
//!
//! With `Δ` the error of a weight, the loss grows by about `½ tr(G Δ H Δᵀ)`. `H` sums the products of
//! the layer's inputs, and `G` those of the gradient at its outputs. `collect` gathers the two,
//! `factor` takes each apart, `feedback` rounds under them, and `guide` does so for a whole layer.

mod collect;
mod factor;
mod feedback;
#[cfg(feature = "autodiff")]
mod gradients;
mod guide;
mod moments;
#[cfg(feature = "autodiff")]
mod prediction;
mod record;
mod recording;
mod statistics;
mod store;
mod trial;

pub use collect::Calibration;
#[cfg(feature = "autodiff")]
pub use prediction::Prediction;
pub use statistics::Statistics;

pub(crate) use guide::{Errors, Guide};
pub(crate) use moments::Moments;
pub(crate) use statistics::{LayerStatistics, expert_of};
pub(crate) use store::Store;
pub(crate) use trial::Trial;
