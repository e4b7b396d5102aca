//! NVIDIA ModelOpt's NVFP4 and FP8.

use std::collections::HashMap;
use std::iter::successors;

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Config, Kind, Outcome, damaged};
use crate::Format;
use crate::checkpoint::file::assembly::{Assembly, Floats};

pub const KIND: Kind = Kind {
    methods: &["modelopt", "modelopt_fp4"],
    marks: &[
        (".weight", ".weight", Some("U8")),
        (".weight", ".weight", Some("F8_E4M3")),
        (".weight_scale", ".weight", None),
        // A stack of experts is a parameter of no layer.
        ("_proj", "_proj", Some("F8_E4M3")),
    ],
    prepare,
    read,
};

/// `config_groups` only says again what `quant_algo` does.
const KEYS: [&str; 5] =
    ["config_groups", "group_size", "pre_quant_scale", "quant_algo", "quantized_layers"];

/// Under `MIXED_PRECISION` a layer goes by its own path, or by that of the nearest module around it.
fn prepare(settings: &Settings) -> Outcome<Config> {
    settings.check_keys(&KEYS)?;
    let layers = settings.objects("quantized_layers").map(|(path, own)| (path.to_owned(), own));
    let layers: HashMap<_, _> = layers.collect();
    let usual = settings.without_layers().without(&["exclude_modules", "ignore"]);
    Ok(Box::new(move |path| {
        let mut around = successors(Some(path), |path| Some(path.rsplit_once('.')?.0));
        let own = around.find_map(|path| layers.get(path)).unwrap_or(&usual);
        own.check_keys(&KEYS).map(|()| own.clone())
    }))
}

const ALGORITHMS: [&str; 4] = ["nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token"];

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let algorithm = settings.choice("quant_algo", &ALGORITHMS)?;
    let algorithm = algorithm.ok_or_else(|| damaged("the config has no quant_algo".to_owned()))?;
    parts.refuse(".pre_quant_scale", "a scale for each input")?;
    if algorithm.starts_with("fp8") {
        let codes = parts.take("", &["F8_E4M3"])?;
        let shape = codes.unpacked_shape(8)?;
        let ending = if parts.has("_weight_scale") { "_weight_scale" } else { "_scale" };
        let scales = Floats::by_matrix_or_row(parts.take(ending, FLOATS)?, &shape)?;
        return Ok(Assembly::fp8(shape, None, codes, scales));
    }
    let (codes, scales) = (parts.take("", &["U8"])?, parts.take("_scale", &["F8_E4M3"])?);
    let shape = codes.unpacked_shape(4)?;
    let tensor_scales = parts.tensor_scales("_scale_2", &shape)?;
    Ok(Assembly { tensor_scales, ..Assembly::fp4(Format::NVFP4, shape, codes, scales)? })
}
