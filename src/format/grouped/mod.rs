//! Formats in which a run of a row's codes shares a scale, and perhaps a zero point.
//!
//! They hold what GPTQ, AWQ, compressed-tensors, MLX, bitsandbytes' int8 and scaled FP8 store.

mod layout;
mod row;
pub mod stream;

use core::fmt;
use core::num::NonZero;

use burn::tensor::FloatDType;

pub use self::layout::GroupedLayout;
pub use self::row::{GroupedRow, Numbers, ScaleType};
use super::{FamilyFormat, Format, Layout};
use crate::{Error, Result};

/// Integer or FP8 codes with a scale for each group of a row, as GPTQ, AWQ and their like have them.
///
/// A row's last group may be short. As text it is `INT2` to `INT8` or `FP8`, then `:group=128` or
/// `:group=row`, and any of `:scale=bf16`, `:zero`, `:bias` and `:ordered`.
///
/// ```
/// use burn_quant::{Format, Grouped};
///
/// let format = Format::from(Grouped::INT4.with_group(64)?.with_zero_points());
/// assert_eq!(format, "int4:group=64:zero".parse()?);
/// assert_eq!(format.bits_per_weight(), 4.375);
/// # Ok::<(), burn_quant::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouped {
    pub(crate) codes: Codes,
    /// Without one, a group is a row.
    pub(crate) group: Option<NonZero<usize>>,
    pub(crate) scale: ScaleType,
    /// Whether the inputs are stored in another order, so that each group's lie side by side.
    pub(crate) ordered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codes {
    /// Unsigned, of so many bits.
    Integers(u8, Offset),
    E4M3,
}

/// What places a group's integer codes around zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Offset {
    /// `scale * (code - 2^(bits - 1))`.
    Middle,
    /// `scale * (code - zero)`, with a byte for the zero.
    ZeroPoint,
    /// `scale * code + bias`, with a bias of the scale's type.
    Bias,
}

impl Codes {
    /// The widths that tiles can hold.
    pub fn integers(bits: usize, offset: Offset) -> Option<Self> {
        matches!(bits, 2..=6 | 8).then_some(Self::Integers(bits as u8, offset))
    }
}

impl Grouped {
    /// Four bits, in groups of 128 under an f16 scale.
    pub const INT4: Self = Self {
        codes: Codes::Integers(4, Offset::Middle),
        group: NonZero::new(128),
        scale: ScaleType::F16,
        ordered: false,
    };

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

    /// Gives each group of integers a code of its own that stands for zero.
    #[must_use]
    pub const fn with_zero_points(self) -> Self {
        self.with_offset(Offset::ZeroPoint)
    }

    /// The bits of a code.
    pub const fn bits(self) -> usize {
        match self.codes {
            Codes::Integers(bits, _) => bits as usize,
            Codes::E4M3 => 8,
        }
    }

    /// The values that share a scale, unless a whole row does.
    pub fn group(self) -> Option<usize> {
        self.group.map(NonZero::get)
    }

    /// Whether each group has a zero point.
    pub fn has_zero_points(self) -> bool {
        self.offset() == Offset::ZeroPoint
    }

    const fn with_offset(self, offset: Offset) -> Self {
        match self.codes {
            Codes::Integers(bits, _) => Self { codes: Codes::Integers(bits, offset), ..self },
            Codes::E4M3 => self,
        }
    }

    pub(crate) const fn offset(self) -> Offset {
        match self.codes {
            Codes::Integers(_, offset) => offset,
            Codes::E4M3 => Offset::Middle,
        }
    }

    /// Whether compressed-tensors' packed integers can hold it.
    pub(crate) fn is_pack_quantized(self) -> bool {
        matches!(self.codes, Codes::Integers(_, Offset::Middle | Offset::ZeroPoint))
            && !self.ordered
    }

    /// The code that stands for zero in a group that has no zero point.
    pub(crate) const fn usual_zero(self) -> u8 {
        match self.codes {
            Codes::Integers(bits, Offset::Middle) => 1 << (bits - 1),
            _ => 0,
        }
    }

    /// The size of a group's scale, and of its zero point or bias.
    pub(crate) const fn number_bytes(self) -> [usize; 2] {
        let scale = self.scale.bytes();
        match self.offset() {
            Offset::Middle => [scale, 0],
            Offset::ZeroPoint => [scale, 1],
            Offset::Bias => [scale, scale],
        }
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
    fn layout(self, shape: &[usize]) -> Result<Layout> {
        Ok(GroupedLayout::new(self, shape).into())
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

impl fmt::Display for Grouped {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let codes = match self.codes {
            Codes::Integers(bits, _) => format!("INT{bits}"),
            Codes::E4M3 => "FP8".to_owned(),
        };
        let group = self.group.map_or("row".to_owned(), |len| len.to_string());
        let scale = match self.scale {
            ScaleType::F16 => String::new(),
            other => format!(":scale={}", other.name()),
        };
        let offset = match self.offset() {
            Offset::Middle => "",
            Offset::ZeroPoint => ":zero",
            Offset::Bias => ":bias",
        };
        let ordered = if self.ordered { ":ordered" } else { "" };
        f.pad(&format!("{codes}:group={group}{scale}{offset}{ordered}"))
    }
}

impl From<Grouped> for Format {
    fn from(format: Grouped) -> Self {
        Self::Grouped(format)
    }
}
