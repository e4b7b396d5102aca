//! Which layer gets which format.

mod apply;
mod budget;
mod choose;
mod compare;
mod device;
mod encode;
mod file;
mod mode;
mod module;
mod pattern;
mod probe;
mod progress;
mod report;
mod store;
mod transforms;
mod within;

use std::collections::HashMap;
use std::sync::Arc;

use burn_quant_kernels::calibration::{Guide, LayerStatistics};
use serde::Deserialize;

use crate::{Format, Statistics};

pub use compare::{Comparison, LayerComparison, compare};
pub use device::{Capabilities, DeviceClass};
pub use mode::Mode;
pub use module::{AnyModule, QuantizeModule};
pub use progress::Progress;
pub use report::{Kept, LayerReport, Report};

pub(crate) use choose::{Choice, Destination, Layer};
#[cfg(feature = "autodiff")]
pub(crate) use encode::quantize_guided;
pub(crate) use encode::{MEASURED, Packer, quantize, quantize_blocks};
pub(crate) use pattern::Pattern;

/// Which layers to quantize, and how. It serves modules, the [loader](crate::checkpoint::Loader)
/// and [files](crate::checkpoint::Checkpoint::quantize_to).
///
/// Norms and biases always stay float. For a layer, the first of these that applies decides: a
/// rule, the model's mark for full precision, the protections, the kept blocks, the minimum size,
/// and last the mode or the budget.
///
/// ```
/// use burn::tensor::Device;
/// use burn_quant::{Format, Policy, QLinearConfig};
///
/// let mut blocks = vec![QLinearConfig::new(256, 256).init(&Device::flex()); 4];
/// let mut policy = Policy::new(Format::Q4_K).with_rule("^3$", Format::Q8_0);
/// policy.keep_first = 1;
/// let formats: Vec<_> = policy.apply(&mut blocks)?.layers.iter().map(|layer| layer.format).collect();
/// assert_eq!(formats, [None, Some(Format::Q4_K), Some(Format::Q4_K), Some(Format::Q8_0)]);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Policy {
    /// For every layer that nothing else decides.
    pub mode: Mode,
    /// In place of a mode: the most bits that a weight may take on average, over all layers.
    pub bits: Option<f64>,
    /// The first whose pattern matches a layer decides it. One that matches none is an error.
    pub rules: Vec<Rule>,
    /// The blocks to keep float at the start of each stack.
    ///
    /// A stack is the first list in a layer's path, as `blocks` in `blocks.3.up`. One with no block
    /// between those to keep is passed over.
    pub keep_first: usize,
    /// The blocks to keep float at the end of each stack.
    pub keep_last: usize,
    /// A layer with fewer weights stays float.
    pub min_weights: usize,
    /// For layers below `vision*`, `visual` or `image_encoder`.
    pub vision: Protection,
    /// For `lm_head`, `head`, `output`, `classifier` and `score` outside any stack. By default they
    /// stay float, or join the budget if there is one.
    pub heads: Option<Protection>,
    /// For embeddings, with the same default.
    pub embeddings: Option<Protection>,
    /// What is known of the model's family.
    pub profile: Profile,
    /// What a calibration learned, which guides the rounding and the budget. No file has this key.
    #[serde(skip)]
    pub statistics: Option<Statistics>,
    /// What is to read a file that the policy writes. No file has this key.
    #[serde(skip)]
    pub runtime: Runtime,
    /// What each layer's relative error has been measured to do to the output.
    #[serde(skip)]
    effects: HashMap<String, f64>,
}

/// A mode for the layers whose path a pattern matches.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Rule {
    /// A regular expression, found anywhere in a path such as `blocks.0.up`.
    pub pattern: String,
    /// [`Mode::None`] keeps the layers float.
    pub mode: Mode,
}

/// What is to read a file, which limits its formats.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Runtime {
    /// llama.cpp for GGUF, and transformers or vLLM for safetensors.
    #[default]
    Usual,
    /// This crate. The file is safetensors, and may hold any format.
    Burn,
}

/// How a kind of layer is spared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// It stays float. In a file: `float`.
    #[default]
    Float,
    /// It gets `Q8_0` in place of anything smaller. In a file: `8bit`.
    EightBits,
    /// It is treated as any other. In a file: `off`.
    Off,
}

/// What a family of models needs, as data.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Profile {
    /// The family's name, for messages.
    pub name: String,
    /// As [`Policy::keep_first`]. The larger of the two holds.
    pub keep_first: usize,
    /// As [`Policy::keep_last`].
    pub keep_last: usize,
    /// Whether `int8` falls back to `fp8` unless blocks are kept float.
    pub int8_needs_schedule: bool,
    /// Whether `auto` leaves the model float. Explicit modes still hold.
    pub auto_stays_float: bool,
    /// Modes that are never used, whether asked for or fallen back to.
    pub deny: Vec<Mode>,
}

impl Policy {
    /// A mode or a format, with the default protections.
    pub fn new(mode: impl Into<Mode>) -> Self {
        Self { mode: mode.into(), ..Self::default() }
    }

    /// Picks each layer's format, spending at most `bits` a weight where they remove most error.
    ///
    /// It picks among GGUF's formats and the trellis formats. For a GGUF file it picks only the former.
    pub fn with_budget(bits: f64) -> Self {
        Self { bits: Some(bits), ..Self::default() }
    }

    /// Adds a [`Rule`] after the others.
    #[must_use]
    pub fn with_rule(mut self, pattern: impl Into<String>, mode: impl Into<Mode>) -> Self {
        self.rules.push(Rule { pattern: pattern.into(), mode: mode.into() });
        self
    }

    /// Encodes each layer so that its outputs change least, and lets a budget go by that.
    ///
    /// Statistics of another model are refused when the policy is applied. A layer that they lack is
    /// encoded as without them, and the report says so.
    #[must_use]
    pub fn with_statistics(self, statistics: Statistics) -> Self {
        Self { statistics: Some(statistics), ..self }
    }

    /// The statistics under which a layer is to be encoded in `format`.
    pub(crate) fn statistics_for(
        &self,
        path: &str,
        format: Format,
    ) -> Option<&Arc<LayerStatistics>> {
        self.statistics.as_ref()?.get(path).filter(|_| Guide::helps(format))
    }
}
