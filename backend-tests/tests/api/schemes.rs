//! Burn's own schemes in `QTensor`, the layers and `Packed<Flex>`.

use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::{Autodiff, AutodiffBackend, Flex, TensorMetadata, TensorPrimitive, read_sync};
use burn::module::{Param, Quantizer};
use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot, SafetensorsStore};
use burn::tensor::quantization::{Calibration, QuantScheme};
use burn::tensor::{DType, module::linear};
use burn_quant::{
    Compute, Error, Format, Packed, QEmbedding, QLinear, QLinearConfig, QTensor, QuantizeModule,
    compute,
};

use crate::support::{device, relative_error, uneven, values};

const NAMES: [&str; 8] = [
    "Q8S",
    "Q8F:scale=f32:store=native",
    "Q4F:block=32:scale=f32",
    "Q4S:block=32x1:scale=f16:store=u32@1",
    "Q2F:block=2x8:scale=bf16",
    "E4M3:block=16:scale=f16:global=f32",
    "E5M2:scale=ue8m0:store=packed@0",
    "E2M1:block=16:scale=ue4m3:global=f32:store=packed@1",
];

pub fn scheme(name: &str) -> QuantScheme {
    let Ok(Format::Scheme(scheme)) = name.parse() else { panic!("{name} names no scheme") };
    scheme
}

fn stock_layer(scheme: QuantScheme) -> nn::Linear {
    let layer = nn::Linear {
        weight: Param::from_tensor(uneven([64, 96], 1)),
        bias: Some(Param::from_tensor(uneven([96], 2))),
    };
    let weights = burn::module::ParamGroup::from_ids(vec![layer.weight.id]);
    layer.quantize_weights_group(&mut Quantizer::new(Calibration::MinMax, scheme), weights)
}

#[test]
fn a_schemes_name_leads_back_to_it() {
    for name in NAMES {
        assert_eq!(Format::Scheme(scheme(name)).to_string(), name);
    }
    assert_eq!(Format::Scheme(scheme(NAMES[3])).bits_per_weight(), 4.5);
    for bad in [
        "Q4S:block=300",
        "Q4S:block=0",
        "Q4S:scale=f8",
        "Q4S:global=f32",
        "Q4S:block=1x2x3x4x5x6",
        "Q4S:",
    ] {
        assert!(bad.parse::<Format>().is_err(), "{bad}");
    }
}

#[test]
fn stock_tensors_come_in_and_go_back_code_for_code() {
    for scheme in NAMES.map(scheme) {
        let source = uneven([2, 32, 64], 3);
        let stock = source.clone().quantize_dynamic(&scheme);
        let packed = QTensor::from_tensor(stock.clone()).unwrap();
        assert_eq!(values(packed.dequantize()), values(stock.clone().dequantize()));
        assert_eq!(packed.to_tensor().unwrap().into_data(), stock.to_data());
        assert_eq!(
            QTensor::quantize(source, scheme.into()).unwrap().to_data().unwrap(),
            stock.into_data()
        );
        assert!(
            packed.size_in_bytes() as f64
                <= 1.05 * packed.format().bits_per_weight() / 8.0 * 4096.0
        );
    }
}

#[test]
fn layers_take_what_burns_quantizer_made_by_every_route() {
    for scheme in NAMES.map(scheme) {
        let stock = stock_layer(scheme);
        let mut store = BurnpackStore::from_bytes(None);
        stock.save_into(&mut store).unwrap();
        let mut loaded = QLinearConfig::new(64, 96).init(&device());
        loaded.load_from(&mut store).unwrap();
        let mut ours = QLinear::from(nn::Linear {
            weight: Param::from_tensor(uneven([64, 96], 1)),
            bias: stock.bias.clone(),
        });
        ours.quantize(scheme.into()).unwrap();

        let input = uneven([2, 5, 64], 4);
        let expected = linear(
            input.clone(),
            stock.weight.val().dequantize(),
            stock.bias.as_ref().map(Param::val),
        );
        for layer in [QLinear::from(stock.clone()), loaded, ours] {
            assert_eq!(layer.format(), Some(scheme.into()));
            assert!(relative_error(layer.forward(input.clone()), expected.clone()) < 5e-4);
            let layer = layer.with_compute(Compute::Exact);
            assert!(relative_error(layer.forward(input.clone()), expected.clone()) < 1e-11);
            assert_eq!(
                nn::Linear::from(layer).weight.val().into_data(),
                stock.weight.val().into_data()
            );
        }
    }
}

