//! Mixtures of experts, against each expert as a layer of its own.

use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn::tensor::activation::silu;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Transform};
use burn_quant::transformer::project_gated_experts;
use burn_quant::{
    AdapterConfig, Adapters, Calibration, Error, Format, Policy, QExperts, QExpertsConfig, QLinear,
    QTensor, QuantizeModule, Statistics,
};

use crate::support::*;

/// Three of the first five experts for each token, and never the sixth.
fn chosen(tokens: usize) -> Tensor<2, Int> {
    let mut rng = fastrand::Rng::with_seed(1);
    let all = Vec::from_iter((0..3 * tokens).map(|_| rng.i32(0..5)));
    Tensor::from_data(TensorData::new(all, [tokens, 3]), &device())
}

fn experts(format: Format, [outputs, inputs]: [usize; 2], seed: u64) -> QExperts {
    QExperts::from_packed(
        QTensor::quantize(uneven([6, outputs, inputs], seed), format).unwrap(),
        None,
    )
    .unwrap()
}

/// The input has a row for each token or for each choice.
fn one_at_a_time(layer: &QExperts, input: &Tensor<2>, chosen: &Tensor<2, Int>) -> Tensor<3> {
    let ([tokens, choices], rows) = (chosen.dims(), input.dims()[0]);
    let each = chosen
        .to_data()
        .iter::<i64>()
        .enumerate()
        .map(|(slot, expert)| {
            layer.experts()[expert as usize].forward(input.clone().narrow(
                0,
                slot * rows / (tokens * choices),
                1,
            ))
        })
        .collect();
    Tensor::cat(each, 0).reshape([tokens as isize, choices as isize, -1])
}

#[test]
fn each_token_gets_the_bits_that_its_experts_give_alone() {
    let others = ["int4:zero", "int8:group=row", "fp8:group=32", "NF4", "Q4S:block=32", "Q8S"];
    for format in formats().chain(others.map(|name| name.parse().unwrap())) {
        for (dims, tokens) in [([48, 256], 1), ([37, 300], 7), ([96, 512], 70)] {
            let (layer, chosen) = (experts(format, dims, 1), chosen(tokens));
            let (shared, own) = (uneven([tokens, dims[1]], 2), uneven([3 * tokens, dims[1]], 3));
            let outputs = [
                (layer.forward(shared.clone(), chosen.clone()), &shared),
                (layer.forward(own.clone().reshape([tokens, 3, dims[1]]), chosen.clone()), &own),
            ];
            for (output, input) in outputs {
                let error = relative_error(output, one_at_a_time(&layer, input, &chosen));
                // A scheme's kernel goes by the number of rows.
                assert!(
                    error <= if matches!(format, Format::Scheme(_)) { 2e-4 } else { 0.0 },
                    "{format}, {dims:?}"
                );
            }
        }
    }
}

#[test]
fn a_packed_stack_keeps_its_values_in_each_expert() {
    for format in ["Q4_K", "int3:group=64:bias", "NF4", "Q4S:block=32", "Q8S"] {
        let stack = QTensor::quantize(uneven([6, 24, 256], 1), format.parse().unwrap()).unwrap();
        let layer = QExperts::from_packed(stack.clone(), None).unwrap();
        let each = layer.experts().iter().map(|expert| expert.packed().unwrap().dequantize());
        assert_eq!(values(Tensor::cat(each.collect(), 0)), values(stack.dequantize()), "{format}");
    }
}

#[test]
fn the_gated_pair_equals_its_parts_whatever_each_expert_has() {
    let scaled = QTensor::quantize(uneven([6, 40, 256], 4), Format::NVFP4)
        .unwrap()
        .with_scale(0.25)
        .unwrap();
    let formats = ["Q4_0", "Q8_0", "Q4_K", "int4:zero", "IQ4_XS", "Q6_K"];
    let mixed = formats
        .iter()
        .enumerate()
        .map(|(at, name)| experts(name.parse().unwrap(), [40, 256], 5).experts()[at].clone());
    let mut adapted = experts(Format::Q4_0, [40, 256], 6);
    adapted.attach_adapters(&AdapterConfig::new("^3$", 2)).unwrap();
    let layers = [
        experts(Format::Q4_K, [40, 256], 1),
        QExperts::from_packed(scaled.clone(), None).unwrap(),
        QExperts::from_packed(scaled, Some(uneven([6, 40], 7))).unwrap(),
        QExperts::new(mixed).unwrap(),
        with_factors_set(adapted),
        QExpertsConfig::new(6, 256, 40).with_bias(true).init(&device()),
    ];
    let (input, chosen) = (uneven([9, 256], 2), chosen(9));
    for (gate, up) in layers.iter().flat_map(|gate| layers.iter().map(move |up| (gate, up))) {
        let [gates, ups] = [gate, up].map(|layer| one_at_a_time(layer, &input, &chosen));
        assert!(relative_error(up.forward(input.clone(), chosen.clone()), ups.clone()) < 1e-11);
        let gated = project_gated_experts(gate, up, input.clone(), chosen.clone()).unwrap();
        assert!(relative_error(gated, silu(gates) * ups) < 1e-11);
    }
}

