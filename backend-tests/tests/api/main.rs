//! The public API of burn-quant, used as a model's author would use it.

mod checkpoints;
mod formats;
mod layers;
mod memory;
mod refusals;
#[cfg(feature = "remote")]
mod remote;
mod schemes;
mod support;
