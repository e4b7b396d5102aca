//! What is not read, or does not fit together, is refused by name.

use burn::tensor::DType;
use burn_quant::Format;
use burn_quant::checkpoint::Checkpoint;
use serde_json::json;

use super::{Folder, KINDS, LAYER, WEIGHT, loader};
use crate::support::{assert_refused, bare_layer};

const WEIGHTS: &str = "/config_groups/group_0/weights";

#[test]
fn a_variant_that_is_not_read_is_listed_raw_and_cannot_be_used() {
    let (gptq, packed) = (|| Folder::of("gptq"), || Folder::of("compressed-w4a16"));
    for (folder, word) in [
        (gptq().set("/checkpoint_format", "marlin"), "marlin"),
        (gptq().set("/is_marlin_format", true), "marlin"),
        (gptq().set("/format", "gptq_p"), "gptq_p"),
        (gptq().set("/pack_dtype", "int16"), "int16"),
        (gptq().set("/bits", 5), "5 bits"),
        (Folder::of("awq").set("/version", "GEMV"), "GEMV"),
        (packed().set("/transform_config", json!({ "config_groups": { "R1": {} } })), "rotations"),
        (
            packed().set("/sparsity_config", json!({ "format": "sparse-24-bitmask" })),
            "sparse-24-bitmask",
        ),
        (packed().set("/format", "marlin-24"), "marlin-24"),
        (gptq().set("/rotation", "hadamard"), "rotation"),
        (gptq().set("/dynamic", json!({ ".*": { "adapter": { "name": "lora" } } })), "adapter"),
        (
            gptq().set("/quant_method", "auto-round").set("/packing_format", "auto_round:fake"),
            "fake",
        ),
        (
            packed().set(&format!("{WEIGHTS}/sub_block_structure"), json!([1, 4])),
            "sub_block_structure",
        ),
        (packed().with("smooth_scale", &[256], DType::F32, &[0]), "smooth_scale"),
        (Folder::of("modelopt-nvfp4").set("/quant_algo", "NVFP4_AWQ"), "NVFP4_AWQ"),
        (
            Folder::of("bitsandbytes-int8").edit("weight_format", |format| format[0] = 2),
            "weight_format 2",
        ),
        (Folder::of("mlx-affine-4bit").set("/mode", "ternary"), "ternary"),
        (Folder::of("awq").set("/quant_method", "fp8"), "AWQ"),
    ] {
        let file = folder.open().unwrap();
        assert_eq!(file.tensors().len(), folder.tensors.len(), "{word}");
        assert_refused(file.check_kinds(), &[LAYER, word]);
        assert_refused(loader().plan(&file, &bare_layer(256, 128)), &[LAYER, word]);
    }
}

#[test]
fn every_kind_refuses_a_setting_that_it_does_not_know_unless_that_is_off() {
    for (kind, ..) in KINDS {
        let file = Folder::of(kind).set("/spin", "left").open().unwrap();
        assert_refused(file.check_kinds(), &[LAYER, "spin"]);
        let off =
            Folder::of(kind).set("/spin", false).set("/modules_to_not_convert", json!(["head"]));
        assert_eq!(off.floats(), Folder::of(kind).floats(), "{kind}");
    }
}

#[test]
fn codes_beside_a_scale_of_any_name_are_not_read_without_it() {
    let folder = Folder::of("fp8-blocks").without("weight_scale_inv").with(
        "dequant_scale",
        &[],
        DType::F32,
        &[0],
    );
    let file = Checkpoint::open(folder.shards().path("")).unwrap();
    assert_refused(file.read_floats(WEIGHT), &[WEIGHT, "dequant_scale"]);
}

#[test]
fn a_part_that_is_missing_or_misshapen_is_named() {
    for (kind, ..) in KINDS {
        for (part, (entry, _)) in Folder::of(kind).tensors {
            let is_optional =
                part == "weight_format" || part == "g_idx" && kind != "gptq-act-order";
            let (lacking, name) = (Folder::of(kind).without(&part), &*entry.name);
            let has_codes = lacking.tensors.values().any(|(entry, _)| {
                entry.shape.len() > 1
                    && !entry.stored.to_string().ends_with("F16")
                    && entry.stored != Format::F32.into()
            });
            if has_codes && !is_optional {
                assert_refused(lacking.open(), &[name, "missing"]);
            }
            let longer = Vec::from_iter(
                entry.shape.iter().map(|len| len + 1).chain((entry.shape.is_empty()).then_some(2)),
            );
            assert_refused(
                Folder::of(kind).with(&part, &longer, entry.stored.clone(), &[0]).open(),
                &[WEIGHT, "should be"],
            );
            if has_codes || part.contains("scale") {
                assert_refused(
                    Folder::of(kind).with(&part, &entry.shape, DType::U16, &[0]).open(),
                    &[name, "U16"],
                );
            }
        }
    }
}

