//! Formats whose codes index float levels, scaled by the largest magnitude of their block.
//!
//! NF4 and double quantization are from QLoRA (arXiv 2305.14314), and the dynamic 8-bit type from
//! "8-bit Optimizers via Block-wise Quantization" (arXiv 2110.02861). The bytes are bitsandbytes'.

mod layout;

use core::num::NonZero;

pub use self::layout::{AbsmaxLayout, DYNAMIC_LEVELS, NESTED_BLOCK, Numbers, float_at};
use super::scheme::{QuantValue, ScaleDtype, SchemeSpec};
use super::{Absmax, FamilyFormat, Levels, Scale, Spec, Table};
pub use crate::catalog::FloatLevels;
use crate::{Error, Result};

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
    type Layout = AbsmaxLayout;

    fn layout(self, shape: &[usize]) -> Result<AbsmaxLayout> {
        Ok(AbsmaxLayout::new(self, shape))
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
