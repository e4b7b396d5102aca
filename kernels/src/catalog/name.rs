//! Formats as text.

use core::fmt;

use burn_std::quantization::{
    QuantMode, QuantScheme, QuantStore, QuantValue, ScaleDtype, global_scale_dtype,
};

use super::Format;

pub const SCHEME_VALUES: [QuantValue; 9] = {
    use QuantValue::*;
    [Q8F, Q8S, Q4F, Q4S, Q2F, Q2S, E4M3, E5M2, E2M1]
};

pub const SCHEME_SCALES: [ScaleDtype; 5] = {
    use ScaleDtype::*;
    [F32, F16, BF16, UE4M3, UE8M0]
};

fn lowercase(name: impl fmt::Debug) -> String {
    format!("{name:?}").to_ascii_lowercase()
}

impl Format {
    pub(crate) fn valid_names() -> String {
        let names: Vec<_> = Self::GGUF.iter().map(Self::to_string).collect();
        let values = SCHEME_VALUES.map(|value| format!("{value:?}")).join(", ");
        format!(
            "{}, rotated8, trellis2 to trellis6, NF4, FP4, FP8, groups as in INT4:group=128, and Burn's schemes {values} with options as in Q4S:block=32:scale=f16",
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
    if let Some(global) = scheme.tensor_scale().filter(|_| global_scale_dtype(scheme).is_some()) {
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

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scheme(scheme) => f.pad(&scheme_name(scheme)),
            Self::Absmax(format) => format.fmt(f),
            Self::Grouped(format) => format.fmt(f),
            Self::Rotated8 => f.pad("rotated8"),
            Self::Trellis(format) => format.fmt(f),
            named => f.pad(&format!("{named:?}")),
        }
    }
}

impl serde::Serialize for Format {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
