//! gpt-oss's MXFP4 experts, as transformers names them and as OpenAI does.

use super::parts::Parts;
use super::settings::Settings;
use super::{Kind, Outcome, uniform};
use crate::Format;
use crate::checkpoint::file::assembly::Assembly;

pub const KIND: Kind = Kind {
    // OpenAI's own folders have no quantization config.
    methods: &["mxfp4", ""],
    marks: &[
        ("_proj_blocks", "_proj", None),
        ("_proj_scales", "_proj", None),
        ("_weight.blocks", "_weight", None),
        ("_weight.scales", "_weight", None),
    ],
    prepare: |settings| uniform(settings, &[]),
    read,
};

fn read(_: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    // The float parameter of transformers has the inputs first, and that of OpenAI the outputs.
    let is_listed_turned = parts.path().ends_with("_proj");
    let [blocks, scales] =
        if is_listed_turned { ["_blocks", "_scales"] } else { [".blocks", ".scales"] };
    let codes = parts.take(blocks, &["U8"])?;
    let [experts, outputs, blocks, 16] = codes.entry.shape[..] else {
        return Err(codes.misfit("of shape [experts, outputs, inputs / 32, 16]"));
    };
    let (shape, scales) = (vec![experts, outputs, 32 * blocks], parts.take(scales, &["U8"])?);
    Ok(Assembly { is_listed_turned, ..Assembly::fp4(Format::MXFP4, shape, codes, scales)? })
}
