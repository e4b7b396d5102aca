//! Planned, verified, all-or-nothing loading.

use burn::prelude::*;
use burn::store::{ModuleSnapshot, SafetensorsStore};
use burn::tensor::DType;
use burn_quant::checkpoint::{Checkpoint, Entry, Limits, Loader, Receipt, Transform};
use burn_quant::{Error, Format, Policy, QEmbedding, QEmbeddingConfig, QLinear, QLinearConfig};

use crate::support::{
    Model, Scratch, assert_refused, bare_layer, bits, device, fixture, open, stored, uneven, values,
};

#[derive(Module, Debug)]
struct Net {
    table: QEmbedding,
    norm: nn::LayerNorm,
    up: QLinear,
    stock: nn::Linear,
    head: QLinear,
}

fn net() -> Net {
    let device = &device();
    Net {
        table: QEmbeddingConfig::new(50, 64).init(device),
        norm: nn::LayerNormConfig::new(64).init(device),
        up: QLinearConfig::new(64, 40).init(device),
        stock: nn::LinearConfig::new(32, 5).with_bias(false).init(device),
        head: bare_layer(64, 50),
    }
}

fn tensors(seed: u64) -> Vec<(Entry, Vec<u8>)> {
    vec![
        stored("embd.weight", uneven([50, 64], seed), Format::Q8_0),
        stored("norm.weight", uneven([64], 2), Format::BF16),
        stored("norm.bias", uneven([64], 3), Format::F32),
        stored("up.weight", uneven([40, 64], 4), Format::F16),
        stored("up.bias", uneven([40], 5), Format::F32),
        stored("stock.weight", uneven([5, 32], 6), Format::Q4_0),
        stored("vision.patch.weight", uneven([4, 32], 7), Format::F32),
        stored("extra", uneven([3], 8), Format::F32),
    ]
}

fn loader() -> Loader {
    Loader::new()
        .rename("^embd", "table")
        .skip("^vision", "text only")
        .tie("head.weight", "table.weight")
}

fn is_untouched(net: &Net) -> bool {
    net.table.format().is_none() && !net.norm.gamma.is_initialized()
}

#[test]
fn the_plan_lists_what_the_load_then_does() {
    let (file, mut net) = (Scratch::new().checkpoint("m.gguf", tensors(1)), net());
    let plan = loader().plan(&file, &net).unwrap();
    let outputs = plan.sources().iter().flat_map(|source| &source.outputs);
    let listed: Vec<_> = outputs
        .map(|output| {
            format!("{} {:?} {} {}", output.name, output.shape, output.stored, output.bytes)
        })
        .collect();
    assert_eq!(
        listed,
        [
            "table.weight [50, 64] Q8_0 4352",
            "norm.gamma [64] BF16 128",
            "norm.beta [64] F32 256",
            "up.weight [40, 64] F16 5120",
            "up.bias [40] F32 160",
            "stock.weight [32, 5] F32 640"
        ]
    );
    assert_eq!(
        (plan.left_out()[0].name.as_str(), plan.left_out()[0].reason.as_str()),
        ("vision.patch.weight", "text only")
    );
    assert_eq!((plan.unused(), plan.missing()), (&["extra".to_owned()][..], &[][..]));
    assert!(is_untouched(&net));

    plan.load(&file, &mut net).unwrap();
    for packed in [net.table.packed(), net.head.packed()] {
        assert_eq!(packed.unwrap().to_bytes(), file.read_bytes("embd.weight").unwrap());
    }
    assert_eq!((net.up.format(), net.norm.gamma.dtype()), (Some(Format::F16), DType::BF16));
    assert_eq!(
        net.norm.gamma.val().into_data().as_bytes(),
        file.read_bytes("norm.weight").unwrap()
    );
    assert_eq!(
        bits(net.stock.weight.val().transpose().into_data()),
        bits(file.read_floats("stock.weight").unwrap())
    );
}

#[test]
fn a_tied_head_keeps_its_own_compute() {
    let (file, mut net) = (Scratch::new().checkpoint("m.gguf", tensors(1)), net());
    net.head = net.head.with_compute(burn_quant::Compute::Exact);
    loader().plan(&file, &net).unwrap().load(&file, &mut net).unwrap();
    let input = uneven([3, 64], 9);
    let expected = input.clone().matmul(net.head.float_weight());
    assert_eq!(net.head.format(), Some(Format::Q8_0));
    assert!(crate::support::relative_error(net.head.forward(input), expected) < 1e-11);
}

