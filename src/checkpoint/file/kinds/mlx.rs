//! MLX's affine integers, MXFP4, NVFP4 and MXFP8.

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Config, Kind, Outcome, damaged};
use crate::Format;
use crate::checkpoint::file::assembly::{
    Assembly, Floats, Integers, Offsets, Packing, checked_bits,
};

pub const KIND: Kind = Kind {
    methods: &["mlx"],
    marks: &[(".weight", ".weight", Some("U32")), (".scales", ".weight", None)],
    prepare,
    read,
};

const KEYS: [&str; 3] = ["bits", "group_size", "mode"];

/// A layer's own settings inherit nothing, not even the mode.
fn prepare(settings: &Settings) -> Outcome<Config> {
    let (usual, all) = (settings.without_layers(), settings.clone());
    Ok(Box::new(move |path| {
        let own = all.object(path).unwrap_or_else(|| usual.clone());
        own.check_keys(&KEYS).map(|()| own)
    }))
}

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let mode = settings.choice("mode", &["affine", "mxfp4", "nvfp4", "mxfp8"])?;
    let (bits, group) = (checked_bits(settings.required("bits")?)?, settings.group()?);
    parts.refuse(".global_scale", "a scale for the whole tensor")?;
    let codes = parts.take("", &["U32"])?;
    let shape = codes.unpacked_shape(bits)?;
    match (mode.as_deref().unwrap_or("affine"), bits, group) {
        ("affine", ..) => {
            let scales = Floats::by_row(parts.take(".scales", FLOATS)?, &shape, group)?;
            let biases = parts.take(".biases", &[&scales.part.entry.stored.to_string()])?;
            let biases = Offsets::Biases(Floats::by_row(biases, &shape, group)?);
            Assembly::integers(shape, (bits, group), Integers(codes, Packing::Rows), scales, biases)
        }
        ("mxfp4", 4, Some(32)) => {
            Assembly::fp4(Format::MXFP4, shape, codes, parts.take(".scales", &["U8"])?)
        }
        ("nvfp4", 4, Some(16)) => {
            Assembly::fp4(Format::NVFP4, shape, codes, parts.take(".scales", &["U8"])?)
        }
        ("mxfp8", 8, Some(32)) => {
            let scales = Floats::by_row(parts.take(".scales", &["U8"])?, &shape, group)?;
            Ok(Assembly::fp8(shape, group, codes, scales))
        }
        (mode, ..) => {
            Err(damaged(format!("the config's bits and group_size are not those of {mode}")))
        }
    }
}
