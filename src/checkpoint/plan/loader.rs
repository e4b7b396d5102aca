//! The options of a load.

use std::collections::BTreeMap;

use burn::tensor::FloatDType;

use super::{Limits, Transform};
use crate::Policy;

/// How a checkpoint's tensors map to a module. [`Loader::plan`] applies it.
///
/// Names are the module's paths, such as `blocks.0.up.weight`, and patterns are regular expressions,
/// as in burn-store. Files are taken to be in PyTorch's and GGUF's convention: a linear weight has a
/// row for each output, and a norm's `gamma` and `beta` may be called `weight` and `bias`.
///
/// A [`QExperts`](crate::QExperts) at `mlp.up` takes one stack of `[experts, outputs, inputs]`, named `mlp.up.weight`
/// or `mlp.up`, or a tensor for each expert, named `mlp.up.0.weight` or `mlp.0.up.weight`.
///
/// Quantized tensors, and a GGUF file's F16 and BF16 ones, stay packed in the layers that
/// [`QuantizeModule`](crate::QuantizeModule) acts on. All others become parameters in the file's type, or are decoded to the device's.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Loader {
    pub(crate) skips: Vec<(String, String)>,
    pub(crate) renames: Vec<(String, String)>,
    pub(crate) transforms: Vec<(String, Transform)>,
    pub(crate) ties: Vec<(String, String)>,
    pub(crate) policy: Option<Policy>,
    pub(crate) float_dtype: Option<FloatDType>,
    pub(crate) unpack: bool,
    pub(crate) burn_layout: bool,
    pub(crate) allow_partial: bool,
    pub(crate) limits: Limits,
    pub(crate) digests: Option<BTreeMap<String, String>>,
    pub(crate) receipt: bool,
}

impl Loader {
    /// Loads every tensor by its own name, as it is stored.
    pub fn new() -> Self {
        Self::default()
    }

    /// Leaves out the tensors whose name in the file matches. They are never read.
    pub fn skip(mut self, pattern: impl Into<String>, reason: impl Into<String>) -> Self {
        self.skips.push((pattern.into(), reason.into()));
        self
    }

    /// Replaces each match in every name, after the earlier rules. `$1` is the first group.
    pub fn rename(mut self, pattern: impl Into<String>, replacement: impl Into<String>) -> Self {
        self.renames.push((pattern.into(), replacement.into()));
        self
    }

    /// Transforms the tensors whose new name matches, after the earlier rules. Some must match.
    pub fn transform(mut self, pattern: impl Into<String>, transform: Transform) -> Self {
        self.transforms.push((pattern.into(), transform));
        self
    }

    /// Splits the tensors whose new name matches by rows, such as a fused QKV or gate-up weight and its
    /// bias. Each part has a name, as a replacement for the match, and a number of rows. Packed rows stay packed.
    ///
    /// ```
    /// # use burn_quant::checkpoint::Loader;
    /// let loader = Loader::new().split_rows("qkv_proj", [("q_proj", 512), ("k_proj", 128), ("v_proj", 128)]);
    /// ```
    pub fn split_rows<N: Into<String>>(
        self,
        pattern: impl Into<String>,
        parts: impl IntoIterator<Item = (N, usize)>,
    ) -> Self {
        let parts = parts.into_iter().map(|(name, rows)| (name.into(), rows)).collect();
        self.transform(pattern, Transform::Split { axis: 0, parts, turns: 1 })
    }

    /// Lets the weight `name` share the memory of the weight `to`, if the file has none for it.
    pub fn tie(mut self, name: impl Into<String>, to: impl Into<String>) -> Self {
        self.ties.push((name.into(), to.into()));
        self
    }

    /// Quantizes layers as they are read. Those that the policy keeps load as they would without it.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy: Some(policy), ..self }
    }

    /// Gives float parameters this type, unless a transform casts them.
    pub fn float_dtype(self, dtype: FloatDType) -> Self {
        Self { float_dtype: Some(dtype), ..self }
    }

    /// Decodes what the file holds packed, so that only a policy packs anything.
    pub fn unpack(self) -> Self {
        Self { unpack: true, ..self }
    }

    /// For a file that burn-store saved without an adapter, whose linear weights are as Burn holds them.
    pub fn burn_layout(self) -> Self {
        Self { burn_layout: true, ..self }
    }

    /// Lists the parameters that the file lacks, in place of refusing it.
    pub fn allow_partial(self) -> Self {
        Self { allow_partial: true, ..self }
    }

    /// Replaces the default limits.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Checks every tensor that is read against its SHA-256 digest in hexadecimal, by its name in the file.
    pub fn verify(self, digests: BTreeMap<String, String>) -> Self {
        Self { digests: Some(digests), ..self }
    }

    /// Makes the load return a [`Receipt`](crate::checkpoint::Receipt), for which it hashes what it reads.
    pub fn with_receipt(self) -> Self {
        Self { receipt: true, ..self }
    }
}
