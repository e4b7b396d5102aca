//! The options of NF4 and its relatives.

use core::fmt;
use core::num::NonZero;

/// NF4 and its relatives, as bitsandbytes has them: a value is a float level times its block's scale.
///
/// Blocks run over the flattened tensor, so they may cross rows, and the last one may be short. As
/// text it is the levels and any of `:block=128`, `:block=row`, `:double` and `:zero`.
///
/// ```
/// # use burn_quant_kernels as burn_quant;
/// use burn_quant::{Absmax, Format};
///
/// let format = Format::from(Absmax::NF4.with_block(64)?.with_double_quantization());
/// assert_eq!(format, "nf4:double".parse()?);
/// assert!(format.bits_per_weight() < 4.13);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Absmax {
    pub(crate) levels: FloatLevels,
    /// Without one, a block is a row.
    pub(crate) block: Option<NonZero<usize>>,
    pub(crate) double: bool,
    pub(crate) zero_point: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum FloatLevels {
    NF4,
    FP4,
    FP8,
}

impl Absmax {
    /// QLoRA's 4-bit NormalFloat, in blocks of 64.
    pub const NF4: Self = Self {
        levels: FloatLevels::NF4,
        block: NonZero::new(64),
        double: false,
        zero_point: false,
    };
    /// The 4-bit float of bitsandbytes, in blocks of 64.
    pub const FP4: Self = Self { levels: FloatLevels::FP4, ..Self::NF4 };
    /// E4M3 floats, with a scale for each row.
    pub const FP8: Self = Self { levels: FloatLevels::FP8, block: None, ..Self::NF4 };

    /// Gives each row, which in a layer is an output channel, one scale. It may have any length.
    #[must_use]
    pub const fn per_channel(self) -> Self {
        Self { block: None, ..self }
    }

    /// Stores the scales in eight bits, under an f32 for each 256 of them.
    #[must_use]
    pub const fn with_double_quantization(self) -> Self {
        Self { double: true, ..self }
    }

    /// Centres each block's levels on a zero point of its own. bitsandbytes has no such option.
    #[must_use]
    pub const fn with_zero_point(self) -> Self {
        Self { zero_point: true, ..self }
    }

    /// Its `quant_type`, if bitsandbytes has the format.
    #[doc(hidden)]
    pub fn bitsandbytes_name(self) -> Option<&'static str> {
        let name = match self.levels {
            FloatLevels::NF4 => "nf4",
            FloatLevels::FP4 => "fp4",
            FloatLevels::FP8 => return None,
        };
        let block = self.block?.get();
        (!self.zero_point && block.is_power_of_two() && (32..=4096).contains(&block))
            .then_some(name)
    }

    fn usual(levels: FloatLevels) -> Self {
        match levels {
            FloatLevels::NF4 => Self::NF4,
            FloatLevels::FP4 => Self::FP4,
            FloatLevels::FP8 => Self::FP8,
        }
    }
}

/// For burn-quant. The fields stay private, so that every format has been checked.
#[doc(hidden)]
impl Absmax {
    pub const fn levels(self) -> FloatLevels {
        self.levels
    }

    pub fn block(self) -> Option<usize> {
        self.block.map(NonZero::get)
    }

    pub const fn is_double(self) -> bool {
        self.double
    }

    pub const fn has_zero_point(self) -> bool {
        self.zero_point
    }

    pub const fn with_f32_scales(self) -> Self {
        Self { double: false, ..self }
    }
}

impl fmt::Display for Absmax {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let block = match self.block {
            block if block == Self::usual(self.levels).block => String::new(),
            Some(len) => format!(":block={len}"),
            None => ":block=row".to_owned(),
        };
        let double = if self.double { ":double" } else { "" };
        let zero = if self.zero_point { ":zero" } else { "" };
        f.pad(&format!("{:?}{block}{double}{zero}", self.levels))
    }
}
