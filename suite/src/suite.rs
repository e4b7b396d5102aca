//! What a backend declares.

use core::fmt;

use burn::backend::Backend;
use burn::backend::quantization::QuantScheme;

use crate::{Case, Trial, cases};

/// Something that Burn does not ask of a backend, and that burn-quant promises.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Extension {
    /// Codes and scales are those of exact arithmetic, byte for byte, with ties to even.
    ExactEncoding,
    /// A product is within 1e-5 of Σ|a||b|. The contract leaves room for operands rounded to bf16.
    ExactProducts,
    /// A block that a layout op leaves whole keeps its values bit for bit, and the scheme follows
    /// its axes.
    KeptBlocks,
    /// A block need not divide its axis.
    ShortBlocks,
    /// An axis may have length zero.
    EmptyTensors,
    /// Values at either end of f32's range stay finite, and a NaN or an infinity spoils only its block.
    ExtremeValues,
    /// Bad input panics, in any words, and `supports_dtype` denies a scheme that cannot exist.
    Refusals,
}

impl Extension {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::ExactEncoding,
        Self::ExactProducts,
        Self::KeptBlocks,
        Self::ShortBlocks,
        Self::EmptyTensors,
        Self::ExtremeValues,
        Self::Refusals,
    ];
}

/// As the names of cases have it.
impl fmt::Display for Extension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::ExactEncoding => "exact_encoding",
            Self::ExactProducts => "exact_products",
            Self::KeptBlocks => "kept_blocks",
            Self::ShortBlocks => "short_blocks",
            Self::EmptyTensors => "empty_tensors",
            Self::ExtremeValues => "extreme_values",
            Self::Refusals => "refusals",
        })
    }
}

/// A backend's device, and what the backend supports. All other cases show as skipped.
#[must_use]
pub struct Suite<B: Backend> {
    pub(crate) device: B::Device,
    pub(crate) extensions: Vec<Extension>,
    pub(crate) takes: fn(&QuantScheme) -> bool,
    skipped: Vec<String>,
}

impl<B: Backend> Suite<B> {
    /// Burn's contract, for every scheme.
    pub fn new(device: B::Device) -> Self {
        Self { device, extensions: Vec::new(), takes: |_| true, skipped: Vec::new() }
    }

    /// Declares extensions.
    pub fn with(mut self, extensions: &[Extension]) -> Self {
        self.extensions.extend(extensions);
        self
    }

    /// Keeps to the schemes that the backend `takes`. A case is skipped if that leaves it none.
    pub fn schemes(self, takes: fn(&QuantScheme) -> bool) -> Self {
        Self { takes, ..self }
    }

    /// Skips the cases whose `group::name` starts with `prefix`, such as `layout::gather`.
    pub fn skip(mut self, prefix: impl Into<String>) -> Self {
        self.skipped.push(prefix.into());
        self
    }

    /// Every case.
    pub fn cases(&self) -> Vec<Case> {
        let mut all = cases::all(self);
        for case in &mut all {
            let name = format!("{}::{}", case.group, case.name);
            case.skipped |= self.skipped.iter().any(|prefix| name.starts_with(prefix));
        }
        all
    }

    /// Every case as a test whose name starts with `backend`.
    pub fn trials(&self, backend: &str) -> Vec<Trial> {
        self.cases().into_iter().map(|case| case.into_trial(backend)).collect()
    }
}
