//! Gradients through packed weights, and LoRA.

use burn::optim::{AdamConfig, GradientsParams};
use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn_quant::checkpoint::Checkpoint;
use burn_quant::{AdapterConfig, Adapters, Compute, Format, Merge, QLinear, QuantizeModule};

use crate::support::{
    Model, Scratch, assert_refused, device, open, relative_error, stored, uneven, values,
};

#[test]
fn gradients_equal_those_of_the_dense_layer_in_every_format() {
    let file = open("every-type.gguf");
    let from_ggml =
        file.tensors().iter().map(|entry| file.read_packed(&entry.name, &device()).unwrap());
    let ours = ["NF4", "FP4:block=22:double:zero", "FP8"].map(|name| {
        burn_quant::QTensor::quantize(uneven([5, 768], 1), name.parse().unwrap()).unwrap()
    });
    for weight in from_ggml.chain(ours) {
        let layer = QLinear::from_packed(weight, Some(uneven([5], 2))).unwrap().train();
        let dense = nn::Linear::from(layer.valid()).train();
        let gradients = |forward: &dyn Fn(Tensor<3>) -> Tensor<3>, bias: Tensor<1>| {
            let input = Tensor::from_inner(uneven([2, 3, 768], 3)).require_grad();
            let all = (forward(input.clone()) * Tensor::from_inner(uneven([2, 3, 5], 4)))
                .sum()
                .backward();
            (input.grad(&all).unwrap(), bias.grad(&all).unwrap())
        };
        let (input, bias) = gradients(&|x| layer.forward(x), layer.bias.as_ref().unwrap().val());
        let expected = gradients(&|x| dense.forward(x), dense.bias.as_ref().unwrap().val());
        assert!(
            relative_error(input, expected.0) < 1e-12 && relative_error(bias, expected.1) < 1e-12,
            "{layer}"
        );
    }
}

fn packed_model() -> Model {
    let mut model = Model::new();
    model.quantize(Format::NF4).unwrap();
    model.set_compute(Compute::Exact);
    model
}

fn loss(model: &Model) -> Tensor<1> {
    let input = uneven([6, 64], 5);
    let input =
        if model.norm.gamma.device().is_autodiff() { Tensor::from_inner(input) } else { input };
    (model.layers.iter().fold(model.norm.forward(input.clone()), |x, layer| layer.forward(x))
        - input)
        .square()
        .mean()
}

fn trained(base: &Model) -> Model {
    let mut model = base.clone();
    assert_eq!(model.attach_adapters(&AdapterConfig::new("0$", 4)).unwrap(), ["layers.0"]);
    let mut model = model.train();
    model.attach_adapters(&AdapterConfig::new("1$", 2)).unwrap();
    assert_eq!(values(model.valid().run()), values(base.run()));
    let mut optimizer = AdamConfig::new().init();
    for _ in 0..30 {
        let gradients = GradientsParams::from_grads(loss(&model).backward(), &model);
        assert_eq!(gradients.len(), 4);
        model = optimizer.step(1e-2, model, gradients);
    }
    model.valid()
}

#[test]
fn an_optimizer_trains_the_adapters_and_nothing_else() {
    let base = packed_model();
    let model = trained(&base);
    assert!(loss(&model).into_scalar::<f32>() < 0.7 * loss(&base).into_scalar::<f32>());
    assert_eq!(
        model.layers[0].packed().unwrap().to_bytes(),
        base.layers[0].packed().unwrap().to_bytes()
    );
    assert_eq!(values(model.norm.gamma.val()), values(base.norm.gamma.val()));
}

#[test]
fn adapters_save_alone_under_pefts_names_and_merge() {
    let (scratch, base) = (Scratch::new(), packed_model());
    let (model, mut loaded) = (trained(&base), base.clone());
    model.save_adapters(scratch.path("new")).unwrap();
    let file = Checkpoint::open(scratch.path("new")).unwrap();
    let [a, b] = ["A", "B"].map(|factor| {
        Tensor::<2>::from_data(
            file.read_floats(&format!("base_model.model.layers.0.lora_{factor}.weight")).unwrap(),
            &device(),
        )
    });
    assert_eq!((file.tensors().len(), a.dims(), b.dims()), (4, [4, 64], [40, 4]));
    loaded.load_adapters(scratch.path("new")).unwrap();
    assert_eq!(values(loaded.run()), values(model.run()));

    let merged = |merge| {
        let mut merged = model.clone();
        merged.merge_adapters(merge).unwrap();
        merged
    };
    let expected = base.layers[0].float_weight() + b.matmul(a).transpose() * 2.0;
    assert!(
        relative_error(merged(Merge::Float).layers[0].float_weight(), expected.clone()) < 1e-13
    );
    assert!(
        relative_error(nn::Linear::from(model.layers[0].clone()).weight.val(), expected.clone())
            < 1e-13
    );
    assert!(relative_error(merged(Merge::Float).run(), model.run()) < 1e-10);
    assert_eq!(
        (merged(Merge::Requantize).formats(), merged(Merge::Requantize).num_params()),
        (base.formats(), base.num_params())
    );
    assert!(relative_error(merged(Merge::Requantize).layers[0].float_weight(), expected) < 0.012);
}