#[test]
fn a_config_that_contradicts_the_tensors_is_refused() {
    let packed = |key: &str, value: serde_json::Value| {
        Folder::of("compressed-w4a16-asym").set(&format!("{WEIGHTS}/{key}"), value)
    };
    for (folder, word) in [
        (Folder::of("gptq").set("/bits", 8), "should be"),
        (Folder::of("gptq").set("/bits", "four"), "bits"),
        (Folder::of("gptq").set("/group_size", 128), "scales"),
        (Folder::of("gptq").set("/group_size", 0), "group_size"),
        (Folder::of("gptq").edit("qzeros", |all| all.fill(0x88)).set("/sym", true), "sym"),
        (Folder::of("gptq").set("/format", "gptq_v2").set("/checkpoint_format", "gptq"), "gptq_v2"),
        (Folder::of("gptq").with("weight", &[128, 256], Format::F16, &[0]), "both"),
        (Folder::of("gptq-act-order").set("/desc_act", false), "desc_act"),
        (Folder::of("awq").set("/quant_method", "gptq").set("/zero_point", false), "should be"),
        (Folder::of("fp8-blocks").set("/weight_block_size", json!([128, 128])), "weight_scale_inv"),
        (Folder::of("mlx-affine-4bit").set("/bits", 8), "scales"),
        (Folder::of("mlx-mxfp4-4bit").set("/group_size", 16), "mxfp4"),
        (packed("symmetric", true.into()), "symmetric"),
        (packed("num_bits", 8.into()), "weight_packed"),
        (packed("type", "float".into()), "pack-quantized"),
        (Folder::of("compressed-w4a16").set("/ignore", json!([LAYER])), "ignore"),
    ] {
        assert_refused(folder.open(), &[WEIGHT, word]);
    }
}

#[test]
fn a_group_index_must_be_in_range_and_fill_its_group() {
    let with_first = |index: i32| {
        Folder::of("gptq-act-order").edit("g_idx", |all| {
            let index = if index == 0 { (i32::from(all[0]) + 1) % 4 } else { index };
            all[..4].copy_from_slice(&index.to_le_bytes());
        })
    };
    assert_refused(with_first(4).open(), &["g_idx", "index 4", "out of range"]);
    assert_refused(with_first(-1).open(), &["g_idx", "index -1"]);
    assert_refused(with_first(0).open(), &["g_idx", "more inputs"]);
}

#[test]
fn numbers_that_are_not_finite_are_refused() {
    for (kind, part, bytes) in [
        ("gptq", "scales", &[0x00, 0x7c][..]),
        ("fp8-blocks", "weight", &[0x7f]),
        ("modelopt-nvfp4", "weight_scale", &[0x7f]),
        ("mlx-nvfp4-4bit", "scales", &[0x88]),
        ("compressed-mxfp4a16", "weight_scale", &[0xff]),
    ] {
        let file = Folder::of(kind)
            .edit(part, |all| all[..bytes.len()].copy_from_slice(bytes))
            .open()
            .unwrap();
        assert_refused(file.read_floats(WEIGHT), &[WEIGHT, "row 0"]);
    }
    let zero = Folder::of("compressed-nvfp4a16").edit("weight_global_scale", |all| all.fill(0));
    assert_refused(zero.open(), &[WEIGHT, "weight_global_scale"]);
}

#[test]
fn a_damaged_config_is_named_and_a_sound_one_is_never_overwritten() {
    let (folder, scratch) = (Folder::of("awq"), Folder::of("awq").shards());
    assert_refused(Checkpoint::open(scratch.path("")).unwrap().check_kinds(), &["AWQ", "config"]);
    scratch.put("config.json", "{ \"quantization_config\": ");
    assert_refused(Checkpoint::open(scratch.path("")), &["config.json", "JSON"]);
    let config =
        scratch.put("config.json", json!({ "quantization_config": folder.config }).to_string());
    assert_refused(
        Checkpoint::open(scratch.path("")).unwrap().dequantize_to(config, |_| {}),
        &["would be lost"],
    );
}
