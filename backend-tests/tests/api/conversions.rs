//! From file to file: what the programs that run the result need, and what is not ours to convert.

use burn::tensor::DType;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Stored, Value};
use burn_quant::{Format, Kept, Policy, Protection, QTensor, Report};

use crate::support::{Scratch, allocations, assert_refused, bare_layer, float, uneven};

/// With every protection off, so that only the runtime's needs keep a tensor float.
fn converted(source: &Checkpoint, name: &str, format: Format) -> (Checkpoint, Report) {
    let (scratch, mut policy) = (Scratch::new(), Policy::new(format));
    (policy.embeddings, policy.heads) = (Some(Protection::Off), Some(Protection::Off));
    let report = source.quantize_to(scratch.path(name), &policy, |_| {}).unwrap();
    (Checkpoint::open(scratch.path(name)).unwrap(), report)
}

fn quantized_names(file: &Checkpoint) -> Vec<&str> {
    let quantized = file.tensors().iter().filter(|entry| entry.stored != Format::F32.into());
    quantized.map(|entry| entry.name.as_str()).collect()
}

const LLAMA: &[(&str, &str)] = &[("general.architecture", "llama")];

#[test]
fn what_llama_cpp_adds_convolves_or_routes_by_stays_float() {
    let spared = [
        "token_types.weight",
        "position_embd.weight",
        "blk.0.ssm_conv1d.weight",
        "blk.0.ssm_a",
        "blk.0.time_mix_first.weight",
        "blk.0.time_mix_w1.weight",
        "blk.0.time_mix_lerp_fused.weight",
        "blk.0.ffn_gate_inp.weight",
        "blk.0.attn_q_norm.weight",
    ];
    let others = ["token_embd.weight", "blk.0.time_mix_key.weight", "blk.0.ssm_in.weight"];
    let mut tensors: Vec<_> =
        spared.iter().chain(&others).map(|name| float(name, [4, 64])).collect();
    tensors.push(float("blk.0.time_mix_lerp_x.weight", [1, 1, 64]));
    let (file, report) = converted(
        &Scratch::new().checkpoint_with("in.gguf", LLAMA, tensors),
        "out.gguf",
        Format::Q8_0,
    );
    assert_eq!(quantized_names(&file), others);
    assert_eq!((&report.layers[0].kept, report.warnings.len()), (&Some(Kept::Runtime), 0));
}

#[test]
fn a_file_that_llama_cpp_cannot_open_is_reported() {
    let warnings = |keys, len| {
        let source =
            Scratch::new().checkpoint_with("in.gguf", keys, vec![float(&"x".repeat(len), [2, 32])]);
        let report = converted(&source, "out.gguf", Format::Q8_0).1;
        assert!(report.to_string().contains(&"x".repeat(len)));
        report.warnings.concat()
    };
    assert_eq!(warnings(LLAMA, 63), "");
    assert!(warnings(LLAMA, 64).contains("llama.cpp cannot open"));
    assert!(warnings(LLAMA, 1 << 16).contains("longer than 63 bytes"));
    assert!(warnings(&[], 8).contains("general.architecture"));
}

#[test]
fn the_file_type_is_the_one_asked_for() {
    let scratch = Scratch::new();
    let tensors =
        vec![float("token_embd.weight", [500, 32]), float("blk.0.ffn_up.weight", [2, 32])];
    let mut policy = Policy::new(Format::Q4_0);
    policy.embeddings = Some(Protection::EightBits);
    scratch
        .checkpoint_with("in.gguf", LLAMA, tensors)
        .quantize_to(scratch.path("out.gguf"), &policy, |_| {})
        .unwrap();
    assert_eq!(
        Checkpoint::open(scratch.path("out.gguf")).unwrap().metadata()["general.file_type"],
        Value::U32(2)
    );
}

#[test]
fn the_metadata_of_safetensors_is_kept() {
    let scratch = Scratch::new();
    let source = scratch.checkpoint_with(
        "in.safetensors",
        &[("licence", "ours")],
        vec![float("up.weight", [2, 64])],
    );
    source.dequantize_to(scratch.path("float.safetensors"), |_| {}).unwrap();
    let float = Checkpoint::open(scratch.path("float.safetensors")).unwrap();
    for file in [
        float,
        converted(&source, "o.safetensors", Format::NF4).0,
        converted(&source, "o.gguf", Format::Q8_0).0,
    ] {
        assert_eq!(file.metadata()["licence"].as_str(), Some("ours"));
    }
}

