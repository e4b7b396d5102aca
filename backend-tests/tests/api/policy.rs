//! Which layer gets which mode.

use burn::prelude::*;
use burn_quant::{
    Capabilities, Compute, DeviceClass, Format, Kept, Mode, Policy, Profile, QEmbedding,
    QEmbeddingConfig, QLinear, QuantizeModule, Report,
};

use crate::support::{Scratch, assert_refused, bare_layer, device, relative_error, uneven, values};

#[derive(Module, Debug)]
struct Net {
    embed: QEmbedding,
    vision_tower: Vec<QLinear>,
    blocks: Vec<QLinear>,
    pair: Vec<QLinear>,
    router: QLinear,
    tiny: QLinear,
    norm: nn::RmsNorm,
    lm_head: QLinear,
}

fn net() -> Net {
    let layers = |count| (0..count).map(|_| bare_layer(64, 32)).collect();
    Net {
        embed: QEmbeddingConfig::new(32, 64).init(&device()),
        vision_tower: layers(1),
        blocks: layers(4),
        pair: layers(2),
        router: bare_layer(64, 32).with_full_precision(),
        tiny: bare_layer(32, 2),
        norm: nn::RmsNormConfig::new(64).init(&device()),
        lm_head: bare_layer(64, 32),
    }
}

fn layer(weight: Tensor<2>) -> QLinear {
    nn::Linear { weight: burn::module::Param::from_tensor(weight.transpose()), bias: None }.into()
}

fn outcomes(report: &Report) -> Vec<String> {
    report
        .layers
        .iter()
        .map(|layer| {
            layer
                .kept
                .as_ref()
                .map_or_else(|| layer.format.unwrap().to_string(), |why| format!("{why:?}"))
        })
        .collect()
}

fn dry_run(text: &str) -> burn_quant::Result<Report> {
    text.parse::<Policy>()?.dry_run(&net())
}

#[test]
fn modes_parse_however_they_are_typed() {
    for (names, mode) in [
        (&["none", " OFF ", ""][..], Mode::None),
        (&["Auto"], Mode::Auto),
        (&["FP8"], Mode::Fp8),
        (&["fp8-dynamic", "FP8_Dynamic", "fp8dynamic"], Mode::Fp8Dynamic),
        (&["INT-8"], Mode::Int8),
        (&["NV_FP4"], Mode::Nvfp4),
        (&["iq4-xs", "IQ4XS"], Format::IQ4_XS.into()),
        (&["NF-4"], Format::NF4.into()),
        (&["Format:NVFP4"], Format::NVFP4.into()),
        (&["format:fp8"], Format::FP8.into()),
    ] {
        for name in names.iter().copied().chain([mode.to_string().as_str()]) {
            assert_eq!(name.parse(), Ok(mode));
        }
    }
    assert_refused("int9".parse::<Mode>(), &["int9", "fp8_dynamic", "auto", "Q4_K"]);
    assert_refused(dry_run("mode = 'iq2_xs'"), &["IQ2_XS", "not encoded"]);
}

#[test]
fn a_name_gives_the_same_weights_as_a_mode_and_as_a_format() {
    // Real layers are this small, and need NVFP4's scale for the whole tensor.
    let weight = uneven([16, 128], 1) * 1e-3;
    for name in ["int8", "INT8", "fp8", "nvfp4", "NV-FP4", "q4k", "nf4", "int4", "int8:group=row"] {
        let [mut by_mode, mut by_format] = [(); 2].map(|()| layer(weight.clone()));
        Policy::new(name.parse::<Mode>().unwrap()).apply(&mut by_mode).unwrap();
        by_format.quantize(name.parse().unwrap()).unwrap();
        assert_eq!(by_mode.format(), name.parse().ok(), "{name}");
        assert_eq!(values(by_mode.float_weight()), values(by_format.float_weight()), "{name}");
        assert!(
            relative_error(by_mode.float_weight().transpose(), weight.clone()) < 0.03,
            "{name}"
        );
    }
}

