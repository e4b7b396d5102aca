//! GGUF's `NAME.scale`, by which llama.cpp multiplies the product with `NAME.weight`.

use burn::prelude::*;
use burn::store::BurnpackStore;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader};
use burn_quant::{
    Calibration, Compute, Format, Policy, QEmbeddingConfig, QLinear, QLinearConfig, QTensor,
    QuantizeModule,
};

use crate::support::{Scratch, assert_refused, device, relative_error, stored, uneven};

const SCALE: f32 = 1.0 / 4800.0;

fn scales(values: &[f32]) -> (Entry, Vec<u8>) {
    (
        Entry::new("0.scale", vec![values.len()], Format::F32),
        values.iter().flat_map(|value| value.to_le_bytes()).collect(),
    )
}

/// The file, and what its weight stands for.
fn scaled(scratch: &Scratch) -> (Checkpoint, Tensor<2>) {
    let blocks = uneven([6, 64], 1) * 1000.0;
    let file = scratch.checkpoint(
        "in.gguf",
        vec![stored("0.weight", blocks.clone(), Format::NVFP4), scales(&[SCALE])],
    );
    (file, QTensor::quantize(blocks, Format::NVFP4).unwrap().dequantize() * SCALE)
}

fn floats<const D: usize>(file: &Checkpoint) -> Tensor<D> {
    Tensor::from_data(file.read_floats("0.weight").unwrap(), &device())
}

#[test]
fn the_scale_applies_in_every_layer_and_survives_saving() {
    let (file, weight) = scaled(&Scratch::new());
    fn load<M: Module>(file: &Checkpoint, fresh: impl Fn() -> M) -> M {
        let (mut module, mut again, mut store) =
            ([fresh()], [fresh()], BurnpackStore::from_bytes(None));
        Loader::new().plan(file, &module).unwrap().load(file, &mut module).unwrap();
        module.save_quantized(&mut store).unwrap();
        again.load_quantized(&mut store).unwrap();
        again.set_compute(Compute::Exact);
        again.into_iter().next().unwrap()
    }
    let (input, packing) = (uneven([3, 64], 2), burn_quant::device());
    let expected = input.clone().matmul(weight.clone().transpose());

    let own = load(&file, || QLinearConfig::new(64, 6).with_bias(false).init(&device()));
    assert_eq!(own.format(), Some(Format::NVFP4));
    let [fused] =
        burn_quant::transformer::project([&own.clone().with_compute(Compute::Int8)], input.clone())
            .unwrap();
    assert!(relative_error(fused, expected.clone()) < 5e-4);
    let stock = load(&file, || nn::LinearConfig::new(64, 6).with_bias(false).init(&packing));
    for output in
        [own.forward(input.clone()), stock.forward(Tensor::from_data(input.into_data(), &packing))]
    {
        assert!(relative_error(output, expected.clone()) < 1e-11);
    }

    let own = load(&file, || QEmbeddingConfig::new(6, 64).init(&device()));
    let stock = load(&file, || nn::EmbeddingConfig::new(6, 64).init(&packing));
    for rows in [
        own.forward(Tensor::from_data([[4]], &device())),
        stock.forward(Tensor::from_data([[4]], &packing)),
    ] {
        assert!(relative_error(rows, weight.clone().narrow(0, 4, 1).unsqueeze()) < 1e-13);
    }
}

#[test]
fn the_scale_survives_every_conversion() {
    let scratch = Scratch::new();
    let (file, weight) = scaled(&scratch);
    assert_eq!((file.tensors().len(), file.tensors()[0].scales()), (1, &[SCALE][..]));
    file.dequantize_to(scratch.path("float.safetensors"), |_| {}).unwrap();
    for (name, policy, bound) in [
        ("same.gguf", Policy::default(), 1e-13),
        ("same.safetensors", Policy::default(), 1e-13),
        ("other.gguf", Policy::new(Format::Q8_0), 1e-4),
        ("other.safetensors", Policy::new(Format::NF4), 0.02),
    ] {
        file.quantize_to(scratch.path(name), &policy, |_| {}).unwrap();
        let error =
            relative_error(floats(&Checkpoint::open(scratch.path(name)).unwrap()), weight.clone());
        assert!(error < bound, "{name}: {error}");
    }
    assert!(
        relative_error(
            floats(&Checkpoint::open(scratch.path("float.safetensors")).unwrap()),
            weight
        ) < 1e-13
    );
}