#[test]
fn gradients_reach_the_input_and_work_on_our_device() {
    let (layer, input, chosen) =
        (experts(Format::Q5_0, [16, 64], 1), uneven([4, 64], 2), chosen(4));
    let gradient = |product: &dyn Fn(&QExperts, Tensor<2>) -> Tensor<3>| {
        let input = Tensor::from_inner(input.clone()).require_grad();
        input
            .grad(&product(&layer.clone().train(), input.clone()).square().sum().backward())
            .unwrap()
    };
    let expected = gradient(&|layer, input| one_at_a_time(layer, &input, &chosen));
    assert!(
        relative_error(gradient(&|layer, input| layer.forward(input, chosen.clone())), expected)
            < 1e-11
    );

    let ours = burn_quant::device();
    let output = layer
        .clone()
        .to_device(&ours)
        .forward(input.clone().to_device(&ours), chosen.clone().to_device(&ours));
    assert_eq!(values(output), values(layer.forward(input, chosen)));
}

#[test]
fn what_does_not_fit_is_refused() {
    let (layer, input) = (experts(Format::Q4_0, [16, 64], 1), uneven([2, 64], 2));
    for bad in [6, -1] {
        assert_refused(
            layer.try_forward(input.clone(), Tensor::from_data([[0], [bad]], &device())),
            &[&bad.to_string()],
        );
    }
    assert_refused(layer.try_forward(input.clone(), chosen(3)), &["[2, 64]", "each token"]);
    assert_refused(layer.try_forward(uneven([2, 32], 2), chosen(2)), &["[2, 32]", "64"]);
    assert_refused(
        project_gated_experts(&experts(Format::Q4_0, [8, 64], 1), &layer, input, chosen(2)),
        &["[6, 8, 64]"],
    );
    assert_refused(QExperts::new([bare_layer(8, 8), bare_layer(8, 9)]), &["[9, 8]"]);
    assert_refused(QExperts::new([]), &["no expert"]);
    assert_eq!(layer.forward(Tensor::<2>::zeros([0, 64], &device()), chosen(0)).dims(), [0, 3, 16]);
}

#[derive(Module, Debug)]
struct Mixture {
    gate: QExperts,
    up: QExperts,
}

impl Mixture {
    fn new() -> Self {
        let layer = || QExpertsConfig::new(6, 256, 40).init(&device());
        Self { gate: layer(), up: layer() }
    }

    fn loaded(loader: &Loader, file: &Checkpoint) -> Self {
        let mut module = Self::new();
        loader.plan(file, &module).unwrap().load(file, &mut module).unwrap();
        module
    }

    fn all(&self) -> impl Iterator<Item = &QLinear> {
        self.gate.experts().iter().chain(self.up.experts())
    }

    fn weights(&self) -> Tensor<2> {
        Tensor::cat(self.all().map(|one| one.float_weight().transpose()).collect(), 0)
    }

    fn run(&self, input: Tensor<2>) -> Tensor<3> {
        project_gated_experts(&self.gate, &self.up, input.clone(), chosen(input.dims()[0])).unwrap()
    }
}

fn stacks(format: Format) -> Vec<(Entry, Vec<u8>)> {
    vec![
        stored("gate.weight", uneven([6, 40, 256], 1), format),
        stored("up", uneven([6, 40, 256], 2), format),
    ]
}

