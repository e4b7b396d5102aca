//! What a backend may promise beyond Burn's contract.

use core::fmt;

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