#[test]
fn each_expert_has_a_scale_and_any_other_shape_is_refused() {
    let (scratch, ones) = (Scratch::new(), Tensor::<3>::ones([2, 3, 64], &device()));
    let experts = || stored("0.weight", ones.clone() * 6.0, Format::NVFP4);
    let file = scratch.checkpoint("in.gguf", vec![experts(), scales(&[0.5, 2.0])]);
    let expected = Tensor::<3>::from_data([[[3.0]], [[12.0]]], &device()) * ones.clone();
    assert_eq!(relative_error(floats(&file), expected), 0.0);
    assert_refused(file.read_packed("0.weight", &device()), &["scales"]);

    for (bad, cause) in [(&[1.0; 3][..], "[3]"), (&[f32::NAN], "NaN")] {
        let (entries, bytes): (Vec<_>, Vec<_>) = [experts(), scales(bad)].into_iter().unzip();
        let mut writer = burn_quant::checkpoint::Writer::gguf(
            scratch.path("bad.gguf"),
            &Default::default(),
            entries,
        )
        .unwrap();
        bytes.iter().for_each(|bytes| writer.write(bytes).unwrap());
        writer.finish().unwrap();
        assert_refused(Checkpoint::open(scratch.path("bad.gguf")), &["0.scale", cause]);
    }
}

#[test]
fn nvfp4_finds_a_scale_in_a_load_and_under_statistics_and_a_file_loses_none() {
    let scratch = Scratch::new();
    for size in [1e-30, 1e-4, 1e6] {
        let weight = uneven([16, 64], 1) * size;
        let file =
            scratch.checkpoint("in.gguf", vec![stored("0.weight", weight.clone(), Format::F32)]);
        let load = |policy: Policy| {
            let mut module = [QLinearConfig::new(64, 16).with_bias(false).init(&device())];
            Loader::new()
                .policy(policy)
                .plan(&file, &module)
                .unwrap()
                .load(&file, &mut module)
                .unwrap();
            module
        };
        let run = |model: &[QLinear; 1], batch| model[0].try_forward(batch).map(drop);
        let statistics =
            Calibration::new().collect(&load(Policy::default()), [uneven([200, 64], 2)], run);
        let plain = Policy::new(Format::NVFP4);
        for policy in [plain.clone(), plain.with_statistics(statistics.unwrap())] {
            let [layer] = load(policy);
            assert!(
                relative_error(layer.float_weight().transpose() / size, weight.clone() / size)
                    < 0.03,
                "{size}"
            );
        }
    }
    // Blocks that cross rows are read whole, as a load reads them.
    let weight = uneven([16, 64], 1);
    let file =
        scratch.checkpoint("in.safetensors", vec![stored("0.weight", weight.clone(), Format::NF4)]);
    let mut layers = [QLinearConfig::new(64, 16).with_bias(false).init(&device())];
    Loader::new().plan(&file, &layers).unwrap().load(&file, &mut layers).unwrap();
    let run = |model: &[QLinear; 1], batch| model[0].try_forward(batch).map(drop);
    let statistics = Calibration::new().collect(&layers, [uneven([200, 64], 2)], run).unwrap();
    let out = scratch.path("out.gguf");
    file.quantize_to(&out, &Policy::new(Format::NVFP4).with_statistics(statistics), |_| {})
        .unwrap();
    assert!(relative_error(floats::<2>(&Checkpoint::open(out).unwrap()), weight) < 0.06);
}

#[test]
fn small_weights_keep_their_precision_in_a_tensor_and_in_a_file() {
    let (scratch, weight) = (Scratch::new(), uneven([16, 64], 1) * 5e-4);
    let packed = QTensor::quantize(weight.clone(), Format::NVFP4).unwrap();
    assert!(packed.scale() < 1e-4 && relative_error(packed.dequantize(), weight.clone()) < 0.012);

    let run = |model: &[QLinear; 1], batch| model[0].try_forward(batch).map(drop);
    for (source, calibrated) in [(Format::F32, false), (Format::F32, true), (Format::NF4, true)] {
        let file =
            scratch.checkpoint("in.safetensors", vec![stored("0.weight", weight.clone(), source)]);
        let mut layers = [QLinearConfig::new(64, 16).with_bias(false).init(&device())];
        Loader::new().plan(&file, &layers).unwrap().load(&file, &mut layers).unwrap();
        let mut policy = Policy::new(Format::NVFP4);
        policy.statistics = calibrated
            .then(|| Calibration::new().collect(&layers, [uneven([200, 64], 2)], run).unwrap());
        file.quantize_to(scratch.path("out.gguf"), &policy, |_| {}).unwrap();
        let out = Checkpoint::open(scratch.path("out.gguf")).unwrap();
        assert_eq!(out.tensors()[0].stored, Format::NVFP4.into());
        assert!(relative_error(floats::<2>(&out), floats::<2>(&file)) < 0.015, "{source}");
    }

    // Only a tensor that is named as a weight has a place for a scale.
    let file =
        scratch.checkpoint("bare.safetensors", vec![stored("mix", weight.clone(), Format::F32)]);
    let report =
        file.quantize_to(scratch.path("out.gguf"), &Policy::new(Format::NVFP4), |_| {}).unwrap();
    assert_eq!(report.layers[0].format, Some(Format::IQ4_NL));
    assert!(report.layers[0].error.unwrap() < 0.012);
}
