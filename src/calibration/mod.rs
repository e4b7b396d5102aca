//! Runs a model to learn what its layers see, and how much their outputs matter.

mod collect;
#[cfg(feature = "autodiff")]
mod gradients;
#[cfg(feature = "autodiff")]
mod prediction;
mod record;
mod recording;
mod settings;
mod statistics;

#[cfg(feature = "autodiff")]
pub(crate) use prediction::Distance;
#[cfg(feature = "autodiff")]
pub use prediction::Prediction;
pub use settings::Calibration;
pub use statistics::Statistics;

pub(crate) use statistics::expert_of;