#[test]
fn a_policy_on_the_way_gives_what_it_gives_in_memory() {
    let file = Scratch::new()
        .checkpoint("m.safetensors", vec![stored("weight", uneven([3000, 200], 1), Format::BF16)]);
    for policy in [r#"mode = "q4_k""#, r#"mode = "nf4:double""#, r#"mode = "nvfp4""#, "bits = 7"]
        .map(|text| text.parse::<Policy>().unwrap())
    {
        let (mut streamed, mut whole) = (bare_layer(200, 3000), bare_layer(200, 3000));
        let loaded = Loader::new()
            .policy(policy.clone())
            .plan(&file, &streamed)
            .unwrap()
            .load(&file, &mut streamed)
            .unwrap()
            .report;
        Loader::new().plan(&file, &whole).unwrap().load(&file, &mut whole).unwrap();
        assert_eq!(whole.format(), None);
        let applied = policy.apply(&mut whole).unwrap();
        assert_eq!(
            (streamed.format(), streamed.packed().unwrap().to_bytes()),
            (whole.format(), whole.packed().unwrap().to_bytes())
        );
        assert_eq!(loaded.bytes_after(), whole.packed().unwrap().size_in_bytes());
        assert!(
            (loaded.layers[0].error.unwrap() / applied.layers[0].error.unwrap() - 1.0).abs() < 1e-6
        );
    }
}

#[test]
fn a_file_that_burn_saved_loads_in_its_layout() {
    let (scratch, saved, mut loaded) = (Scratch::new(), Model::new(), Model::new());
    saved.save_into(&mut SafetensorsStore::from_file(scratch.path("m.safetensors"))).unwrap();
    let file = Checkpoint::open(scratch.path("m.safetensors")).unwrap();
    Loader::new().burn_layout().plan(&file, &loaded).unwrap().load(&file, &mut loaded).unwrap();
    assert_eq!(values(loaded.run()), values(saved.run()));
}

#[test]
fn what_does_not_fit_is_refused_by_name() {
    let file = Scratch::new().checkpoint("m.gguf", tensors(1));
    let plan = |loader: Loader| loader.plan(&file, &net());
    assert_refused(plan(Loader::new()), &["table.weight", "head.weight", "embd.weight"]);
    assert_eq!(
        plan(Loader::new().allow_partial()).unwrap().missing(),
        ["table.weight", "head.weight"]
    );
    assert_refused(plan(loader().rename("extra", "up.bias")), &["extra", "up.bias"]);
    assert_refused(
        plan(loader().transform("^up.weight", Transform::Transpose)),
        &["up.weight", "[64, 40]", "[40, 64]"],
    );
    assert_refused(
        plan(loader().transform("^upp", Transform::AddOne)),
        &["^upp", "matches nothing"],
    );
    assert_refused(plan(loader().rename("(", "")), &["no regular expression"]);
    assert_refused(plan(loader().tie("up.weight", "table.weight")), &["cannot be tied"]);
    assert_refused(
        plan(loader().rename("extra", "up.lora_A.weight")),
        &["up.lora_A.weight", "dropped"],
    );
}

#[test]
fn a_plan_beyond_a_limit_gives_what_is_needed_and_what_there_is() {
    let file = Scratch::new().checkpoint("m.gguf", tensors(1));
    let limited = |set: fn(&mut Limits)| {
        let mut limits = Limits::default();
        set(&mut limits);
        loader().limits(limits).plan(&file, &net())
    };
    assert_refused(limited(|limits| limits.tensors = Some(5)), &["6 tensors", "room for 5"]);
    assert_refused(
        limited(|limits| limits.total_bytes = Some(10_655)),
        &["10656 bytes", "room for 10655"],
    );
    assert_refused(
        limited(|limits| limits.buffer_bytes = Some(5000)),
        &["up.weight", "5120", "5000"],
    );
    assert!(matches!(
        limited(|limits| limits.host_reserve = u64::MAX),
        Err(Error::Limit { needed: 10_656.., available: 0, .. })
    ));
    assert!(limited(|limits| limits.total_bytes = Some(10_656)).is_ok());
}

#[test]
fn a_plan_is_for_one_source_and_one_module() {
    let (scratch, mut net) = (Scratch::new(), net());
    let file = scratch.checkpoint("m.gguf", tensors(1));
    let plan = loader().plan(&file, &net).unwrap();
    assert_refused(plan.load(&open("small.gguf"), &mut net), &["not the checkpoint"]);
    assert_refused(plan.load(&file, &mut bare_layer(1, 1)), &["not the one"]);
    let mut bytes = std::fs::read(scratch.path("m.gguf")).unwrap();
    bytes[33] ^= 1;
    scratch.put("m.gguf", bytes);
    assert_refused(plan.load(&file, &mut net), &["m.gguf", "changed since"]);
    assert!(is_untouched(&net));
}

#[cfg(unix)]
#[test]
fn replacing_the_path_changes_nothing() {
    let (scratch, mut net) = (Scratch::new(), net());
    let file = scratch.checkpoint("m.gguf", tensors(1));
    let plan = loader().plan(&file, &net).unwrap();
    scratch.checkpoint("m.gguf", tensors(99));
    plan.load(&file, &mut net).unwrap();
    assert_eq!(net.table.packed().unwrap().to_bytes(), tensors(1)[0].1);
}

#[test]
fn a_changed_byte_fails_the_load_and_names_its_tensor() {
    let scratch = Scratch::new();
    let receipt = |file: &Checkpoint| {
        loader()
            .with_receipt()
            .plan(file, &net())
            .unwrap()
            .load(file, &mut net())
            .unwrap()
            .receipt
            .unwrap()
    };
    let file = scratch.checkpoint("m.gguf", tensors(1));
    let first = receipt(&file);
    assert_eq!(first.digest(), receipt(&scratch.checkpoint("copy.gguf", tensors(1))).digest());
    assert_eq!(first.source_digests()["up.bias"], file.digest("up.bias").unwrap());

    let mut changed = tensors(1);
    changed[4].1[17] ^= 1;
    let changed = scratch.checkpoint("changed.gguf", changed);
    assert_ne!(receipt(&changed).digest(), first.digest());
    let (verifying, mut net) =
        (loader().verify(Receipt::from_json(first.json()).unwrap().source_digests()), net());
    assert_refused(
        verifying.plan(&changed, &net).unwrap().load(&changed, &mut net),
        &["\"up.bias\"", "SHA-256"],
    );
    assert!(is_untouched(&net));
    assert_refused(loader().verify(Default::default()).plan(&file, &net), &["no digest"]);
    verifying.plan(&file, &net).unwrap().load(&file, &mut net).unwrap();
}

#[test]
fn a_receipt_of_version_one_is_canonical_and_still_verifies() {
    let (file, mut layer) = (open("small.gguf"), bare_layer(96, 3));
    let saved =
        Receipt::from_json(&std::fs::read_to_string(fixture("receipt-1.json")).unwrap()).unwrap();
    let loader = Loader::new()
        .rename("^q4_0$", "weight")
        .skip("experts", "unused here")
        .verify(saved.source_digests())
        .with_receipt();
    let receipt =
        loader.plan(&file, &layer).unwrap().load(&file, &mut layer).unwrap().receipt.unwrap();
    assert_eq!(receipt.json(), saved.json());
    assert_refused(Receipt::from_json(r#"{"version":2}"#), &["version 2"]);
}

#[test]
fn a_refused_allocation_at_any_point_frees_everything_and_changes_nothing() {
    let (file, mut net) = (Scratch::new().checkpoint("m.gguf", tensors(1)), net());
    let plan = loader().plan(&file, &net).unwrap();
    // The counter sees one thread, so the load gets no other.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    pool.install(|| plan.load(&file, &mut self::net())).unwrap();
    for (refused, source) in plan.sources().iter().enumerate() {
        let mut asked = 0..;
        let load = || {
            assert_refused(
                plan.load_with(&file, &mut net, |_| asked.next() != Some(refused)),
                &[&source.entry.name, "refused"],
            )
        };
        assert_eq!(pool.install(|| allocation_counter::measure(load)).bytes_current, 0);
        assert!(is_untouched(&net));
    }
}

#[test]
fn a_load_streams_so_its_memory_does_not_follow_the_tensors_size() {
    let (rows, cols) = (40_000, 256);
    let file = Scratch::new().checkpoint(
        "m.safetensors",
        vec![(
            Entry::new("weight", vec![rows, cols], Format::F32),
            0.5f32.to_le_bytes().repeat(rows * cols),
        )],
    );
    let mut layer = bare_layer(cols, rows);
    let plan = Loader::new().policy(Policy::new(Format::Q4_0)).plan(&file, &layer).unwrap();
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let peak = pool
        .install(|| allocation_counter::measure(|| drop(plan.load(&file, &mut layer).unwrap())))
        .bytes_max;
    assert!(
        peak <= plan.total_bytes() + plan.scratch_bytes() && plan.scratch_bytes() < 12 << 20,
        "{peak} bytes"
    );
}
