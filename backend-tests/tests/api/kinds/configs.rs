//! Configs and companions as their makers' own loaders take them.

use burn::tensor::DType;
use serde_json::json;

use super::*;

/// The folder under a config's own text, since `Value` would sort its keys.
fn under(folder: &Folder, file: &str, text: &str) -> Vec<f32> {
    let scratch = folder.shards();
    scratch.put(file, text);
    values(floats(&Checkpoint::open(scratch.path("")).unwrap()))
}

#[test]
fn other_names_for_the_same_layout_give_the_same_values() {
    let (gptq, awq) = (|| Folder::of("gptq"), || Folder::of("awq"));
    let by_auto_round = |folder: Folder, layout| {
        folder.set("/quant_method", "auto-round").set("/packing_format", layout).set("/iters", 200)
    };
    let own_bits = json!({ LAYER: { "bits": 4, "data_type": "int" }, "lm_head": { "bits": 16, "data_type": "float" } });
    for folder in [
        gptq().set("/sym", true),
        by_auto_round(gptq(), "auto_round:auto_gptq")
            .set("/bits", 8)
            .set("/extra_config", own_bits),
        gptq().with("k_scale", &[], DType::F32, &[0]).with("kv_scale", &[], DType::F32, &[0]),
    ] {
        assert_eq!(folder.open().unwrap().tensors().len(), 1);
        assert_eq!(folder.floats(), gptq().floats());
    }
    assert_eq!(by_auto_round(awq(), "auto_round:auto_awq").floats(), awq().floats());
    let own = r#"{ "zero_point": true, "q_group_size": 64, "w_bit": 4, "version": "GEMM" }"#;
    assert_eq!(under(&awq(), "quant_config.json", own), awq().floats());
}

#[test]
fn a_single_group_needs_no_order() {
    let by_row = || {
        let folder = Folder::of("gptq").without("g_idx").set("/group_size", -1);
        folder.with("scales", &[1, 128], DType::F16, &[0, 0x3c]).with(
            "qzeros",
            &[1, 16],
            DType::I32,
            &[0x35],
        )
    };
    assert_eq!(by_row().set("/desc_act", true).floats(), by_row().floats());
}

#[test]
fn the_first_pattern_in_the_file_counts_and_may_look_around() {
    let gptq = Folder::of("gptq");
    for (first, second) in [
        (r"+:model\\.layers\\.0\\.", "+:.*"),
        ("+:model.layers.0.mlp.up_proj$", "+:model"),
        ("+:(?!.*down_proj).*mlp", "+:(?!.*gate).*"),
        ("+:m.*", "+:^model.layers"),
    ] {
        let rules = format!(
            r#""+:model.layers.0$": {{ "bits": 2 }}, "{first}": {{ "bits": 4 }}, "{second}": {{ "bits": 8 }}"#
        );
        let config = format!(r#"{{ "bits": 3, "group_size": 64, "dynamic": {{ {rules} }} }}"#);
        assert_eq!(under(&gptq, "quantize_config.json", &config), gptq.floats(), "{first}");
    }
}

#[test]
fn compressed_tensors_sorts_its_patterns_and_lets_a_later_group_take_a_target() {
    let plain = || Folder::of("compressed-w4a16");
    let group = |target: &str, bits| {
        let mut group = plain().config["config_groups"]["group_0"].clone();
        (group["targets"], group["weights"]["num_bits"]) = (json!([target]), json!(bits));
        group
    };
    for (first, second) in
        [("re:model.*", "re:(?!.*down).*"), ("Linear", "Linear"), ("re:.*", LAYER)]
    {
        let groups = json!({ "a": group(first, 8), "b": group(second, 4) });
        assert_eq!(plain().set("/config_groups", groups).floats(), plain().floats(), "{second}");
    }
}

#[test]
fn compressed_tensors_may_order_its_groups() {
    let with = |indices: [i32; 2]| {
        Folder::of("compressed-w4a16").with(
            "weight_g_idx",
            &[256],
            DType::I32,
            bytemuck::cast_slice(&indices),
        )
    };
    let plain = Folder::of("compressed-w4a16");
    let (decoded, scales) =
        (plain.floats(), bytemuck::pod_collect_to_vec::<_, f32>(&plain.tensors["weight_scale"].1));
    assert_eq!(with([-1, -1]).floats(), decoded);
    let ordered = with([1, 0]).set("/config_groups/group_0/weights/actorder", "group").floats();
    for (at, (&actual, plain)) in ordered.iter().zip(decoded).enumerate() {
        let [own, usual] = [1 - at % 2, at % 256 / 128].map(|group| scales[at / 256 * 2 + group]);
        assert_eq!(actual, (plain / usual).round() * own, "{at}");
    }
}

#[test]
fn modelopt_may_name_a_module_around_the_layer() {
    let layers = json!({ "model.layers": { "quant_algo": "FP8" }, "model.layers.0.mlp": { "quant_algo": "NVFP4" } });
    let mixed = Folder::of("modelopt-nvfp4")
        .set("/quant_algo", "MIXED_PRECISION")
        .set("/quantized_layers", layers);
    assert_eq!(mixed.floats(), Folder::of("modelopt-nvfp4").floats());
}

#[test]
fn stacked_experts_and_mistrals_layers_get_their_scales() {
    let modelopt =
        json!({ "quantization_config": { "quant_method": "modelopt", "quant_algo": "FP8" } });
    for (weight, shape, scale, config) in [
        ("experts.down_proj", vec![2, 4, 32], "experts.down_proj_weight_scale", modelopt),
        ("wq.weight", vec![4, 32], "wq.qscale_weight", json!({})),
    ] {
        let (scratch, len) = (Scratch::new(), shape.iter().product());
        let ones = (Entry::new(weight, shape, Format::F8_E4M3), vec![0x38; len]);
        let quarter = (Entry::new(scale, vec![], DType::F32), 0.25f32.to_le_bytes().to_vec());
        scratch.checkpoint("model.safetensors", vec![ones, quarter]);
        scratch.put("config.json", config.to_string());
        let read = Checkpoint::open(scratch.path("")).unwrap().read_floats(weight).unwrap();
        assert_eq!(Vec::from_iter(read.iter::<f32>()), vec![0.25; len], "{weight}");
    }
}

/// Memory that is asked for stands in for time, which a test cannot measure.
#[test]
fn a_rule_for_each_layer_costs_the_same_for_each() {
    let cost = |layers: usize| {
        let (scratch, mut tensors, mut rules) =
            (Scratch::new(), Vec::new(), serde_json::Map::new());
        for layer in 0..layers {
            rules.insert(format!(r"+:^layers\.{layer}\.up$"), json!({ "bits": 4 }));
            for (part, shape, dtype) in [
                ("qweight", [4, 8], DType::I32),
                ("qzeros", [1, 1], DType::I32),
                ("scales", [1, 8], DType::F16),
            ] {
                let entry = Entry::new(format!("layers.{layer}.up.{part}"), shape.into(), dtype);
                tensors.push((entry.clone(), vec![0; entry.bytes().unwrap()]));
            }
        }
        scratch.checkpoint("model.safetensors", tensors);
        scratch.put(
            "quantize_config.json",
            json!({ "bits": 8, "group_size": 32, "dynamic": rules }).to_string(),
        );
        let open =
            || assert_eq!(Checkpoint::open(scratch.path("")).unwrap().tensors().len(), layers);
        allocations(open).count_total
    };
    assert!(cost(400) < 5 * cost(100));
}