#[test]
fn burns_quantizer_packs_our_layers_however_often_it_runs() {
    let scheme = scheme("Q4F:block=32:scale=f32");
    let quantize =
        |layer: QLinear| layer.quantize_weights(&mut Quantizer::new(Calibration::MinMax, scheme));
    let once = quantize(QLinearConfig::new(64, 32).with_bias(false).init(&device()));
    assert_eq!(once.format(), Some(scheme.into()));
    assert_eq!(values(quantize(once.clone()).float_weight()), values(once.float_weight()));
}

#[test]
fn layers_in_a_scheme_save_and_load_unchanged_in_either_layout() {
    for (scheme, layout) in
        NAMES.map(scheme).into_iter().zip([nn::LinearLayout::Col, nn::LinearLayout::Row].repeat(4))
    {
        // Ten outputs make a short last block.
        let config = QLinearConfig::new(64, 10).with_layout(layout);
        let (mut layer, mut loaded) = (config.init(&device()), config.init(&device()));
        layer.quantize(scheme.into()).unwrap();
        let mut store = SafetensorsStore::from_bytes(None);
        layer.save_into(&mut store).unwrap();
        loaded.load_quantized(&mut store).unwrap();
        assert_eq!(loaded.format(), Some(scheme.into()));
        assert_eq!(
            values(loaded.forward(uneven([3, 64], 5))),
            values(layer.forward(uneven([3, 64], 5)))
        );
    }
}

#[test]
fn a_column_layout_checkpoint_of_burns_loads_without_a_change() {
    let config = nn::LinearConfig::new(64, 32).with_bias(false).with_layout(nn::LinearLayout::Col);
    let stock = config
        .init(&device())
        .quantize_weights(&mut Quantizer::new(Calibration::MinMax, scheme("Q4F:block=32")));
    let saved = stock.weight.transform_for_save().val().dequantize().transpose();
    let layer = QLinearConfig::new(64, 32)
        .with_bias(false)
        .with_layout(nn::LinearLayout::Col)
        .init(&device());
    assert_eq!(values(layer.load_record(stock.into_record()).float_weight()), values(saved));
}

#[test]
fn a_table_in_a_scheme_looks_up_and_projects() {
    let stock = uneven([40, 64], 6).quantize_dynamic(&scheme("Q4S:block=32"));
    let table = QEmbedding::from(nn::Embedding {
        weight: Param::initialized(Default::default(), stock.clone()),
    });
    let (decoded, indices) = (stock.dequantize(), Tensor::<1, Int>::from_data([39, 2], &device()));
    assert!(table.packed().is_some());
    assert_eq!(
        values(table.forward(indices.clone().unsqueeze())),
        values(decoded.clone().select(0, indices))
    );
    assert!(
        relative_error(
            table.project(uneven([9, 64], 7)),
            uneven([9, 64], 7).matmul(decoded.transpose())
        ) < 5e-4
    );
}

#[test]
fn bad_schemes_and_data_are_errors() {
    let quantize = |values: [f32; 4], name| {
        QTensor::quantize(Tensor::<1>::from_data(values, &device()), scheme(name).into())
    };
    assert!(matches!(quantize([f32::NAN, 1.0, 2.0, 3.0], "Q8S"), Err(Error::NotFinite { .. })));
    assert!(
        quantize([1e7, 1.0, 2.0, 3.0], "Q8S:scale=f16")
            .unwrap_err()
            .to_string()
            .contains("f16 scales")
    );
    assert!(quantize([1.0; 4], "Q8S:store=u32@1").unwrap_err().to_string().contains("packed axis"));
    assert!(matches!(quantize([1.0; 4], "Q8S:block=2x2"), Err(Error::InvalidScheme { .. })));

    let two_level = scheme("Q8S:block=4:scale=f16:global=f32").into();
    let error = QTensor::from_bytes(&[0; 6], [4], two_level, &device()).unwrap_err();
    assert!(matches!(error, Error::ByteLength { expected: 10, found: 6, .. }), "{error}");
    assert!(
        QTensor::from_bytes(&[0xff; 10], [4], two_level, &device())
            .unwrap_err()
            .to_string()
            .contains("NaN")
    );

    assert!(matches!(QTensor::from_tensor(uneven([4], 8)), Err(Error::NotAScheme(_))));
    assert!(matches!(
        QTensor::quantize(uneven([32], 9), Format::Q4_0).unwrap().to_data(),
        Err(Error::NotAScheme(_))
    ));
    let vector = quantize([1.0; 4], "Q8S").unwrap().to_data().unwrap();
    assert!(matches!(QTensor::<2>::from_data(&vector, &device()), Err(Error::InvalidShape { .. })));
}

fn floats<B: burn::backend::Backend, const D: usize>(tensor: Tensor<D>) -> B::FloatTensorPrimitive {
    B::float_from_data(tensor.into_data(), &Default::default())
}

