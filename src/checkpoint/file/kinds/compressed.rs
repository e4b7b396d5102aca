//! compressed-tensors, which llm-compressor writes and vLLM runs.

use std::collections::{BTreeMap, HashSet};

use ciborium::Value;

use super::gptq::order;
use super::parts::{FLOATS, Parts};
use super::rules::{Rules, Target};
use super::settings::Settings;
use super::{Config, Kind, Outcome, Refusal, damaged};
use crate::Format;
use crate::checkpoint::file::assembly::Part;
use crate::checkpoint::file::assembly::{
    Assembly, Floats, Integers, Offsets, Packing, checked_bits, groups,
};

pub const KIND: Kind = Kind {
    methods: &["compressed-tensors", "compressed_tensors"],
    marks: &[
        (".weight_packed", ".weight", None),
        (".weight_scale", ".weight", None),
        (".weight", ".weight", Some("I8")),
        (".weight", ".weight", Some("F8_E4M3")),
    ],
    prepare,
    read,
};

const FORMATS: [&str; 8] = [
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "mixed-precision",
];

const KEYS: [&str; 6] = [
    "config_groups",
    "format",
    "moe_sparsity_config",
    "sparsity_config",
    "transform_config",
    "version",
];

const WEIGHT_KEYS: [&str; 7] =
    ["actorder", "block_structure", "group_size", "num_bits", "strategy", "symmetric", "type"];

fn check(settings: &Settings) -> Outcome<()> {
    if settings.object("transform_config").is_some() {
        return Err(Refusal::Unread("rotations (a transform_config)".to_owned()));
    }
    let is_dense = |own: &Settings| own.value("format").and_then(Value::as_text) == Some("dense");
    for key in ["sparsity_config", "moe_sparsity_config"] {
        if let Some(own) = settings.object(key).filter(|own| !is_dense(own)) {
            let format = own
                .value("format")
                .and_then(Value::as_text)
                .map_or(String::new(), |format| format!(" of {format:?}"));
            return Err(Refusal::Unread(format!("sparsity (a {key}{format})")));
        }
    }
    settings.check_keys(&KEYS)
}

/// `scheme` is the layer's group of the config.
fn read(scheme: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let format = scheme.choice("format", &FORMATS)?.unwrap_or_default();
    let weights: Settings = scheme.required("weights")?;
    scheme.check_keys(&["format", "weights"])?;
    weights.check_keys(&WEIGHT_KEYS)?;
    let bits: usize = weights.required("num_bits")?;
    let is_float = weights.choice("type", &["int", "float"])?.is_some_and(|name| name == "float");
    match (&*format, is_float, bits) {
        ("pack-quantized", false, _) => packed(&weights, parts, checked_bits(bits)?),
        ("int-quantized" | "naive-quantized", false, _) => in_bytes(&weights, parts),
        ("float-quantized" | "naive-quantized" | "mxfp8-quantized", true, 8) => {
            let codes = parts.take("", &["F8_E4M3"])?;
            let shape = codes.unpacked_shape(8)?;
            let (scales, group) =
                scales(&weights, parts.take("_scale", &["F32", "BF16", "F16", "U8"])?, &shape)?;
            Ok(Assembly::fp8(shape, group, codes, scales))
        }
        ("nvfp4-pack-quantized", true, 4) if weights.group()? == Some(16) => {
            let (codes, scales) =
                (parts.take("_packed", &["U8"])?, parts.take("_scale", &["F8_E4M3"])?);
            let shape = codes.unpacked_shape(4)?;
            let divisors = parts.tensor_scales("_global_scale", &shape)?;
            if !divisors.iter().all(|divisor| divisor.is_normal()) {
                return Err(damaged("its weight_global_scale is zero, and divides".to_owned()));
            }
            let tensor_scales = divisors.into_iter().map(f32::recip).collect();
            Ok(Assembly { tensor_scales, ..Assembly::fp4(Format::NVFP4, shape, codes, scales)? })
        }
        ("mxfp4-pack-quantized", true, 4) if weights.group()? == Some(32) => {
            let (codes, scales) = (parts.take("_packed", &["U8"])?, parts.take("_scale", &["U8"])?);
            Assembly::fp4(Format::MXFP4, codes.unpacked_shape(4)?, codes, scales)
        }
        _ => Err(damaged(format!(
            "the config's format {format:?} does not fit the type, num_bits and group_size of its weights"
        ))),
    }
}

