use core::{fmt, str::FromStr};

use crate::format::scheme::{QuantScheme, QuantValue, ScaleDtype};
use crate::nn::Role;
use crate::{Compute, Error, Format};

/// A format for weights together with a way to multiply them.
///
/// Names parse whatever their letter case, outer spaces, hyphens or underscores.
///
/// ```
/// use burn_quant::{Format, Mode};
///
/// assert_eq!(" FP8-Dynamic".parse(), Ok(Mode::Fp8Dynamic));
/// assert_eq!("q4k".parse(), Ok(Mode::Format(Format::Q4_K)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Mode {
    /// `none`, `off` or nothing: layers stay as they are.
    #[default]
    None,
    /// `auto`: the first mode of the device's [ladder](super::Capabilities::ladder) that works.
    Auto,
    /// `int8`: [`Format::Q8_0`] under [`Compute::Int8`].
    Int8,
    /// `fp8`: [`Format::FP8`] under [`Compute::Exact`].
    Fp8,
    /// `fp8_dynamic`: [`Format::FP8`] under [`Compute::Fp8`].
    Fp8Dynamic,
    /// `nvfp4`: E2M1 weights with an E4M3 scale for each 16 inputs, under an f32 scale.
    Nvfp4,
    /// A format, which leaves each layer's [`Compute`] as it is. One that has the name of a mode
    /// is spelt `format:NVFP4` or `format:FP8`.
    Format(Format),
}

const AS_FORMAT: &str = "format:";

const NAMES: [(&str, Mode); 8] = [
    ("none", Mode::None),
    ("off", Mode::None),
    ("", Mode::None),
    ("auto", Mode::Auto),
    ("int8", Mode::Int8),
    ("fp8", Mode::Fp8),
    ("fp8_dynamic", Mode::Fp8Dynamic),
    ("nvfp4", Mode::Nvfp4),
];

impl Mode {
    pub(crate) fn format(self, role: Role) -> Option<Format> {
        Some(match self {
            Self::None | Self::Auto => return None,
            Self::Int8 => Format::Q8_0,
            Self::Fp8 | Self::Fp8Dynamic => Format::FP8,
            Self::Nvfp4 => {
                let block: &[u8] = if role.turns_schemes() { &[16, 1] } else { &[16] };
                QuantScheme::default()
                    .with_value(QuantValue::E2M1)
                    .per_block(block, ScaleDtype::UE4M3)
                    .per_tensor(ScaleDtype::F32)
                    .into()
            }
            Self::Format(format) => format,
        })
    }

    pub(crate) fn compute(self) -> Option<Compute> {
        match self {
            Self::Int8 => Some(Compute::Int8),
            Self::Fp8 | Self::Nvfp4 => Some(Compute::Exact),
            Self::Fp8Dynamic => Some(Compute::Fp8),
            Self::None | Self::Auto | Self::Format(_) => None,
        }
    }
}

impl From<Format> for Mode {
    fn from(format: Format) -> Self {
        Self::Format(format)
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Format(format) if format.to_string().parse() == Ok(*self) => format.fmt(f),
            Self::Format(format) => f.pad(&format!("{AS_FORMAT}{format}")),
            named => {
                f.pad(NAMES.iter().find(|(_, mode)| mode == named).map_or("", |(name, _)| name))
            }
        }
    }
}

/// A name without its letter case, outer spaces, hyphens and underscores.
pub(super) fn bare(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace(['-', '_'], "")
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let whole = bare(name);
        let (wanted, names) =
            whole.strip_prefix(AS_FORMAT).map_or((&*whole, &NAMES[..]), |format| (format, &[]));
        let formats = Format::GGUF
            .iter()
            .chain(Format::OUTSIDE_GGUF)
            .map(|&format| (format.to_string(), Self::Format(format)));
        let mut known = names.iter().map(|&(name, mode)| (name.to_owned(), mode)).chain(formats);
        match known.find(|(known, _)| bare(known) == wanted) {
            Some((_, mode)) => Ok(mode),
            None => wanted.parse().map(Self::Format).map_err(|error| match error {
                Error::UnknownFormat { .. } => Error::UnknownMode { name: name.to_owned() },
                other => other,
            }),
        }
    }
}
