//! GGUF and safetensors files: reading, writing, and loading into modules with the weights left packed.
//!
//! A [`Checkpoint`] lists a file's tensors. A [`Loader`] makes a [`Plan`] for a module and checks it,
//! and the plan then loads all of it or nothing.
//!
//! ```
//! use burn::prelude::*;
//! use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Metadata, Writer};
//! use burn_quant::{Format, QLinearConfig, QTensor};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("layer.gguf");
//! let device = Device::flex();
//! let weight = QTensor::quantize(Tensor::<2>::ones([16, 64], &device), Format::Q4_0)?;
//! let entries = vec![Entry::new("proj.weight", vec![16, 64], Format::Q4_0)];
//! let mut writer = Writer::gguf(&path, &Metadata::new(), entries)?;
//! writer.write(&weight.to_bytes())?;
//! writer.finish()?;
//!
//! let mut layer = QLinearConfig::new(64, 16).with_bias(false).init(&device);
//! let checkpoint = Checkpoint::open(&path)?;
//! let plan = Loader::new().rename(r"^proj\.", "").plan(&checkpoint, &layer)?;
//! plan.load(&checkpoint, &mut layer)?;
//! assert_eq!(layer.format(), Some(Format::Q4_0));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

// `load` uses `plan`, `statistics` uses `load`, and all use `file`.
mod file;
mod load;
mod plan;
mod statistics;

pub use crate::policy::Progress;
pub use file::{Array, Checkpoint, Entry, Metadata, OutputFile, Stored, Value, Writer};
pub use load::{Loaded, Receipt};
pub use plan::{Along, LeftOut, Limits, Loader, Output, Plan, Source, Transform};

pub(crate) use plan::host_available;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub use plan::room_in;
