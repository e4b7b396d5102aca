//! Formats as text.

use core::{fmt, str::FromStr};

use burn_std::quantization::{BlockSize, QuantMode, QuantStore};

use super::scheme::{QuantScheme, QuantValue, ScaleDtype, SchemeSpec, check};
use super::{Absmax, Format, Grouped};
use crate::Error;

const VALUES: [QuantValue; 9] = {
    use QuantValue::*;
    [Q8F, Q8S, Q4F, Q4S, Q2F, Q2S, E4M3, E5M2, E2M1]
};

const SCALES: [ScaleDtype; 5] = {
    use ScaleDtype::*;
    [F32, F16, BF16, UE4M3, UE8M0]
};

fn lowercase(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_ascii_lowercase()
}

fn named<T: fmt::Debug + Copy>(all: &[T], name: &str) -> Option<T> {
    all.iter().copied().find(|candidate| lowercase(candidate) == name)
}

impl Format {
    pub(crate) fn valid_names() -> String {
        let names: Vec<_> = Self::GGUF.iter().map(Self::to_string).collect();
        let values = VALUES.map(|value| format!("{value:?}")).join(", ");
        format!(
            "{}, NF4, FP4, FP8, groups as in INT4:group=128, and Burn's schemes {values} with options as in Q4S:block=32:scale=f16",
            names.join(", ")
        )
    }
}

fn scheme_name(scheme: &QuantScheme) -> String {
    let mut name = format!("{:?}", scheme.value);
    if let Some(block) = scheme.block_size() {
        let lengths: Vec<_> =
            block.to_dim_vec(block.len().max(1)).iter().map(u8::to_string).collect();
        name += &format!(":block={}", lengths.join("x"));
    }
    // Burn tells a scheme that names no scale from one that names the default.
    let bare = QuantScheme::default()
        .with_value(scheme.value)
        .with_store(scheme.store)
        .with_mode(scheme.mode);
    if *scheme != bare {
        name += &format!(":scale={}", lowercase(scheme.scale_dtype()));
    }
    if let Some(global) = scheme.tensor_scale().filter(|_| SchemeSpec::of(scheme).two_level) {
        name += &format!(":global={}", lowercase(global));
    }
    match scheme.store {
        QuantStore::PackedU32(0) => {}
        QuantStore::PackedU32(axis) => name += &format!(":store=u32@{axis}"),
        QuantStore::PackedNative(axis) => name += &format!(":store=packed@{axis}"),
        QuantStore::Native => name += ":store=native",
    }
    if scheme.mode != QuantMode::Symmetric {
        name += &format!(":{}", lowercase(scheme.mode));
    }
    name
}

fn parse_scheme(name: &str) -> Option<QuantScheme> {
    let mut parts = name.split(':');
    let mut scheme = QuantScheme::default().with_value(named(&VALUES, parts.next()?)?);
    let (mut block, mut scale, mut global) = (None, None, None);
    for part in parts {
        match part.split_once('=')? {
            ("block", lengths) => {
                block = Some(
                    lengths.split('x').map(|len| len.parse().ok()).collect::<Option<Vec<u8>>>()?,
                )
            }
            ("scale", dtype) => scale = Some(named(&SCALES, dtype)?),
            ("global", dtype) => global = Some(named(&SCALES, dtype)?),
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

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheme(scheme) => f.pad(&scheme_name(scheme)),
            Self::Absmax(format) => format.fmt(f),
            Self::Grouped(format) => format.fmt(f),
            named => f.pad(&format!("{named:?}")),
        }
    }
}

impl FromStr for Format {
    type Err = Error;

    /// Ignores letter case and outer spaces, and reads a hyphen as an underscore.
    fn from_str(name: &str) -> Result<Self, Error> {
        let wanted = name.trim().to_ascii_lowercase().replace('-', "_");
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
                .ok_or_else(|| Error::UnknownFormat { name: name.to_owned() }),
        }
    }
}

impl serde::Serialize for Format {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> serde::Deserialize<'de> for Format {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
