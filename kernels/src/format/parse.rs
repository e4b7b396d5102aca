//! Reads the name of a format.

use core::{fmt, str::FromStr};

use burn_std::quantization::{BlockSize, QuantStore};

use super::scheme::{QuantScheme, ScaleDtype, check};
use crate::catalog::{SCHEME_SCALES, SCHEME_VALUES};
use crate::{Absmax, Error, Format, Grouped, Trellis};

/// A name without its letter case, outer spaces, hyphens and underscores.
pub fn bare_name(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace(['-', '_'], "")
}

fn named<T: fmt::Debug + Copy>(all: &[T], name: &str) -> Option<T> {
    all.iter().copied().find(|candidate| bare_name(&format!("{candidate:?}")) == name)
}

fn parse_scheme(name: &str) -> Option<QuantScheme> {
    let mut parts = name.split(':');
    let mut scheme = QuantScheme::default().with_value(named(&SCHEME_VALUES, parts.next()?)?);
    let (mut block, mut scale, mut global) = (None, None, None);
    for part in parts {
        match part.split_once('=')? {
            ("block", lengths) => {
                block = Some(
                    lengths.split('x').map(|len| len.parse().ok()).collect::<Option<Vec<u8>>>()?,
                )
            }
            ("scale", dtype) => scale = Some(named(&SCHEME_SCALES, dtype)?),
            ("global", dtype) => global = Some(named(&SCHEME_SCALES, dtype)?),
            ("store", "native") => scheme.store = QuantStore::Native,
            ("store", store) => {
                scheme.store = match store.split_once('@').unwrap_or((store, "0")) {
                    ("u32", axis) => QuantStore::PackedU32(axis.parse().ok()?),
                    ("packed", axis) => QuantStore::PackedNative(axis.parse().ok()?),
                    _ => return None,
                }
            }
            _ => return None,
        }
    }
    let per_tensor = match block {
        Some(block) if block.len() <= BlockSize::MAX_DIMS => {
            scheme = scheme.per_block(block, scale.unwrap_or(ScaleDtype::F32));
            global
        }
        None if global.is_none() => scale,
        _ => return None,
    };
    Some(per_tensor.map_or(scheme, |dtype| scheme.per_tensor(dtype)))
}

impl FromStr for Format {
    type Err = Error;

    /// Ignores letter case, outer spaces, hyphens and underscores. A bare `int8` is `Q8_0`, as it is
    /// in a policy.
    fn from_str(name: &str) -> Result<Self, Error> {
        let wanted = bare_name(name);
        if wanted == "int8" {
            return Ok(Self::Q8_0);
        }
        if let Some(format) = Absmax::parse(&wanted) {
            return format.map(Self::Absmax);
        }
        if let Some(format) = Grouped::parse(&wanted) {
            return format.map(Self::Grouped);
        }
        match parse_scheme(&wanted) {
            Some(scheme) => check(&scheme, None).map(|()| scheme.into()),
            None => named(Self::GGUF, &wanted)
                .or_else(|| named(Self::OUTSIDE_GGUF, &wanted))
                .or_else(|| named(&[Self::Rotated8], &wanted))
                .or_else(|| Trellis::parse(&wanted).map(Self::Trellis))
                .ok_or_else(|| Error::UnknownFormat { name: name.to_owned() }),
        }
    }
}

impl<'de> serde::Deserialize<'de> for Format {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
