//! MLX's affine integers, MXFP4, NVFP4 and MXFP8.

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Kind, Outcome, damaged};
use crate::Format;
use crate::checkpoint::file::assembly::{
    Assembly, Floats, Integers, Offsets, Packing, checked_bits,
};

pub const KIND: Kind = Kind {
    methods: &["mlx"],
    marks: &[(".weight", ".weight", Some("U32")), (".scales", ".weight", None)],
    read,
};

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    // A layer's own settings inherit nothing, not even the mode.
    let own = settings.object(parts.path());
    let settings = own.as_ref().unwrap_or(settings);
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