/// A layer's group is found by its path, else by the first pattern in alphabetical order, else by its class.
/// Of two groups with one target, the later counts.
fn prepare(settings: &Settings) -> Outcome<Config> {
    check(settings)?;
    settings.choice("format", &FORMATS)?;
    let ignored: HashSet<String> = settings.optional("ignore")?.unwrap_or_default();
    let usual = settings.only("format");
    let (mut schemes, mut targets) = (Vec::new(), BTreeMap::new());
    for (_, scheme) in settings.objects("config_groups") {
        if scheme.value("weights").is_some() {
            for target in scheme.optional::<Vec<String>>("targets")?.unwrap_or_default() {
                targets.insert((target.starts_with("re:"), target), schemes.len());
            }
            schemes.push(usual.clone().overridden_by(scheme.without(&["targets"])));
        }
    }
    // With one group no target matters, since a config may name layers as the model does and not as the file does.
    let rules = targets.iter().filter(|_| schemes.len() > 1).map(|((_, target), &scheme)| {
        (target.strip_prefix("re:").map_or(Target::Path(target), Target::Pattern), scheme)
    });
    let rules = Rules::new(rules)?;
    Ok(Box::new(move |path| {
        if ignored.contains(path) {
            return Err(damaged("it is quantized, and the config's ignore names it".to_owned()));
        }
        let class = if path.contains("embed") { "Embedding" } else { "Linear" };
        let found = rules.first(path)?.or_else(|| targets.get(&(false, class.to_owned())));
        let scheme = found.copied().or((schemes.len() == 1).then_some(0));
        let none = || damaged("none of the config's config_groups is for it".to_owned());
        Ok(schemes[scheme.ok_or_else(none)?].clone())
    }))
}

/// The scales, and the inputs that share one.
fn scales(weights: &Settings, part: Part, shape: &[usize]) -> Outcome<(Floats, Option<usize>)> {
    let strategy = weights.choice("strategy", &["tensor", "channel", "group", "block"])?;
    let (rows, group) = match strategy.as_deref() {
        Some("channel") => (1, None),
        Some("block") => match weights.required::<[usize; 2]>("block_structure")? {
            [rows, cols] if rows > 0 && cols > 1 => (rows, Some(cols)),
            block => return Err(damaged(format!("the config's block_structure is {block:?}"))),
        },
        Some("group") => (1, weights.group()?),
        None if weights.value("group_size").is_some() => (1, weights.group()?),
        _ => (shape[shape.len() - 2], None),
    };
    Ok((Floats::by_block(part, shape, rows, group)?, group))
}

fn is_symmetric(weights: &Settings) -> Outcome<bool> {
    Ok(weights.optional("symmetric")?.unwrap_or(true))
}

/// Early files keep the zero points of a symmetric layer, which are all zero.
fn without_zero_points(parts: &mut Parts<'_>) -> Outcome<Offsets> {
    if parts.has("_zero_point") {
        let zeros = parts.take("_zero_point", &["I8", "I32"])?;
        if zeros.bytes(parts.checkpoint)?.iter().any(|&byte| byte != 0) {
            return Err(zeros.misfit("absent, since the config's symmetric is true"));
        }
    }
    Ok(Offsets::None)
}

fn packed(weights: &Settings, parts: &mut Parts<'_>, bits: usize) -> Outcome<Assembly> {
    let codes = parts.take("_packed", &["I32"])?;
    let stated = parts.take("_shape", &["I64", "I32"])?.shaped(&[2])?;
    let bytes = stated.bytes(parts.checkpoint)?;
    let length = |bytes: &[u8]| bytes.iter().rev().fold(0, |len, &byte| len << 8 | u64::from(byte));
    let lengths = bytes.chunks(bytes.len() / 2).map(length);
    let shape = Vec::from_iter(lengths.map(|len| usize::try_from(len).unwrap_or(usize::MAX)));
    let codes = codes.shaped(&[shape[0], shape[1].saturating_mul(bits).div_ceil(32)])?;
    let (scales, group) = scales(weights, parts.take("_scale", FLOATS)?, &shape)?;
    let offsets = match is_symmetric(weights)? {
        true => without_zero_points(parts)?,
        false if scales.rows > 1 => {
            return Err(Refusal::Unread("zero points that rows share".to_owned()));
        }
        false => {
            let shape = [(shape[0] * bits).div_ceil(32), groups(shape[1], group)];
            let zeros = parts.take("_zero_point", &["I32"])?.shaped(&shape)?;
            Offsets::ZeroPoints(Integers(zeros, Packing::ColumnsAcross))
        }
    };
    let order = order(None, parts, "_g_idx", shape[1], group.unwrap_or(shape[1]))?;
    let codes = Integers(codes, Packing::Rows);
    Ok(Assembly::integers(shape, (bits, group), codes, scales, offsets)?.with_order(order))
}

/// Codes of any width, a signed byte each.
fn in_bytes(weights: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    let codes = parts.take("", &["I8"])?;
    let shape = codes.unpacked_shape(8)?;
    let (scales, group) = scales(weights, parts.take("_scale", FLOATS)?, &shape)?;
    let offsets = match is_symmetric(weights)? {
        true => without_zero_points(parts)?,
        false if scales.rows > 1 => {
            return Err(Refusal::Unread("zero points that rows share".to_owned()));
        }
        false => {
            let zeros = parts.take("_zero_point", &["I8"])?.shaped(&scales.part.entry.shape)?;
            Offsets::ZeroPoints(Integers(zeros, Packing::SignedRows))
        }
    };
    Assembly::integers(shape, (8, group), Integers(codes, Packing::SignedRows), scales, offsets)
}
