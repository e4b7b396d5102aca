//! What `adapter_config.json` says, as PEFT reads it.

use burn::module::Param;
use burn::prelude::*;
use burn_quant::{AdapterConfig, Adapters, Format, QLinear, QuantizeModule};

use crate::support::{
    Scratch, allocations, assert_refused, bare_layer, device, fixture, stored, values,
    with_factors_set,
};

#[derive(Module, Debug)]
struct Block {
    proj: QLinear,
}

#[derive(Module, Debug)]
struct Net {
    first: QLinear,
    proj: QLinear,
    block: Block,
}

const PATHS: [&str; 3] = ["first", "proj", "block.proj"];

fn net() -> Net {
    let zeros = || {
        nn::Linear { weight: Param::from_tensor(Tensor::zeros([32, 32], &device())), bias: None }
            .into()
    };
    Net { first: zeros(), proj: zeros(), block: Block { proj: zeros() } }
}

/// With factors of ones, each value of the update is its alpha.
fn alphas(net: Net) -> [f32; 3] {
    [net.first, net.proj, net.block.proj]
        .map(|layer| values(nn::Linear::from(layer).weight.val())[0])
}

/// A folder with factors of rank 4, and these options beside the usual ones.
fn folder(options: &str) -> Scratch {
    let scratch = Scratch::new();
    let ones = |name: String, dims| stored(&name, Tensor::<2>::ones(dims, &device()), Format::F32);
    let factors = |path| {
        [("A", [4, 32]), ("B", [32, 4])]
            .map(|(side, dims)| ones(format!("base_model.model.{path}.lora_{side}.weight"), dims))
    };
    scratch.checkpoint("adapter_model.safetensors", PATHS.into_iter().flat_map(factors).collect());
    scratch.put(
        "adapter_config.json",
        format!(r#"{{"peft_type": "LORA", "lora_alpha": 2, {options}}}"#),
    );
    scratch
}

fn load(options: &str) -> burn_quant::Result<[f32; 3]> {
    let mut net = net();
    net.load_adapters(folder(options).path(""))?;
    Ok(alphas(net))
}

#[test]
fn the_first_key_in_the_file_that_matches_the_end_of_a_path_counts() {
    for (pattern, expected) in [
        (r#"{"proj": 12, "block.proj": 5}"#, [2.0, 12.0, 12.0]),
        (r#"{"block.proj": 5, "proj": 12}"#, [2.0, 12.0, 5.0]),
        (r#"{"^proj": 12, "roj": 7}"#, [2.0, 12.0, 2.0]),
        (r#"{"\\w+t": 3, "^first": 9}"#, [3.0, 2.0, 2.0]),
    ] {
        assert_eq!(load(&format!(r#""alpha_pattern": {pattern}"#)), Ok(expected), "{pattern}");
    }
    assert_eq!(load(r#""use_rslora": true"#), Ok([4.0; 3]));
}

#[test]
fn options_that_change_the_arithmetic_are_refused_by_name() {
    for (options, word) in [
        (r#""init_lora_weights": "pissa_niter_4""#, "init_lora_weights"),
        (r#""init_lora_weights": "olora""#, "init_lora_weights"),
        (r#""layer_replication": [[0, 1], [0, 1]]"#, "layer_replication"),
        (r#""use_dora": true"#, "use_dora"),
        (r#""alora_invocation_tokens": [5]"#, "alora_invocation_tokens"),
        (r#""invented_next_year": 3"#, "invented_next_year"),
        (r#""r": 8"#, "rank 4"),
        (r#""r": 4, "rank_pattern": {"first": 2}"#, "\"first\""),
        (r#""alpha_pattern": {"(?<!block.)proj": 3}"#, "alpha_pattern"),
        (r#""target_modules": ["proj"]"#, "target_modules"),
        (r#""exclude_modules": "block.*""#, "exclude_modules"),
    ] {
        assert_refused(load(options), &[word]);
    }
    let harmless = r#""r": 4, "lora_dropout": 0.1, "init_lora_weights": "gaussian", "use_dora": false,
        "task_type": "CAUSAL_LM", "layer_replication": null, "invented_next_year": null, "bias": "none""#;
    assert_eq!(load(harmless), Ok([2.0; 3]));
}

#[test]
fn a_path_that_ends_another_keeps_its_own_alpha() {
    let (scratch, mut first, mut second) = (Scratch::new(), net(), net());
    first.load_adapters(folder(r#""alpha_pattern": {"^proj": 64}"#).path("")).unwrap();
    first.save_adapters(scratch.path("")).unwrap();
    second.load_adapters(scratch.path("")).unwrap();
    assert_eq!(alphas(second), [2.0, 64.0, 2.0]);
}

/// That release wrote whole paths where PEFT sees the ends of paths.
#[test]
fn a_folder_of_release_0_1_0_opens_as_it_was_saved() {
    let mut net = net();
    net.load_adapters(fixture("adapter-0.1.0")).unwrap();
    assert_eq!(alphas(net), [8.0, 64.0, 8.0]);
}

#[test]
fn a_head_that_peft_saved_with_its_adapter_is_loaded_too() {
    let (scratch, mut net) = (folder(r#""r": 4"#), net());
    let ones = |name: &str, dims| {
        stored(
            &format!("base_model.model.first.{name}.weight"),
            Tensor::<2>::ones(dims, &device()),
            Format::F32,
        )
    };
    scratch.checkpoint(
        "adapter_model.safetensors",
        vec![ones("lora_A", [4, 32]), ones("lora_B", [32, 4]), ones("base_layer", [32, 32])],
    );
    net.quantize(Format::NF4).unwrap();
    net.load_adapters(scratch.path("")).unwrap();
    assert_eq!((net.first.format(), alphas(net)), (Some(Format::NF4), [3.0, 0.0, 0.0]));
}

#[test]
fn an_adapter_that_is_not_finite_replaces_no_file() {
    struct Spoil;
    impl burn::module::ModuleMapper for Spoil {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|values| values * f32::NAN)
        }
    }
    let (scratch, mut net) = (folder(r#""r": 4"#), net());
    net.load_adapters(scratch.path("")).unwrap();
    let read = || {
        Vec::from_iter(
            scratch.names().iter().map(|name| std::fs::read(scratch.path(name)).unwrap()),
        )
    };
    let before = read();
    assert_refused(net.map(&mut Spoil).save_adapters(scratch.path("")), &["\"first\"", "NaN"]);
    assert_eq!(read(), before);
}

#[test]
fn the_work_of_a_load_follows_the_number_of_layers() {
    let work = |count| {
        let (scratch, base) =
            (Scratch::new(), Vec::from_iter((0..count).map(|_| bare_layer(4, 4))));
        let (mut mixed, mut loaded) = (base.clone(), base);
        mixed.attach_adapters(&AdapterConfig::new("^0$", 1)).unwrap();
        mixed.attach_adapters(&AdapterConfig::new("[1-9]", 2)).unwrap();
        with_factors_set(mixed).save_adapters(scratch.path("")).unwrap();
        allocations(move || loaded.load_adapters(scratch.path("")).unwrap()).count_total
    };
    let (few, many) = (work(20), work(200));
    assert!(many < 12 * few, "{few} allocations, and then {many}");
}