#[test]
fn each_mode_computes_as_it_says() {
    // Rows of very different size, one of them zero.
    let sizes = Tensor::<1>::from_data([1.0, 0.0, 1e-6, 30.0], &device()).unsqueeze_dim(1);
    let (weight, input) = (uneven([4, 96], 1) * sizes.clone(), uneven([4, 96], 2) * sizes);
    let e4m3_by_row = |rows: Tensor<2>| {
        let scale = (rows.clone().abs().max_dim(1) / 448.0).clamp_min(1e-30);
        let levels = values(rows / scale.clone()).into_iter().map(|x| {
            let step = x.abs().log2().floor().max(-6.0).exp2() / 8.0;
            (x / step).round_ties_even() * step
        });
        Tensor::from_data(TensorData::new(levels.collect(), [4, 96]), &device()) * scale
    };
    let int8_by_step = |rows: Tensor<2>| {
        let steps = rows.reshape([12, 32]);
        let scale = (steps.clone().abs().max_dim(1) / 127.0).clamp_min(1e-30);
        ((steps / scale.clone()).round() * scale).reshape([4, 96])
    };
    for (mode, seen, bits) in [
        (Mode::Fp8, input.clone(), 8.0),
        (Mode::Fp8Dynamic, e4m3_by_row(input.clone()), 8.0),
        (Mode::Int8, int8_by_step(input.clone()), 8.5),
        (Mode::Nvfp4, input.clone(), 4.5),
    ] {
        let mut layer = layer(weight.clone()).with_compute(if mode == Mode::Int8 {
            Compute::Exact
        } else {
            Compute::Int8
        });
        Policy::new(mode).apply(&mut layer).unwrap();
        assert_eq!(layer.format().unwrap().bits_per_weight(), bits);
        let (actual, expected) = (layer.forward(input.clone()), seen.matmul(layer.float_weight()));
        for (row, (actual, expected)) in actual.iter_dim(0).zip(expected.iter_dim(0)).enumerate() {
            assert_eq!(values(actual.clone())[1], 0.0);
            assert!(
                if row == 1 {
                    values(actual) == [0.0; 4]
                } else {
                    relative_error(actual, expected) < 1e-11
                },
                "{mode}, row {row}"
            );
        }
        if bits == 8.0 {
            assert_eq!(
                values(layer.float_weight().transpose()),
                values(e4m3_by_row(weight.clone()))
            );
        }
    }
}

#[test]
fn layers_are_decided_in_the_stated_order() {
    let base = "mode = 'q4_0'\nkeep_first = 1\nkeep_last = 1\nmin_weights = 100\n";
    assert_eq!(
        outcomes(&dry_run(base).unwrap()),
        [
            "Embedding",
            "Vision",
            "Schedule",
            "Q4_0",
            "Q4_0",
            "Schedule",
            "Q4_0",
            "Q4_0",
            "Marked",
            "Small",
            "Head"
        ]
    );
    let rules = r"embeddings = '8bit'
heads = 'off'
rules = [{ pattern = 'blocks\.1', mode = 'none' }, { pattern = 'blocks\.[01]|router|vision', mode = 'Q5_1' }]";
    let report = dry_run(&format!("{base}{rules}")).unwrap();
    assert_eq!(
        outcomes(&report),
        [
            "Q8_0",
            "Q5_1",
            "Q5_1",
            r#"Rule("blocks\\.1")"#,
            "Q4_0",
            "Schedule",
            "Q4_0",
            "Q4_0",
            "Q5_1",
            "Small",
            "Q4_0"
        ]
    );
    assert_refused(
        Policy::new(Format::Q4_0).with_rule("blocsk", Mode::None).dry_run(&net()),
        &["blocsk", "matches nothing"],
    );
}

#[test]
fn a_dry_run_changes_nothing_and_foretells_the_report() {
    let (mut net, policy) = (net(), Policy::new(Mode::Auto));
    let planned = policy.dry_run(&net).unwrap();
    assert_eq!(net.blocks[0].format(), None);
    let float = net.blocks[0].float_weight();
    let mut report = policy.apply(&mut net).unwrap();
    let block = &report.layers[2];
    assert_eq!(
        (block.format, block.compute, block.bytes_before, block.bytes_after),
        (
            Some(Format::Q8_0),
            Some(Compute::Int8),
            8192,
            net.blocks[0].packed().unwrap().size_in_bytes()
        )
    );
    assert!(
        (block.error.unwrap() / relative_error(net.blocks[0].float_weight(), float) - 1.0).abs()
            < 1e-5
    );
    assert!(report.to_string().contains("kept: output head"));
    let json: serde_json::Value = serde_json::from_str(&report.to_json()).unwrap();
    assert_eq!([&json["layers"][0]["kept"], &json["layers"][2]["format"]], ["embedding", "Q8_0"]);
    report.layers.iter_mut().for_each(|layer| layer.error = None);
    assert_eq!(report, planned);
}

#[test]
fn every_class_of_device_has_its_ladder() {
    use Mode::{Fp8, Fp8Dynamic, Int8};
    let ladder = |name, fp8| Capabilities::new(DeviceClass::of_card(name), fp8).ladder();
    assert_eq!(ladder("NVIDIA H100 80GB HBM3", true), [Fp8Dynamic, Int8, Fp8]);
    assert_eq!(ladder("AMD Instinct MI300X", true), [Fp8Dynamic, Int8, Fp8]);
    assert_eq!(ladder("NVIDIA A100-SXM4-40GB", false), [Int8, Fp8]);
    assert_eq!(ladder("NVIDIA GeForce RTX 4090", true), [Int8, Fp8Dynamic, Fp8]);
    for card in ["NVIDIA L20", "NVIDIA A10G", "NVIDIA B100", "NVIDIA GB300"] {
        assert_eq!(DeviceClass::of_card(card), DeviceClass::of_card("NVIDIA H100"), "{card}");
    }
    assert_eq!(Capabilities::of(&device()), Capabilities::new(DeviceClass::Cpu, false));
    assert_eq!(Capabilities::of(&device()).ladder(), [Int8, Fp8]);
}

