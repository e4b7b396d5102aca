//! Formats as text.

use core::{fmt, str::FromStr};

use super::Format;
use crate::Error;

impl Format {
    pub(crate) fn valid_names() -> String {
        let names: Vec<_> = Self::NAMED.iter().map(Self::to_string).collect();
        names.join(", ")
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}"))
    }
}

impl FromStr for Format {
    type Err = Error;

    /// Ignores letter case and outer spaces, and reads a hyphen as an underscore.
    fn from_str(name: &str) -> Result<Self, Error> {
        let wanted = name.trim().to_ascii_uppercase().replace('-', "_");
        let known = Self::NAMED.iter().find(|format| format.to_string() == wanted);
        known.copied().ok_or_else(|| Error::UnknownFormat { name: name.to_owned() })
    }
}
