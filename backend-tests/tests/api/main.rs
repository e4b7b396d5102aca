//! The public API of burn-quant, used as a model's author would use it.

mod adapters;
mod bad_files;
mod calibration;
mod checkpoints;
mod conversions;
mod device;
mod experts;
mod files;
mod formats;
mod internals;
mod kinds;
mod layers;
mod layout_ops;
mod loading;
mod memory;
mod nf4;
mod outputs;
mod peft;
mod pieces;
mod policy;
mod refusals;
#[cfg(feature = "remote")]
mod remote;
mod rows;
mod schemes;
mod splits;
mod support;
mod tensor_scales;
mod training;
mod transformer;
mod transforms;
mod trellis;
