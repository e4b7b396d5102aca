//! Variants that no fixture has, made from those that one has by their makers' rules.

use burn::prelude::*;
use burn::tensor::DType;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader};
use burn_quant::{Format, QExpertsConfig};
use serde_json::json;

use super::{Folder, LAYER, WEIGHT, floats};
use crate::support::{device, values};

fn edit_words(bytes: &mut [u8], edit: impl Fn(u32) -> u32) {
    bytes
        .as_chunks_mut()
        .0
        .iter_mut()
        .for_each(|word| *word = edit(u32::from_le_bytes(*word)).to_le_bytes());
}

#[test]
fn gptq_s_two_conventions_for_zero_points_give_the_same_weights() {
    for (kind, ones) in [("gptq-act-order", 0x1111_1111), ("gptq-8bit", 0x0101_0101)] {
        // A zero point of zero borrows from its neighbour in the first convention.
        let first = || Folder::of(kind).edit("qzeros", |all| all[0] = 0xff);
        let second =
            || first().edit("qzeros", |all| edit_words(all, |word| word.wrapping_add(ones)));
        for key in ["/checkpoint_format", "/format"] {
            assert_eq!(second().set(key, "gptq_v2").floats(), first().floats());
        }
        assert_ne!(second().floats(), first().floats());
    }
}

#[test]
fn symmetric_gptq_needs_no_zero_points_and_a_group_may_be_a_row() {
    let symmetric = || Folder::of("gptq").edit("qzeros", |all| all.fill(0x77));
    let file = symmetric().set("/sym", true).open().unwrap();
    assert_eq!(file.tensors()[0].stored.to_string(), "INT4:group=64");
    assert_eq!(values(floats(&file)), symmetric().floats());

    let one = burn::tensor::f16::ONE.to_le_bytes();
    let with_groups = |groups| {
        symmetric()
            .with("scales", &[groups, 128], Format::F16, &one)
            .with("qzeros", &[groups, 16], DType::I32, &[0x77])
            .without("g_idx")
    };
    assert_eq!(with_groups(1).set("/group_size", -1).floats(), with_groups(4).floats());
}