#[test]
fn nf4_is_written_as_transformers_has_its_layers() {
    let nf4 = |tensors| {
        converted(
            &Scratch::new().checkpoint("in.safetensors", tensors),
            "o.safetensors",
            Format::NF4,
        )
        .0
    };
    let gpt2 = nf4(vec![
        float("h.0.attn.c_attn.weight", [64, 192]),
        float("h.0.attn.c_proj.weight", [64, 64]),
    ]);
    for (name, outputs) in [("h.0.attn.c_attn.weight", 192), ("h.0.attn.c_proj.weight", 64)] {
        let expected =
            QTensor::quantize(uneven([64, outputs], 3).transpose(), Format::NF4).unwrap();
        assert_eq!(
            (&gpt2.tensor(name).unwrap().shape[..], gpt2.read_bytes(name).unwrap()),
            (&[outputs, 64][..], expected.to_bytes())
        );
    }
    // Other models have linear layers of those names.
    let linear = nf4(vec![float("h.0.mlp.c_fc.weight", [256, 64])]);
    assert_eq!(linear.tensors()[0].shape, [256, 64]);

    let mixture = nf4(vec![
        float("layers.0.mlp.gate.weight", [4, 64]),
        float("layers.0.mlp.experts.0.up_proj.weight", [8, 64]),
        float("layers.0.mlp.experts.down_proj", [4, 8, 64]),
        float("layers.0.mlp.shared_expert.up_proj.weight", [8, 64]),
    ]);
    assert_eq!(quantized_names(&mixture), ["layers.0.mlp.shared_expert.up_proj.weight"]);
}

#[test]
fn other_tools_quantized_layers_are_refused_by_kind() {
    let zeros = |name: &str, shape: [usize; 2], stored: Stored| {
        let entry = Entry::new(format!("0.{name}"), shape.into(), stored);
        let bytes = vec![0; entry.bytes().unwrap()];
        (entry, bytes)
    };
    for (kind, codes, shape, stored, scales) in [
        ("GPTQ", "qweight", [8, 32], Stored::from(DType::I32), "scales"),
        ("AWQ", "qweight", [64, 4], DType::I32.into(), "scales"),
        ("MLX", "weight", [32, 8], DType::U32.into(), "scales"),
        ("compressed-tensors", "weight_packed", [32, 8], DType::I32.into(), "weight_scale"),
        ("FP8", "weight", [32, 64], Format::F8_E4M3.into(), "weight_scale_inv"),
        ("bitsandbytes int8", "weight", [32, 64], DType::I8.into(), "SCB"),
    ] {
        let scratch = Scratch::new();
        let file = scratch.checkpoint(
            "in.safetensors",
            vec![zeros(codes, shape, stored), zeros(scales, [1, 32], Format::F16.into())],
        );
        assert_refused(file.dequantize_to(scratch.path("o.safetensors"), |_| {}), &[kind, codes]);
        assert_refused(
            file.quantize_to(scratch.path("o.gguf"), &Policy::new(Format::Q8_0), |_| {}),
            &[kind],
        );
        assert_refused(file.read_floats(&format!("0.{codes}")), &[kind]);
        assert_refused(Loader::new().allow_partial().plan(&file, &[bare_layer(64, 32)]), &[kind]);
        assert_eq!(scratch.names(), ["in.safetensors"]);
    }
}

#[test]
fn a_large_tensor_is_copied_and_converted_in_chunks() {
    let scratch = Scratch::new();
    for shape in [vec![1 << 15, 1 << 8], vec![1 << 23]] {
        let tensor =
            (Entry::new("up.weight", shape, Format::F32), 0.5f32.to_le_bytes().repeat(1 << 23));
        let file = scratch.checkpoint("in.gguf", vec![tensor]);
        let peak = allocations(|| {
            file.dequantize_to(scratch.path("o.safetensors"), |_| {}).unwrap();
            for policy in [Policy::default(), Policy::new(Format::Q8_0)] {
                file.quantize_to(scratch.path("o.gguf"), &policy, |_| {}).unwrap();
            }
        });
        assert!(peak.bytes_max < 12 << 20, "{} bytes for a tensor of 32 MiB", peak.bytes_max);
    }
}
