//! Formats in which a run of a row's codes shares a scale, and perhaps a zero point.
//!
//! They hold what GPTQ, AWQ, compressed-tensors, MLX, bitsandbytes' int8 and scaled FP8 store.

mod layout;
mod row;
pub mod stream;

use core::num::NonZero;

use burn_std::FloatDType;

pub use self::layout::GroupedLayout;
pub use self::row::{GroupedRow, Numbers};
use super::{FamilyFormat, Grouped};
pub use crate::catalog::{Codes, Offset, ScaleType};
use crate::{Error, Result};

impl Grouped {
    /// Gives each `len` values of a row a scale.
    ///
    /// # Errors
    ///
    /// If `len` is below two.
    pub fn with_group(self, len: usize) -> Result<Self> {
        match len {
            ..2 => Err(Error::InvalidData(format!("a group has two values or more, not {len}"))),
            _ => Ok(Self { group: NonZero::new(len), ..self }),
        }
    }

    /// Stores the scales in this type.
    ///
    /// # Errors
    ///
    /// If it is not F16, BF16 or F32.
    pub fn with_scales(self, dtype: FloatDType) -> Result<Self> {
        let scale = ScaleType::of(dtype.into());
        let refusal = || Error::InvalidData(format!("a group's scale cannot be {dtype:?}"));
        Ok(Self { scale: scale.ok_or_else(refusal)?, ..self })
    }

    /// Reads a name in lower case, if it is one of this family.
    pub(super) fn parse(name: &str) -> Option<Result<Self>> {
        let mut parts = name.split(':');
        let codes = match parts.next()? {
            "fp8" => Codes::E4M3,
            other => Codes::integers(other.strip_prefix("int")?.parse().ok()?, Offset::Middle)?,
        };
        let mut format = Self { codes, ..Self::INT4 };
        for part in parts {
            let can_move = matches!(format.codes, Codes::Integers(_, Offset::Middle));
            format = match part.split_once('=').unwrap_or((part, "")) {
                ("zero", "") if can_move => format.with_zero_points(),
                ("bias", "") if can_move => format.with_offset(Offset::Bias),
                ("ordered", "") => Self { ordered: true, ..format },
                ("scale", name) => {
                    let scale = ScaleType::ALL.into_iter().find(|scale| scale.name() == name)?;
                    Self { scale, ..format }
                }
                ("group", "row") => Self { group: None, ..format },
                ("group", len) => match format.with_group(len.parse().ok()?) {
                    Ok(format) => format,
                    refusal => return Some(refusal),
                },
                _ => return None,
            };
        }
        Some(Ok(format))
    }
}

impl FamilyFormat for Grouped {
    type Layout = GroupedLayout;

    fn layout(self, shape: &[usize]) -> Result<GroupedLayout> {
        Ok(GroupedLayout::new(self, shape))
    }

    /// What a whole row or column shares is left out.
    fn bits_per_weight(self) -> f64 {
        let numbers = 8 * self.number_bytes().iter().sum::<usize>();
        self.bits() as f64 + self.group().map_or(0.0, |group| numbers as f64 / group as f64)
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        // A bias has the scale's type, and the span of a group must stay finite.
        Some(match self.scale {
            ScaleType::F16 => (half::f16::MAX.to_f32(), "f16 scales"),
            ScaleType::BF16 => (f32::MAX / 8.0, "bf16 scales"),
            ScaleType::F32 => (f32::MAX / 8.0, "f32 scales"),
        })
    }

    fn row_block(self) -> Option<usize> {
        Some(self.group().filter(|_| !self.ordered).unwrap_or(usize::MAX))
    }
}