#[test]
fn a_profile_schedules_redirects_and_denies() {
    let block = |mode: &str, profile: &str| {
        dry_run(&format!("mode = '{mode}'\n[profile]\nname = 'wan'\n{profile}"))
            .map(|mut report| report.layers.remove(3))
    };
    let needs = "int8_needs_schedule = true\n";
    let fallen = block("int8", needs).unwrap();
    assert!(fallen.format == Some(Format::FP8) && fallen.fallbacks[0].contains("fp8"));
    assert_eq!(
        block("int8", &format!("{needs}keep_first = 1")).unwrap().format,
        Some(Format::Q8_0)
    );
    assert_eq!(block("int8", "keep_first = 2").unwrap().kept, Some(Kept::Schedule));
    assert_eq!(block("auto", "auto_stays_float = true").unwrap().format, None);
    assert_eq!(block("int8", "auto_stays_float = true").unwrap().format, Some(Format::Q8_0));
    assert_refused(block("fp8", "deny = ['FP8']"), &["wan", "denies fp8"]);
    assert_refused(
        block("int8", &format!("{needs}deny = ['fp8']")),
        &["falls back to fp8", "denies fp8"],
    );
    assert_eq!(block("auto", "deny = ['int8']").unwrap().format, Some(Format::FP8));
    let stuck = block("auto", &format!("{needs}deny = ['fp8']")).unwrap();
    assert!(stuck.format.is_none() && !stuck.fallbacks.is_empty());
}

#[test]
fn files_load_as_people_save_them() {
    let (scratch, expected) =
        (Scratch::new(), Policy::new(Mode::Fp8Dynamic).with_rule("up", Format::Q4_K));
    let toml = "\u{feff}mode = \"FP8-Dynamic\"\r\n\r\n[[rules]]\r\npattern = \"up\"\r\nmode = \" q4_K\"\r\n";
    let json = "\u{feff} {\"mode\": \"fp8_DYNAMIC\",\r\n \"rules\": [{\"pattern\": \"up\", \"mode\": \"Q4_K\"}]}";
    for bytes in
        [toml.into(), json.into(), Vec::from_iter(toml.encode_utf16().flat_map(u16::to_le_bytes))]
    {
        assert_eq!(Policy::from_file(scratch.put("policy", bytes)).unwrap(), expected);
    }
    assert_refused(Policy::from_file(scratch.put("none.toml", "\n")), &["none.toml", "empty"]);
    assert_refused(
        Policy::from_file(scratch.put("p.toml", "mode = 'int8'\nkeep_frist = 1")),
        &["p.toml", "keep_frist", "line 2"],
    );
    assert_refused(
        Profile::from_file(scratch.put("p.json", "{\n\n\"denied\": []}")),
        &["p.json", "denied", "line 3"],
    );
    assert_refused(dry_run("mode = 'int8'\nbits = 5"), &["both"]);
}

#[test]
fn several_modules_are_quantized_together_or_not_at_all() {
    let (mut text, mut image) = (net(), layer(uneven([4, 64], 3).slice_fill(s![2, 7], f32::NAN)));
    let policy = Policy::new(Format::Q4_0).with_rule("^image$", Format::Q8_0);
    assert_refused(
        policy.apply_all(&mut [("text", &mut text), ("image", &mut image)]),
        &["\"image\"", "NaN"],
    );
    assert_eq!(text.blocks[0].format(), None);
    image = layer(uneven([4, 64], 3));
    policy.apply_all(&mut [("text", &mut text), ("image", &mut image)]).unwrap();
    assert_eq!([text.blocks[0].format(), image.format()], [Some(Format::Q4_0), Some(Format::Q8_0)]);
}

#[test]
fn a_budget_is_kept_and_goes_where_it_removes_most_error() {
    // Ternary weights lose nothing at few bits.
    let ternary = || layer((uneven([32, 256], 4) * 20.0).round().clamp(-1.0, 1.0));
    let layers =
        vec![ternary(), layer(uneven([32, 256], 5)), ternary(), layer(uneven([32, 256], 6))];
    let mut last = f64::INFINITY;
    for bits in [2.7, 3.5, 4.4, 5.5] {
        let report = Policy::with_budget(bits).apply(&mut layers.clone()).unwrap();
        let error = report.layers.iter().map(|layer| layer.error.unwrap()).sum();
        assert!(report.bits_per_weight() <= bits && error < last, "{report}");
        assert!(
            bits < 3.0 || report.layers[1].bytes_after > report.layers[0].bytes_after,
            "{report}"
        );
        last = error;
    }
    assert_refused(Policy::with_budget(2.0).dry_run(&layers), &["too small", "2.63"]);
    assert_refused(Policy::with_budget(f64::NAN).dry_run(&layers), &["NaN"]);
}
