//! The public API of burn-quant, used as a model's author would use it.

mod adapters;
mod bad_files;
mod checkpoints;
mod device;
mod files;
mod formats;
mod layers;
mod loading;
mod memory;
mod nf4;
mod policy;
mod refusals;
#[cfg(feature = "remote")]
mod remote;
mod schemes;
mod support;
mod transformer;
mod transforms;
