//! What a transformer does between its products, so that those do not wait on it.
//!
//! On the CPU and on a GPU each has a kernel of its own. Under autodiff it is made of Burn's own ops,
//! with the same meaning.
//!
//! ```
//! use burn::prelude::*;
//! use burn_quant::transformer::{KvCache, KvFormat, Pairing, Rotation, project};
//! use burn_quant::{Format, QLinearConfig, QuantizeModule};
//!
//! let device = Device::flex();
//! let mut layers = [128, 64, 64].map(|outputs| QLinearConfig::new(128, outputs).init(&device));
//! layers.quantize(Format::Q4_0)?;
//! let mut cache = KvCache::new(2048, KvFormat::F16);
//!
//! let tokens = Tensor::<3>::ones([1, 5, 128], &device);
//! let by_head = |x: Tensor<3>| x.reshape([1, 5, -1, 32]).swap_dims(1, 2);
//! let [query, key, value] = project(layers.each_ref(), tokens)?.map(by_head);
//! let rotation = Rotation::new(&[0.1; 16], 0..5, Pairing::Halves, &device);
//! let mixed = cache.attend(rotation.apply(query)?, rotation.apply(key)?, value)?;
//! assert_eq!((mixed.dims(), cache.len()), ([1, 4, 5, 32], 5));
//! # Ok::<(), burn_quant::Error>(())
//! ```

mod cache;
#[cfg(feature = "cubecl")]
mod gpu;
#[cfg(feature = "cubecl")]
mod graph;
mod norm;
mod project;
mod replay;
mod rotation;
mod step;
mod window;

pub use cache::{KvCache, KvFormat};
pub use norm::rms_norm;
pub use project::{project, project_gated, project_gated_experts};
pub use replay::Replay;
pub use rotation::{Pairing, Rotation};
