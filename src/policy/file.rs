//! Policies and profiles as TOML or JSON.

use std::path::Path;

use burn_quant_kernels::format::bare_name;
use serde::de::{self, Deserialize, DeserializeOwned, Deserializer};

use super::{Mode, Policy, Profile, Protection};
use crate::{Error, Result};

/// JSON if it starts as an object does, which no TOML can.
fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let text = text.trim_start_matches('\u{feff}');
    if text.trim().is_empty() {
        return Err(Error::Policy("it is empty".to_owned()));
    }
    match text.trim_start().starts_with('{') {
        true => serde_json::from_slice(text.as_bytes())
            .map_err(|error| Error::Policy(error.to_string())),
        false => toml::from_str(text)
            .map_err(|error| Error::Policy(error.to_string().trim_end().to_owned())),
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = std::fs::read(path).map_err(|error| Error::io(path, error))?;
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&Vec::from_iter(rest.as_chunks().0.iter().copied().map(unit))).ok()
    };
    // Windows PowerShell and Notepad's "Unicode" write UTF-16.
    let text = match &bytes[..] {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        _ => String::from_utf8(bytes).ok(),
    };
    parse(&text.ok_or_else(|| Error::file(path, "it is neither UTF-8 nor UTF-16 text"))?)
        .map_err(|error| Error::file(path, error))
}

macro_rules! readable {
    ($($name:ident),*) => {$(
        impl $name {
            /// Reads TOML or JSON whose keys are the fields' names.
            ///
            /// # Errors
            ///
            /// If the file cannot be read, or has an unknown key or a bad value, whose place is given.
            pub fn from_file(path: impl AsRef<Path>) -> Result<Self> {
                read(path.as_ref())
            }
        }

        /// Reads TOML or JSON.
        impl core::str::FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                parse(text)
            }
        }
    )*};
}
readable!(Policy, Profile);

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Protection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let name = String::deserialize(deserializer)?;
        match bare_name(&name).as_str() {
            "float" => Ok(Self::Float),
            "8bit" => Ok(Self::EightBits),
            "off" => Ok(Self::Off),
            _ => Err(de::Error::unknown_variant(&name, &["float", "8bit", "off"])),
        }
    }
}
