//! AWQ's `gemm` layout.

use super::parts::{FLOATS, Parts};
use super::settings::Settings;
use super::{Kind, Outcome, Refusal};
use crate::checkpoint::file::assembly::{Assembly, Floats, Integers, Offsets, Packing, groups};

pub const KIND: Kind = Kind {
    methods: &["awq"],
    prepare: |settings| super::gptq::prepare(settings, &["desc_act", "pack_dtype", "zero_point"]),
    read,
    ..super::gptq::KIND
};

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    for key in ["version", "format", "checkpoint_format"] {
        settings.choice(key, &["gemm"])?;
    }
    if settings.optional::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
        return Err(Refusal::Unread("the layout of llm-awq".to_owned()));
    }
    settings.choice("data_type", &["int", "int_sym", "int_asym"])?;
    let (bits, group) = (settings.required("bits")?, settings.group()?);
    if bits != 4 {
        return Err(Refusal::Unread(format!("codes of {bits} bits")));
    }
    parts.refuse(".g_idx", "GPTQ's groups")?;
    let codes = parts.take(".qweight", &["I32"])?;
    let [inputs, words] = codes.matrix()?;
    let (outputs, groups) = (8 * words, groups(inputs, group));
    let scales = Floats::by_group(parts.take(".scales", FLOATS)?, outputs, groups)?;
    let zeros = parts.take(".qzeros", &["I32"])?.shaped(&[groups, words])?;
    let [codes, zeros] = [codes, zeros].map(|part| Integers(part, Packing::ShuffledRowsAcross));
    Assembly::integers(
        vec![outputs, inputs],
        (bits, group),
        codes,
        scales,
        Offsets::ZeroPoints(zeros),
    )
}