#[test]
fn experts_load_packed_from_stacks_single_tensors_and_fused_stacks() {
    let (both, scratch) = ([1, 2].map(|seed| uneven([6, 40, 256], seed)), Scratch::new());
    let expected =
        QTensor::quantize(Tensor::cat(both.to_vec(), 0), Format::Q4_K).unwrap().dequantize();
    let singles = ["gate", "up"].iter().zip(&both).flat_map(|(name, all)| {
        (0..6).map(move |at| {
            stored(
                &format!("{at}.{name}.weight"),
                all.clone().narrow(0, at, 1).squeeze_dim::<2>(0),
                Format::Q4_K,
            )
        })
    });
    let split =
        Transform::Split { axis: 1, parts: vec![("gate".into(), 40), ("up".into(), 40)], turns: 1 };
    for (loader, tensors) in [
        (Loader::new(), stacks(Format::Q4_K)),
        (Loader::new(), singles.collect()),
        (
            Loader::new().transform("fused", split),
            vec![stored("fused", Tensor::cat(both.to_vec(), 1), Format::Q4_K)],
        ),
        (Loader::new().policy(Policy::new(Format::Q4_K)), stacks(Format::F32)),
    ] {
        let module = Mixture::loaded(&loader, &scratch.checkpoint("in.gguf", tensors));
        assert!(module.all().all(|expert| expert.format() == Some(Format::Q4_K)));
        assert_eq!(values(module.weights()), values(expected.clone()));

        let (mut store, mut again) = (BurnpackStore::from_bytes(None), Mixture::new());
        module.save_into(&mut store).unwrap();
        again.load_quantized(&mut store).unwrap();
        assert_eq!(values(again.run(uneven([2, 256], 3))), values(module.run(uneven([2, 256], 3))));
    }
    let fewer = QExpertsConfig::new(5, 256, 40).init(&device());
    let file = scratch.checkpoint("in.gguf", vec![float("weight", [6, 40, 256])]);
    assert_refused(Loader::new().plan(&file, &fewer), &["6 experts", "takes 5"]);
}

#[test]
fn each_expert_gets_its_own_scale_and_bias() {
    let tensors = vec![
        stored("up.weight", uneven([6, 40, 256], 1), Format::NVFP4),
        float("up.scale", [6]),
        float("up.bias", [6, 40]),
    ];
    let (file, mut layer) = (
        Scratch::new().checkpoint("in.gguf", tensors),
        QExpertsConfig::new(6, 256, 40).with_bias(true).init(&device()),
    );
    Loader::new()
        .rename(r"^up\.", "")
        .plan(&file, &layer)
        .unwrap()
        .load(&file, &mut layer)
        .unwrap();
    assert_eq!(
        Vec::from_iter(layer.experts().iter().map(|one| one.packed().unwrap().scale())),
        values(uneven([6], 3))
    );
    assert_eq!(
        values(layer.experts()[4].bias.as_ref().unwrap().val()),
        values(uneven([6, 40], 3))[160..200]
    );
}

#[test]
fn each_expert_is_calibrated_on_its_own_tokens_in_a_module_and_in_a_file() {
    let scratch = Scratch::new();
    let file = scratch.checkpoint("in.gguf", stacks(Format::F32));
    // Inputs that lie in a few directions, so that calibration has much to gain.
    let input = |seed| uneven([400, 24], seed).matmul(uneven([24, 256], 9));
    let float = Mixture::loaded(&Loader::new(), &file);
    let statistics = Calibration::new()
        .collect(&float, [1], |module, seed| {
            module.run(input(seed));
            Ok::<_, Error>(())
        })
        .unwrap();
    assert_eq!(statistics.paths().filter(|path| path.starts_with("up.")).count(), 5);
    let error = |module: &Mixture| relative_error(module.run(input(2)), float.run(input(2)));
    let through_file = |policy: &Policy| {
        let report = file.quantize_to(scratch.path("out.gguf"), policy, |_| {}).unwrap();
        (
            Mixture::loaded(&Loader::new(), &Checkpoint::open(scratch.path("out.gguf")).unwrap()),
            report,
        )
    };

    let policy = Policy::new(Format::Q3_K).with_statistics(statistics.clone());
    let (mut module, (written, report)) = (float.clone(), through_file(&policy));
    policy.apply(&mut module).unwrap();
    assert!(error(&module) < error(&through_file(&Policy::new(Format::Q3_K)).0) / 3.0);
    assert_eq!(values(written.weights()), values(module.weights()));
    assert!(report.layers[0].fallbacks[0].contains("1 of its experts never ran"));
    assert!(
        error(&through_file(&Policy::with_budget(3.5).with_statistics(statistics.clone())).0)
            < 2.0 * error(&module)
    );

    statistics
        .renamed(|path| path.replace('.', "_exps."))
        .unwrap()
        .save_imatrix(scratch.path("imatrix"), "")
        .unwrap();
    let imatrix = Checkpoint::open(scratch.path("imatrix")).unwrap();
    let counts =
        Vec::from_iter(imatrix.read_floats("up_exps.weight.counts").unwrap().iter::<f32>());
    assert_eq!((counts.iter().sum::<f32>(), counts[5]), (1200.0, 0.0));
    assert_eq!(Statistics::open(scratch.path("imatrix")).unwrap().paths().count(), 10);
}