#[test]
fn adapters_are_never_dropped_in_silence() {
    let (scratch, base) = (Scratch::new(), packed_model());
    let (model, mut store) = (trained(&base), BurnpackStore::from_bytes(None));
    model.save_into(&mut store).unwrap();
    assert_refused(Model::new().load_quantized(&mut store), &["layers.0.lora_A.weight", "dropped"]);
    let mut ready = trained(&packed_model());
    ready.load_quantized(&mut store).unwrap();
    assert_eq!(values(ready.run()), values(model.run()));

    model.save_adapters(scratch.path("")).unwrap();
    let mut shorter = base.clone();
    shorter.layers.pop();
    assert_refused(shorter.load_adapters(scratch.path("")), &["layers.1.lora_A", "dropped"]);
    assert_eq!(shorter.layers[0].num_params(), base.layers[0].num_params());
    let factor = |name| stored(name, uneven([4, 4], 6), Format::F32);
    scratch.checkpoint(
        "adapter_model.safetensors",
        vec![
            factor("base_model.model.layers.0.lora_A.weight"),
            factor("base_model.model.layers.0.lora_B.weight"),
        ],
    );
    assert_refused(shorter.load_adapters(scratch.path("")), &["layers.0", "[4, 4]", "[40, 64]"]);
    assert_refused(
        shorter.attach_adapters(&AdapterConfig::new("layres", 4)),
        &["layres", "matches nothing"],
    );
    assert_refused(base.save_adapters(scratch.path("")), &["no adapters"]);
}

#[test]
fn burn_store_restores_alpha() {
    for packs in [true, false] {
        let with_alpha = |alpha| {
            let (mut model, mut config) =
                (if packs { packed_model() } else { Model::new() }, AdapterConfig::new("", 2));
            config.alpha = alpha;
            model.attach_adapters(&config).unwrap();
            model
        };
        let model = crate::support::with_factors_set(with_alpha(32.0));
        let (mut store, mut loaded) = (BurnpackStore::from_bytes(None), with_alpha(8.0));
        model.save_quantized(&mut store).unwrap();
        loaded.load_quantized(&mut store).unwrap();
        assert_eq!(values(loaded.run()), values(model.run()));
        let (mut store, mut loaded) = (BurnpackStore::from_bytes(None), with_alpha(8.0));
        model.save_into(&mut store).unwrap();
        loaded.load_from(&mut store).unwrap();
        assert_eq!(values(loaded.run()), values(model.run()));
        assert_eq!(
            values(with_alpha(8.0).load_record(model.clone().into_record()).run()),
            values(model.run())
        );
    }
}

#[test]
fn burns_apply_lora_gives_packed_layers_adapters_that_train() {
    let layers = packed_model().layers.train().apply_lora(burn::module::Lora::new(4, 8.0));
    let output =
        layers.iter().fold(Tensor::from_inner(uneven([3, 64], 1)), |x, layer| layer.forward(x));
    assert_eq!(GradientsParams::from_grads(output.sum().backward(), &layers).len(), 4);
    assert_eq!(layers[0].format(), Some(Format::NF4));
}

#[test]
#[should_panic(expected = "attach_adapters")]
fn burns_apply_lora_on_a_packed_table_says_what_to_call() {
    let _ = packed_model().table.apply_lora(burn::module::Lora::new(4, 8.0));
}

#[test]
fn a_rank_beyond_the_memory_is_refused() {
    assert_refused(
        Model::new().attach_adapters(&AdapterConfig::new("", 1 << 50)),
        &["rank", "bytes"],
    );
}

#[test]
fn a_forward_pass_over_eight_large_layers_keeps_only_packed_weights() {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let bytes = burn_quant::QTensor::quantize(uneven([2048, 2048], 7) / 20.0, Format::NF4)
        .unwrap()
        .to_bytes();
    let mut kept = None;
    let forward = || {
        let weight = || {
            burn_quant::QTensor::from_bytes(&bytes, [2048, 2048], Format::NF4, &device()).unwrap()
        };
        let mut layers = [(); 8].map(|()| QLinear::from_packed(weight(), None).unwrap()).train();
        layers.attach_adapters(&AdapterConfig::new("", 8)).unwrap();
        let output = layers
            .iter()
            .fold(Tensor::from_inner(uneven([4, 2048], 8)), |x, layer| layer.forward(x));
        kept = Some((layers, output));
    };
    let held = pool.install(|| allocation_counter::measure(forward)).bytes_current;
    println!("{held} bytes are held");
    assert!((8 * bytes.len() as i64..35_000_000).contains(&held), "{held} bytes");
    let (layers, output) = kept.unwrap();
    assert_eq!(GradientsParams::from_grads(output.sum().backward(), &layers).len(), 16);
}
