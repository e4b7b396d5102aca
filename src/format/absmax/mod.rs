//! Formats whose codes index float levels, scaled by the largest magnitude of their block.
//!
//! NF4 and double quantization are from QLoRA (arXiv 2305.14314), and the dynamic 8-bit type from
//! "8-bit Optimizers via Block-wise Quantization" (arXiv 2110.02861). The bytes are bitsandbytes'.

mod layout;

use core::fmt;
use core::num::NonZero;

pub use self::layout::{AbsmaxLayout, DYNAMIC_LEVELS, NESTED_BLOCK, Numbers, float_at};
use super::scheme::{QuantValue, ScaleDtype, SchemeSpec};
use super::{FamilyFormat, Format, Layout, Levels, Scale, Spec, Table};
use crate::{Error, Result};

/// NF4 and its relatives, as bitsandbytes has them: a value is a float level times its block's scale.
///
/// Blocks run over the flattened tensor, so they may cross rows, and the last one may be short. As
/// text it is the levels and any of `:block=128`, `:block=row`, `:double` and `:zero`.
///
/// ```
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
pub enum FloatLevels {
    NF4,
    FP4,
    FP8,
}

/// The quantiles of a normal distribution that QLoRA defines.
pub const NF4_LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

const FP4_LEVELS: [f32; 16] = {
    let twelfths = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    let (mut levels, mut code) = ([0.0; 16], 1);
    while code < 8 {
        (levels[code], levels[8 + code]) = (twelfths[code] / 12.0, -twelfths[code] / 12.0);
        code += 1;
    }
    levels
};

pub const E4M3: SchemeSpec =
    SchemeSpec { value: QuantValue::E4M3, scale: ScaleDtype::F32, two_level: false };

impl FloatLevels {
    pub const fn bits(self) -> usize {
        if matches!(self, Self::FP8) { 8 } else { 4 }
    }

    /// The level of each code.
    pub fn table(self) -> &'static [f32] {
        match self {
            Self::NF4 => &NF4_LEVELS,
            Self::FP4 => &FP4_LEVELS,
            Self::FP8 => E4M3.levels(),
        }
    }

    pub fn highest(self) -> f32 {
        if self == Self::FP8 { 448.0 } else { 1.0 }
    }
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

    /// Gives each `len` values a scale.
    ///
    /// # Errors
    ///
    /// If `len` is odd or zero.
    pub fn with_block(self, len: usize) -> Result<Self> {
        match NonZero::new(len).filter(|_| len.is_multiple_of(2)) {
            None => Err(Error::InvalidData(format!(
                "a block of {:?} must be even and not empty, and {len} is not",
                self.levels
            ))),
            block => Ok(Self { block, ..self }),
        }
    }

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
    pub(crate) fn bitsandbytes_name(self) -> Option<&'static str> {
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

    /// Reads a name in lower case, if it is one of this family.
    pub(super) fn parse(name: &str) -> Option<Result<Self>> {
        let mut parts = name.split(':');
        let mut format = Ok(match parts.next()? {
            "nf4" => Self::NF4,
            "fp4" => Self::FP4,
            "fp8" => Self::FP8,
            _ => return None,
        });
        for part in parts {
            format = match part {
                "double" => format.map(Self::with_double_quantization),
                "zero" => format.map(Self::with_zero_point),
                "block=row" => format.map(Self::per_channel),
                _ => {
                    let len = part.strip_prefix("block=")?.parse().ok()?;
                    format.and_then(|format| format.with_block(len))
                }
            };
        }
        Some(format)
    }
}

impl FamilyFormat for Absmax {
    fn layout(self, shape: &[usize]) -> Result<Layout> {
        Ok(AbsmaxLayout::new(self, shape).into())
    }

    /// A scale that a whole row shares is left out.
    fn bits_per_weight(self) -> f64 {
        let number = if self.double { 8.0 + 32.0 / 256.0 } else { 32.0 };
        let numbers = number * f64::from(1 + u8::from(self.zero_point));
        self.levels.bits() as f64 + self.block.map_or(0.0, |block| numbers / block.get() as f64)
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        // Sums of a scale and an offset must stay finite too.
        Some((f32::MAX / 8.0, "f32 scales"))
    }

    fn row_block(self) -> Option<usize> {
        None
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

impl From<Absmax> for Format {
    fn from(format: Absmax) -> Self {
        Self::Absmax(format)
    }
}

impl Format {
    /// [`Absmax::NF4`].
    pub const NF4: Self = Self::Absmax(Absmax::NF4);
    /// [`Absmax::FP4`].
    pub const FP4: Self = Self::Absmax(Absmax::FP4);
    /// [`Absmax::FP8`].
    pub const FP8: Self = Self::Absmax(Absmax::FP8);
}

/// NF4 with its levels rounded to multiples of 1/127, as integer kernels take it.
pub const INTEGER_NF4: Spec = {
    const TABLE: Table = {
        let (mut levels, mut code) = ([0; 16], 0);
        while code < 16 {
            levels[code] = (127.0 * NF4_LEVELS[code] + 0.5f32.copysign(NF4_LEVELS[code])) as i8;
            code += 1;
        }
        Table::new(levels)
    };
    Spec { levels: Levels::Table(&TABLE), scale: Scale::F32, ..Spec::of_codes(4) }
};
