//! NVIDIA ModelOpt's NVFP4 and FP8.

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Kind, Outcome, damaged};
use crate::Format;
use crate::checkpoint::file::assembly::{Assembly, Floats};

pub const KIND: Kind = Kind {
    methods: &["modelopt", "modelopt_fp4"],
    marks: &[
        (".weight", ".weight", Some("U8")),
        (".weight", ".weight", Some("F8_E4M3")),
        (".weight_scale", ".weight", None),
    ],
    read,
};

const ALGORITHMS: [&str; 4] = ["nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"];

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let own = settings.objects("quantized_layers").find(|(path, _)| *path == parts.path());
    let algorithm =
        own.as_ref().map_or(settings, |(_, own)| own).choice("quant_algo", &ALGORITHMS)?;
    let algorithm = algorithm.ok_or_else(|| damaged("the config has no quant_algo".to_owned()))?;
    parts.refuse(".pre_quant_scale", "a scale for each input")?;
    if algorithm.starts_with("fp8") {
        let codes = parts.take("", &["F8_E4M3"])?;
        let shape = codes.unpacked_shape(8)?;
        let scales = Floats::by_matrix_or_row(parts.take("_scale", FLOATS)?, &shape)?;
        return Ok(Assembly::fp8(shape, None, codes, scales));
    }
    let (codes, scales) = (parts.take("", &["U8"])?, parts.take("_scale", &["F8_E4M3"])?);
    let shape = codes.unpacked_shape(4)?;
    let tensor_scales = parts.tensor_scales("_scale_2", &shape)?;
    Ok(Assembly { tensor_scales, ..Assembly::fp4(Format::NVFP4, shape, codes, scales)? })
}
