//! The options of integer and FP8 groups.

use core::fmt;
use core::num::NonZero;

use burn_std::DType;

/// Integer or FP8 codes with a scale for each group of a row, as GPTQ, AWQ and their like have them.
///
/// A row's last group may be short. As text it is `INT2` to `INT8` or `FP8`, then `:group=128` or
/// `:group=row`, and any of `:scale=bf16`, `:zero`, `:bias` and `:ordered`. `INT8` and `FP8` need their
/// group, since alone they name [`Format::Q8_0`](super::Format::Q8_0) and [`Format::FP8`](super::Format::FP8).
///
/// ```
/// # use burn_quant_kernels as burn_quant;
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
#[allow(missing_docs)]
pub enum Codes {
    /// Unsigned, of so many bits.
    Integers(u8, Offset),
    E4M3,
}

/// What places a group's integer codes around zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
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

/// The type of a group's scale and bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum ScaleType {
    F16,
    BF16,
    F32,
}

#[allow(missing_docs)]
impl ScaleType {
    pub const ALL: [Self; 3] = [Self::F16, Self::BF16, Self::F32];

    pub fn of(dtype: DType) -> Option<Self> {
        Self::ALL.into_iter().find(|scale| scale.dtype() == dtype)
    }

    pub fn dtype(self) -> DType {
        match self {
            Self::F16 => DType::F16,
            Self::BF16 => DType::BF16,
            Self::F32 => DType::F32,
        }
    }

    pub fn name(self) -> &'static str {
        self.dtype().name()
    }

    pub const fn bytes(self) -> usize {
        if matches!(self, Self::F32) { 4 } else { 2 }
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

    pub(crate) const fn with_offset(self, offset: Offset) -> Self {
        match self.codes {
            Codes::Integers(bits, _) => Self { codes: Codes::Integers(bits, offset), ..self },
            Codes::E4M3 => self,
        }
    }

    #[doc(hidden)]
    pub const fn offset(self) -> Offset {
        match self.codes {
            Codes::Integers(_, offset) => offset,
            Codes::E4M3 => Offset::Middle,
        }
    }

    /// Whether compressed-tensors' packed integers can hold it.
    #[doc(hidden)]
    pub fn is_pack_quantized(self) -> bool {
        matches!(self.codes, Codes::Integers(_, Offset::Middle | Offset::ZeroPoint))
            && !self.ordered
    }

    /// The code that stands for zero in a group that has no zero point.
    #[doc(hidden)]
    pub const fn usual_zero(self) -> u8 {
        match self.codes {
            Codes::Integers(bits, Offset::Middle) => 1 << (bits - 1),
            _ => 0,
        }
    }

    /// The size of a group's scale, and of its zero point or bias.
    #[doc(hidden)]
    pub const fn number_bytes(self) -> [usize; 2] {
        let scale = self.scale.bytes();
        match self.offset() {
            Offset::Middle => [scale, 0],
            Offset::ZeroPoint => [scale, 1],
            Offset::Bias => [scale, scale],
        }
    }
}

/// For burn-quant. The fields stay private, so that every format has been checked.
#[doc(hidden)]
impl Grouped {
    /// # Panics
    ///
    /// If no tile holds codes of that width.
    pub fn new(codes: Codes, group: Option<usize>, scale: ScaleType) -> Self {
        assert!(!matches!(codes, Codes::Integers(..2 | 7 | 9.., _)), "no tile holds {codes:?}");
        Self { codes, group: group.and_then(NonZero::new), scale, ordered: false }
    }

    /// With one group for each row.
    pub const fn by_row(self) -> Self {
        Self { group: None, ..self }
    }

    pub const fn codes(self) -> Codes {
        self.codes
    }

    pub const fn scale(self) -> ScaleType {
        self.scale
    }

    pub const fn is_ordered(self) -> bool {
        self.ordered
    }

    pub const fn with_order(self) -> Self {
        Self { ordered: true, ..self }
    }

    pub const fn per_row(self) -> Self {
        Self { group: None, ..self }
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
