use core::{fmt, str::FromStr};

use burn_quant_kernels::format::bare_name;

use crate::{Compute, Error, Format};

/// A format for weights together with a way to multiply them.
///
/// A name that also parses as a [`Format`] gives the same weights. Names parse whatever their letter
/// case, outer spaces, hyphens or underscores.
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
    /// `nvfp4`: [`Format::NVFP4`] under [`Compute::Exact`].
    Nvfp4,
    /// A format, which leaves each layer's [`Compute`] as it is. Where its name is also a
    /// mode's, that is spelt `format:NVFP4` or `format:FP8`.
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
    pub(crate) fn format(self) -> Option<Format> {
        Some(match self {
            Self::None | Self::Auto => return None,
            Self::Int8 => Format::Q8_0,
            Self::Fp8 | Self::Fp8Dynamic => Format::FP8,
            Self::Nvfp4 => Format::NVFP4,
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

impl FromStr for Mode {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let wanted = bare_name(name);
        if let Some(&(_, mode)) = NAMES.iter().find(|(known, _)| bare_name(known) == wanted) {
            return Ok(mode);
        }
        let format = wanted.strip_prefix(AS_FORMAT).unwrap_or(&wanted).parse();
        format.map(Self::Format).map_err(|error| match error {
            Error::UnknownFormat { .. } => Error::unknown_mode(name.to_owned()),
            other => other,
        })
    }
}
