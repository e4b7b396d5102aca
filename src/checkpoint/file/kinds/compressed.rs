//! compressed-tensors, which llm-compressor writes and vLLM runs.

use super::parts::{FLOATS, Parts};
use super::settings::{Settings, matches};
use super::{Kind, Outcome, Refusal, damaged};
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

fn read(settings: &Settings, parts: &mut Parts<'_>) -> Outcome<Assembly> {
    if settings.object("transform_config").is_some() {
        return Err(Refusal::Unread("rotations (a transform_config)".to_owned()));
    }
    let is_dense = |own: &Settings| own.value("format").is_some_and(|format| format == "dense");
    for key in ["sparsity_config", "moe_sparsity_config"] {
        if let Some(own) = settings.object(key).filter(|own| !is_dense(own)) {
            let format =
                own.value("format").map_or(String::new(), |format| format!(" of {format}"));
            return Err(Refusal::Unread(format!("sparsity (a {key}{format})")));
        }
    }
    parts.refuse("_g_idx", "reordered groups")?;
    let (usual, scheme) =
        (settings.choice("format", &FORMATS)?, scheme_of(settings, parts.path())?);
    let format = scheme.choice("format", &FORMATS)?.or(usual).unwrap_or_default();
    let weights: Settings = scheme.required("weights")?;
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

/// The group of the config that is for a layer: by its path, else by a pattern, else by its class.
fn scheme_of(settings: &Settings, path: &str) -> Outcome<Settings> {
    let ignored: Vec<String> = settings.optional("ignore")?.unwrap_or_default();
    if ignored.iter().any(|name| name == path) {
        return Err(damaged("it is quantized, and the config's ignore names it".to_owned()));
    }
    let mut schemes = Vec::from_iter(settings.objects("config_groups").map(|(_, scheme)| scheme));
    schemes.retain(|scheme| scheme.value("weights").is_some());
    // A config may name layers as the model does, and not as the file does.
    if let [only] = &schemes[..] {
        return Ok(only.clone());
    }
    let (own_class, mut found) =
        (if path.contains("embed") { "Embedding" } else { "Linear" }, Vec::new());
    for scheme in schemes {
        for target in scheme.required::<Vec<String>>("targets")? {
            let rank = match target.strip_prefix("re:") {
                Some(pattern) => matches(pattern, path)?.then_some(1),
                None if target == path => Some(0),
                None => (target == own_class).then_some(2),
            };
            found.extend(rank.map(|rank| (rank, scheme.clone())));
        }
    }
    let best = found.into_iter().min_by_key(|&(rank, _)| rank).map(|(_, scheme)| scheme);
    best.ok_or_else(|| damaged("none of the config's config_groups is for it".to_owned()))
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
    Assembly::integers(shape, (bits, group), Integers(codes, Packing::Rows), scales, offsets)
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
