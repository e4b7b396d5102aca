use burn::module::Param;
use burn::prelude::*;
use burn::tensor::{DType, module::linear};
use burn_quant::{Compute, Format, QEmbedding, QLinear, QLinearConfig, QTensor, QuantizeModule};

use crate::support::{Model, device, formats, relative_error, uneven, values};

fn dense(inputs: usize, outputs: usize) -> nn::Linear {
    let bias = Some(Param::from_tensor(uneven([outputs], 1)));
    nn::Linear { weight: Param::from_tensor(uneven([inputs, outputs], 2)), bias }
}

fn packed(inputs: usize, outputs: usize, format: Format) -> QLinear {
    let mut layer = QLinear::from(dense(inputs, outputs));
    layer.quantize(format).unwrap();
    layer
}

fn decoded_forward<const D: usize>(layer: &QLinear, input: Tensor<D>) -> Tensor<D> {
    linear(input.cast(DType::F32), layer.float_weight(), layer.bias.as_ref().map(Param::val))
}

#[test]
fn a_float_layer_computes_what_linear_does() {
    let input = uneven([2, 3, 64], 3);
    assert_eq!(
        values(QLinear::from(dense(64, 10)).forward(input.clone())),
        values(dense(64, 10).forward(input))
    );
}

#[test]
fn inputs_of_any_rank_match_the_decoded_weight_in_either_orientation() {
    fn check<const D: usize>(layer: &QLinear, input: Tensor<D>) {
        for (compute, bound) in [(Compute::Exact, 1e-11), (Compute::Int8, 5e-4)] {
            let output = layer.clone().with_compute(compute).forward(input.clone());
            let error = relative_error(output, decoded_forward(layer, input.clone()));
            assert!(error <= bound, "{layer}, {compute:?}: {error}");
        }
    }
    for (format, (k, n)) in formats().flat_map(|format| [(format, (64, 10)), (format, (10, 64))]) {
        let layer = packed(k, n, format);
        let by_output = QTensor::quantize(dense(k, n).weight.val().transpose(), format).unwrap();
        assert_eq!(values(layer.float_weight()), values(by_output.dequantize().transpose()));
        check(&layer, uneven([k], 4));
        check(&layer, uneven([2, k], 5));
        check(&layer, uneven([k, 7], 6).transpose());
        check(&layer, uneven([2, 1, 3, k], 7));
    }
}

#[test]
fn outputs_take_the_type_of_the_input() {
    for layer in
        [QLinear::from(dense(96, 20)), packed(96, 20, Format::Q4_0).with_compute(Compute::Exact)]
    {
        for (dtype, bound) in [(DType::F16, 1e-6), (DType::BF16, 5e-5), (DType::F64, 1e-11)] {
            let input = uneven([3, 96], 8).cast(dtype);
            let output = layer.forward(input.clone());
            assert_eq!(output.dtype(), dtype);
            assert!(
                relative_error(output, decoded_forward(&layer, input)) < bound,
                "{layer}, {dtype:?}"
            );
        }
    }
}

#[test]
fn each_row_of_a_batch_equals_its_result_alone() {
    let layer = packed(256, 5, Format::Q4_K);
    let rows = uneven([3, 1, 256], 9);
    let alone: Vec<_> =
        (0..3).flat_map(|row| values(layer.forward(rows.clone().narrow(0, row, 1)))).collect();
    assert_eq!(values(layer.forward(rows.clone())), alone);
    // More rows than a 16-bit index or a GPU's grid holds.
    assert_eq!(values(layer.forward(rows.repeat_dim(0, 22_000))), alone.repeat(22_000));
}

#[test]
fn a_batch_of_no_rows_gives_no_rows() {
    use burn_quant::{AdapterConfig, Adapters};

    for device in [device(), burn_quant::device(), device().autodiff()] {
        let float = burn_quant::QLinearConfig::new(64, 10).init(&device);
        let mut layers = [(); 4].map(|()| float.clone());
        layers[2..].iter_mut().for_each(|layer| drop(layer.quantize(Format::Q8_0).unwrap()));
        layers.attach_adapters(&AdapterConfig::new("1|3", 2)).unwrap();
        for dims @ [a, b, _] in [[0, 2, 64], [2, 0, 64]] {
            for layer in &layers {
                let output = layer.forward(Tensor::<3>::zeros(dims, &device));
                assert_eq!(output.into_data().shape()[..], [a, b, 10]);
            }
        }
    }
    let on = burn_quant::device();
    let (empty, stock) =
        (Tensor::<3>::zeros([0, 2, 64], &on), nn::LinearConfig::new(64, 10).init(&on));
    assert_eq!(stock.forward(empty.clone()).into_data().shape()[..], [0, 2, 10]);
    assert_eq!(empty.matmul(stock.weight.val().unsqueeze()).into_data().shape()[..], [0, 2, 10]);
}