#[test]
fn a_config_is_found_wherever_tools_and_people_leave_it() {
    let (gptq, nvfp4) = (Folder::of("gptq"), Folder::of("modelopt-nvfp4"));
    let side = r#"{ "bits": 4, "group_size": 64, "desc_act": false }"#.to_owned();
    let whole = json!({ "quantization_config": gptq.config }).to_string();
    for (folder, files) in [
        (&gptq, vec![("quantize_config.json", side.clone())]),
        (
            &gptq,
            vec![
                ("config.json", r#"{ "quantization_config": { "quant_method": "GPTQ" } }"#.into()),
                ("quantize_config.json", side),
            ],
        ),
        (
            &gptq,
            vec![(
                "config.json",
                format!("\u{feff}{{ \"limit\": [0.0, Infinity],\r\n{}", &whole[1..]),
            )],
        ),
        (&gptq, vec![("config.json", format!(r#"{{ "text_config": {whole} }}"#))]),
        (
            &nvfp4,
            vec![
                ("config.json", "{}".into()),
                ("hf_quant_config.json", r#"{ "quantization": { "quant_algo": "NVFP4" } }"#.into()),
            ],
        ),
    ] {
        let scratch = folder.shards();
        files.iter().for_each(|(name, text)| drop(scratch.put(name, text)));
        for path in ["", "model.safetensors.index.json"] {
            assert_eq!(
                values(floats(&Checkpoint::open(scratch.path(path)).unwrap())),
                folder.floats()
            );
        }
    }
}

#[test]
fn a_layer_may_have_settings_of_its_own() {
    let mlx = Folder::of("mlx-affine-3bit")
        .set("/bits", 4)
        .set("/mode", "mxfp4")
        .set(&format!("/{LAYER}"), json!({ "bits": 3, "group_size": 64 }));
    assert_eq!(mlx.floats(), Folder::of("mlx-affine-3bit").floats());
    let gptq = Folder::of("gptq-8bit")
        .set("/bits", 4)
        .set("/dynamic", json!({ r"+:.*\.up_.*": { "bits": 8 } }));
    assert_eq!(gptq.floats(), Folder::of("gptq-8bit").floats());

    let group = |kind, format: &str, target: &str| {
        let group = Folder::of(kind).config["config_groups"]["group_0"]["weights"].clone();
        json!({ "targets": [target], "format": format, "weights": group })
    };
    for target in [LAYER, "re:.*up_proj$"] {
        let groups = json!({ "a": group("compressed-w8a8", "int-quantized", "Linear"), "b": group("compressed-w4a16", "pack-quantized", target) });
        let mixed = Folder::of("compressed-w4a16")
            .set("/format", "mixed-precision")
            .set("/config_groups", groups);
        assert_eq!(mixed.floats(), Folder::of("compressed-w4a16").floats());
    }
}

#[test]
fn fp8_has_a_scale_for_the_tensor_each_row_or_each_ragged_block() {
    let codes = || Folder {
        config: json!({ "quant_method": "fp8" }),
        ..Folder::of("fp8-blocks").without("weight_scale_inv")
    };
    let scaled = |part, shape: &[usize], scales: &[f32]| {
        codes().with(part, shape, Format::F32, bytemuck::cast_slice(scales))
    };
    let levels = scaled("weight_scale_inv", &[], &[1.0]).floats();
    let check = |folder: Folder, scale: &dyn Fn(usize, usize) -> f32| {
        let expected =
            levels.iter().enumerate().map(|(at, level)| level * scale(at / 256, at % 256));
        assert_eq!(folder.floats(), Vec::from_iter(expected));
        assert_eq!(folder.open().unwrap().tensors().len(), 1);
    };
    check(
        scaled("weight_scale", &[1], &[0.3]).with("input_scale", &[], Format::F32, &[0]),
        &|_, _| 0.3,
    );
    check(
        scaled("weight_scale", &[], &[0.3])
            .set("/quant_method", "modelopt")
            .set("/quant_algo", "FP8"),
        &|_, _| 0.3,
    );
    check(
        scaled("weight_scale", &[128, 1], &[1.0, 3.0]).set("/quant_method", "fbgemm_fp8"),
        &|row, _| [1.0, 3.0][row % 2],
    );
    let blocks = scaled("weight_scale_inv", &[2, 3], &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0])
        .set("/weight_block_size", json!([100, 96]));
    check(blocks, &|row, col| (row / 100 * 3 + col / 96 + 1) as f32);
    let exponents = codes()
        .with("weight_scale_inv", &[128, 8], DType::U8, &[126, 129])
        .set("/weight_block_size", json!([1, 32]));
    check(exponents, &|_, col| [0.5, 4.0][col / 32 % 2]);
}

#[test]
fn int8_takes_its_zero_points_off_first() {
    let symmetric = Folder::of("compressed-w8a8").with(
        "weight_scale",
        &[128, 1],
        Format::F32,
        &1f32.to_le_bytes(),
    );
    let expected = Vec::from_iter(
        symmetric.floats().iter().enumerate().map(|(at, code)| code - [-5.0, 9.0][at / 256 % 2]),
    );
    let moved = symmetric.with("weight_zero_point", &[128, 1], DType::I8, &[-5i8 as u8, 9]);
    assert_eq!(moved.set("/config_groups/group_0/weights/symmetric", false).floats(), expected);
}

#[test]
fn a_stack_of_experts_loads_packed() {
    for kind in ["mlx-affine-3bit", "mlx-mxfp4-4bit", "fp8-blocks", "modelopt-nvfp4"] {
        let mut stacked = Folder::of(kind);
        for (Entry { shape, .. }, _) in
            stacked.tensors.values_mut().filter(|one| one.0.shape.len() == 2)
        {
            *shape = vec![2, shape[0] / 2, shape[1]];
        }
        let (file, mut layer) =
            (stacked.open().unwrap(), QExpertsConfig::new(2, 256, 64).init(&device()));
        Loader::new()
            .rename(WEIGHT, "weight")
            .plan(&file, &layer)
            .unwrap()
            .load(&file, &mut layer)
            .unwrap();
        let weights = layer.experts().iter().map(|expert| expert.packed().unwrap().dequantize());
        assert_eq!(values(Tensor::cat(weights.collect(), 0)), Folder::of(kind).floats(), "{kind}");
    }
}