#[test]
fn the_backend_keeps_codes_packed_and_moves_weights_without_copying() {
    type B = Packed<Flex>;
    let weight = B::quantize_dynamic(
        floats::<B, 2>(uneven([512, 1024], 10)),
        &scheme("Q4F:block=32:scale=f16"),
    );
    assert_eq!(weight.size_in_bytes(), 512 * 1024 * 9 / 16 + 4);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let allocated =
        |work: &(dyn Fn() + Sync)| pool.install(|| allocation_counter::measure(work).bytes_max);

    let moved = || B::q_reshape(B::q_transpose(weight.clone()), [1, 1024, 1, 512].into());
    assert!(allocated(&|| drop(moved())) < 2048);
    assert!(allocated(&|| drop(B::q_reshape(weight.clone(), [2, 256, 1024].into()))) < 2048);
    let input = floats::<B, 2>(uneven([2, 512], 11));
    let product = || {
        drop(B::q_matmul(
            TensorPrimitive::Float(input.clone()),
            TensorPrimitive::QFloat(weight.clone()),
        ))
    };
    assert!(allocated(&product) < 128 * 1024);
    assert!(allocated(&|| drop(B::q_slice(weight.clone(), &[(7..9).into()]))) < 128 * 1024);
}

#[test]
#[should_panic(expected = "cannot be expanded")]
fn the_backend_expands_only_axes_of_length_one() {
    type B = Packed<Flex>;
    B::q_expand(
        B::quantize_dynamic(floats::<B, 2>(uneven([2, 3], 1)), &scheme("Q8S")),
        [3, 2].into(),
    );
}

#[test]
fn joining_under_a_larger_global_scale_moves_a_value_by_half_a_step_at_most() {
    type B = Packed<Flex>;
    let two_level = scheme("E2M1:block=16:scale=ue4m3:global=f32");
    let packed =
        |size: f32| B::quantize_dynamic(floats::<B, 2>(uneven([2, 16], 1) * size), &two_level);
    let decoded = |packed| {
        Tensor::<2>::from_primitive::<Flex>(B::dequantize(packed, burn::tensor::FloatDType::F32))
    };
    for size in [1.3, 7.0, 500.0] {
        let joined = decoded(B::q_cat(vec![packed(1.0), packed(size)], 0));
        assert_eq!(values(joined.clone().narrow(0, 2, 2)), values(decoded(packed(size))));
        let before = decoded(packed(1.0));
        // E2M1's widest step is a third of its range, and the scale rounds up by an eighth at most.
        let moved = (joined.narrow(0, 0, 2) - before.clone()).abs() / before.abs().max_dim(1);
        assert!(moved.max().into_scalar::<f32>() <= 1.125 / 6.0, "{size}");
    }
}

#[test]
fn the_backend_rounds_activations_only_when_asked_to() {
    fn product<B: burn::backend::Backend>() -> Tensor<2> {
        let weight =
            B::quantize_dynamic(floats::<B, 2>(uneven([256, 64], 12)), &scheme("Q8S:block=32x1"));
        let output = B::q_matmul(
            TensorPrimitive::Float(floats::<B, 2>(uneven([16, 256], 13))),
            TensorPrimitive::QFloat(weight),
        );
        Tensor::from_data(read_sync(B::float_into_data(output.tensor())).unwrap(), &device())
    }
    assert!(relative_error(product::<Packed<Flex>>(), product::<Flex>()) < 1e-11);
    assert!(
        (1e-7..5e-4)
            .contains(&relative_error(product::<Packed<Flex, compute::Int8>>(), product::<Flex>()))
    );
}

#[test]
fn gradients_pass_through_the_backend_under_autodiff() {
    type B = Autodiff<Packed<Flex>>;
    let weight = B::quantize_dynamic(floats::<B, 2>(uneven([64, 32], 14)), &scheme("Q4F:block=32"));
    let input = B::float_set_require_grad(floats::<B, 2>(uneven([1, 64], 15)), true);
    let output =
        B::q_matmul(TensorPrimitive::Float(input.clone()), TensorPrimitive::QFloat(weight.clone()));
    assert_eq!(output.dtype(), DType::F32);
    let gradient = B::grad(&input, &B::backward(B::float_sum(output.tensor()))).unwrap();
    let decoded =
        Tensor::<2>::from_primitive::<Flex>(Packed::<Flex>::dequantize(weight, DType::F32.into()));
    assert!(
        relative_error(
            Tensor::<2>::from_primitive::<Flex>(gradient),
            decoded.sum_dim(1).transpose()
        ) < 1e-11
    );
}
