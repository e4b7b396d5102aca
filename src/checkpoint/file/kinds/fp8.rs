//! FP8 with a scale for the tensor, each row or each block, as transformers, vLLM and fbgemm have it.

use super::parts::Parts;
use super::settings::Settings;
use super::{Kind, Outcome, damaged, uniform};
use crate::Format;
use crate::checkpoint::file::assembly::{Assembly, Floats};

pub const KIND: Kind = Kind {
    methods: &["fp8", "fbgemm_fp8", "mxfp8"],
    marks: &[
        ("", "", Some("F8_E4M3")),
        ("_scale_inv", "", None),
        (".weight_scale", ".weight", None),
    ],
    prepare: |settings| {
        uniform(settings, &["fmt", "format", "scale_fmt", "weight_block_size", "weight_per_tensor"])
    },
    read,
};

/// Mistral's own folders have no quantization config, and their names leave no doubt.
pub const MISTRAL: Kind =
    Kind { methods: &[""], marks: &[(".qscale_weight", ".weight", None)], ..KIND };

/// The last two hold an exponent.
const SCALES: &[&str] = &["F32", "BF16", "F16", "F8_E8M0", "U8"];

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let codes = parts.take("", &["F8_E4M3", "I8"])?;
    // In spite of its name, an inverse scale multiplies too.
    let ending = ["_scale", ".scale", ".qscale_weight", "_weight_scale"]
        .into_iter()
        .find(|ending| parts.has(ending));
    let ending = ending.filter(|_| !parts.has("_scale_inv")).unwrap_or("_scale_inv");
    if codes.is("I8") {
        let shape = codes.unpacked_shape(4)?;
        return Assembly::fp4(Format::MXFP4, shape, codes, parts.take(ending, &SCALES[3..])?);
    }
    let (shape, scales) = (codes.unpacked_shape(8)?, parts.take(ending, SCALES)?);
    let usual = (settings.method() == "mxfp8").then_some([1, 32]);
    let (scales, group) = match settings.optional("weight_block_size")?.or(usual) {
        Some([rows, cols]) if rows > 0 && cols > 1 => {
            (Floats::by_block(scales, &shape, rows, Some(cols))?, Some(cols))
        }
        Some(block) => return Err(damaged(format!("the config's weight_block_size is {block:?}"))),
        None => (Floats::by_matrix_or_row(scales, &shape)?, None),
    };
    Ok(Assembly::fp8(shape, group, codes, scales))
}
