//! Quantization for [Burn](https://burn.dev) that saves memory and time.
//!
//! Build any Burn model on [`device()`] in place of `Device::flex()`, and
//! [`QuantizeModule::quantize`] packs its weights in a [`Format`]. They stay packed: kernels multiply
//! them as they are. [`device_on`] does the same for a GPU or a server, and [`device_across`] splits each weight
//! among several.
//!
//! A [`Policy`] gives each layer a format of its own, and a [`Calibration`] on sample inputs makes the
//! same bytes lose much less.
//!
//! [`QLinear`], [`QEmbedding`] and [`QExperts`] hold packed weights on Burn's own devices too, and
//! [`QTensor`] is such a weight on its own. [`Packed<B>`] is for code that calls a backend's ops itself.
//!
//! ```
#![doc = include_str!("../examples/quickstart.rs")]
//! ```

mod adapters;
mod backend;
mod buffer;
mod calibration;
pub mod checkpoint;
#[cfg(feature = "cubecl")]
mod cube;
mod device;
#[cfg(feature = "autodiff")]
mod distillation;
mod error;
mod nn;
mod ops;
mod policy;
#[cfg(feature = "remote")]
pub mod remote;
mod tensor;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
pub mod transformer;

pub use adapters::{AdapterConfig, Adapters, Merge};
pub use backend::{Packed, PackedBackend, PackedTensor, compute};
#[doc(inline)]
pub use burn_quant_kernels::{Absmax, Compute, Error, Format, Grouped, IoError, Result, Trellis};
#[cfg(feature = "autodiff")]
pub use calibration::Prediction;
pub use calibration::{Calibration, Statistics};
pub use device::{device, device_across, device_on, from_backend, to_backend};
#[cfg(feature = "autodiff")]
pub use distillation::{Distillation, Distilled, Refit};
pub use nn::{QEmbedding, QEmbeddingConfig, QExperts, QExpertsConfig, QLinear, QLinearConfig};
pub use policy::{
    AnyModule, Capabilities, Comparison, DeviceClass, Kept, LayerComparison, LayerReport, Mode,
    Policy, Profile, Protection, QuantizeModule, Report, Rule, Runtime, compare,
};
pub use tensor::QTensor;

/// The snippets of the README and the manual are compiled and run as tests.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident)*) => {$(
            #[doc = include_str!(concat!("../docs/", stringify!($name), ".md"))]
            mod $name {}
        )*};
    }
    pages!(architecture backend calibration command device experts files formats gpu kinds);
    pages!(performance policy saving several stored training);

    #[doc = include_str!("../README.md")]
    mod readme {}
}