#[test]
fn a_lookup_gives_the_decoded_rows() {
    for format in formats() {
        let table =
            QEmbedding::from_packed(QTensor::quantize(uneven([37, 300], 10), format).unwrap());
        let indices = Tensor::<2, Int>::from_data([[36, 0, 17], [16, 17, 15]], &device());
        let expected = table.float_weight().select(0, indices.clone().reshape([6]));
        assert_eq!(values(table.forward(indices.clone())), values(expected.clone()), "{format}");
        assert_eq!(values(table.forward(indices.cast(DType::U8))), values(expected), "{format}");
        assert_eq!(table.forward(Tensor::zeros([2, 0], &device())).dims(), [2, 0, 300]);
    }
}

#[test]
fn a_tied_head_multiplies_by_the_table() {
    let table =
        QEmbedding::from_packed(QTensor::quantize(uneven([37, 64], 11), Format::Q6_K).unwrap());
    let hidden = uneven([2, 64], 12);
    let head = QLinear::from_packed(table.packed().unwrap().clone(), None).unwrap();
    assert_eq!(values(head.forward(hidden.clone())), values(table.project(hidden.clone())));
    assert!(
        relative_error(
            table.project(hidden.clone()),
            hidden.matmul(table.float_weight().transpose())
        ) < 5e-4
    );
}

#[test]
fn one_call_packs_every_layer_and_leaves_norms_and_biases_float() {
    let mut model = Model::new();
    model.norm.gamma = Param::from_tensor(uneven([64], 13));
    let (float, params) = (model.run(), model.num_params());
    let bias = |model: &Model| values(model.layers[0].bias.as_ref().unwrap().val());
    let bias_before = bias(&model);

    let report = model.quantize(Format::Q8_0).unwrap();
    let paths: Vec<_> = report.layers.iter().map(|layer| layer.path.as_str()).collect();
    assert_eq!(paths, ["table", "layers.0", "layers.1"]);
    assert_eq!(report.bytes_before(), 4 * (50 * 64 + 2 * 64 * 40));
    assert_eq!(report.layers[0].bytes_after, model.table.packed().unwrap().size_in_bytes());
    assert_eq!(model.formats(), [Some(Format::Q8_0); 3]);
    assert_eq!(values(model.norm.gamma.val()), values(uneven([64], 13)));
    assert_eq!((bias(&model), model.num_params()), (bias_before, params));
    assert!(relative_error(model.run(), float) < 2e-3);
    assert!(model.to_string().contains("format: Q8_0"), "{model}");
}

#[test]
fn quantizing_twice_keeps_the_codes_or_changes_the_format() {
    let mut model = Model::new();
    model.quantize(Format::Q6_K).unwrap();
    let once = model.run();
    model.quantize(Format::Q6_K).unwrap();
    assert_eq!(values(model.run()), values(once.clone()));
    model.quantize(Format::Q8_0).unwrap();
    assert_eq!(model.formats(), [Some(Format::Q8_0); 3]);
    assert!(relative_error(model.run(), once) < 2e-3);
}

#[test]
fn the_compute_mode_reaches_nested_layers_and_survives_burns_module_calls() {
    let mut layers = vec![Some(packed(64, 10, Format::Q4_0))];
    let run = |layers: &[Option<QLinear>]| {
        values(layers[0].as_ref().unwrap().forward(uneven([2, 64], 14)))
    };
    let int8 = run(&layers);
    layers.set_compute(Compute::Exact);
    let exact = run(&[Some(packed(64, 10, Format::Q4_0).with_compute(Compute::Exact))]);
    assert_ne!(exact, int8);
    assert_eq!(run(&layers.no_grad().fork(&device()).to_device(&device()).train().valid()), exact);
}

#[test]
fn gradients_reach_the_input_and_the_bias() {
    for format in formats() {
        let layer = packed(70, 40, format).train();
        let input = Tensor::from_inner(uneven([2, 3, 70], 15)).require_grad();
        let upstream = uneven([2, 3, 40], 16);
        let grads =
            (layer.forward(input.clone()) * Tensor::from_inner(upstream.clone())).sum().backward();

        let expected = linear(upstream.clone(), layer.valid().float_weight().transpose(), None);
        assert!(relative_error(input.grad(&grads).unwrap(), expected) < 1e-11, "{format}");
        let bias = layer.bias.unwrap().grad(&grads).unwrap();
        assert!(
            relative_error(bias, upstream.reshape([6, 40]).sum_dim(0).reshape([40])) < 1e-11,
            "{format}"
        );
    }
}

#[test]
fn layers_made_on_an_autodiff_device_quantize_and_stay_there() {
    let device = device().autodiff();
    let mut layer = QLinearConfig::new(32, 8).init(&device);
    layer.quantize(Format::Q4_0).unwrap();
    assert!(layer.packed().unwrap().device().is_autodiff());
    assert_eq!(layer.forward(Tensor::<2>::ones([1, 32], &device)).dims(), [1, 8]);
}
