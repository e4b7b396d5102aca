//! Bad input gets an error that names the cause.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::s;
use burn_quant::{
    Error, Format, QEmbeddingConfig, QLinear, QLinearConfig, QTensor, QuantizeModule,
};

use crate::support::{Model, block_formats, device, formats, uneven};

#[test]
fn an_unknown_format_lists_the_valid_ones() {
    let message = "q4_9".parse::<Format>().unwrap_err().to_string();
    assert!(
        message.contains("\"q4_9\"")
            && formats().all(|format| message.contains(&format.to_string())),
        "{message}"
    );
}

#[test]
fn nan_and_infinity_are_refused_with_their_place() {
    for (format, bad) in
        formats().flat_map(|format| [(format, f32::NAN), (format, f32::NEG_INFINITY)])
    {
        let source = uneven([2, 20, 40], 1).slice_fill(s![1, 18.., 33], bad);
        let error = QTensor::quantize(source, format).unwrap_err();
        assert!(
            matches!(&error, Error::NotFinite { position, .. } if position == &[1, 18, 33]),
            "{error}"
        );
    }
}

#[test]
fn a_value_beyond_the_scales_names_their_type() {
    for format in block_formats() {
        let error =
            QTensor::quantize(Tensor::<1>::from_data([3e38, 1.0, 2.0, 3.0], &device()), format)
                .unwrap_err();
        let scales = match format {
            Format::MXFP4 => "e8m0 scales",
            Format::NVFP4 => "ue4m3 scales",
            _ => "f16 scales",
        };
        assert!(error.to_string().contains(scales), "{error}");
    }
    for format in [Format::Q4_0, Format::Q8_0, Format::F16] {
        let error =
            QTensor::quantize(Tensor::<1>::from_data([1e7], &device()), format).unwrap_err();
        assert!(matches!(error, Error::TooLarge { .. }), "{error}");
    }
}

#[test]
fn the_largest_floats_stay_finite_or_are_refused() {
    let others = "NF4 NF4:double NF4:zero FP4:double:zero FP8 Q8S Q4F:block=16:scale=bf16 Q2S:scale=ue8m0 \
        E5M2 E4M3:scale=bf16 E2M1:block=16:scale=ue4m3:global=f32";
    let formats =
        crate::support::formats().chain(others.split(' ').map(|name| name.parse().unwrap()));
    for format in formats {
        for (large, other) in [1.0, 0.5, 0.2]
            .into_iter()
            .flat_map(|share| [0.0, -1.0, 1.0].map(|other| (share * f32::MAX, other)))
        {
            let source =
                Tensor::<2>::full([2, 256], other * large, &device()).slice_fill(s![.., 3], large);
            if let Ok(packed) = QTensor::quantize(source, format) {
                assert!(
                    packed.dequantize().is_finite().all().into_scalar::<bool>(),
                    "{format}: {large:e} among {other}"
                );
            }
        }
    }
}

#[test]
fn a_bad_weight_names_its_layer_and_leaves_the_module_float() {
    let mut model = Model::new();
    let weight = Param::from_tensor(uneven([40, 64], 2).slice_fill(s![3, 5], f32::NAN));
    model.layers[1] = nn::Linear { weight, bias: None }.into();
    let message = model.quantize(Format::Q4_0).unwrap_err().to_string();
    assert!(message.contains("\"layers.1\"") && message.contains("NaN"), "{message}");
    assert_eq!(model.formats(), [None; 3]);
}

#[test]
fn a_module_with_nothing_to_quantize_says_so() {
    assert_eq!(
        nn::LinearConfig::new(32, 32).init(&device()).quantize(Format::Q4_0),
        Err(Error::NoLayers)
    );
}

#[test]
fn bytes_that_do_not_fit_or_decode_are_refused() {
    let read = |bytes: &[u8], dims, format| {
        QTensor::<2>::from_bytes(bytes, dims, format, &device()).unwrap_err()
    };
    assert!(matches!(
        read(&[0; 35], [2, 32], Format::Q4_0),
        Error::ByteLength { expected: 36, found: 35, .. }
    ));
    assert!(matches!(read(&[], [usize::MAX, 2], Format::Q4_0), Error::InvalidShape { .. }));
    // All bytes are finite in NVFP4, as ggml reads it.
    for format in formats().filter(|&format| format != Format::NVFP4) {
        let mut bytes = QTensor::quantize(uneven([20, 256], 3), format).unwrap().to_bytes();
        let last_row = bytes.len() / 20 * 19;
        bytes[last_row..].fill(0xff);
        assert!(
            matches!(read(&bytes, [20, 256], format), Error::NotFiniteData { row: 19, .. }),
            "{format}"
        );
    }
}

#[test]
fn mismatched_shapes_are_refused_float_or_packed() {
    let mut layer = QLinearConfig::new(64, 10).init(&device());
    for _ in 0..2 {
        let error = layer.try_forward(uneven([2, 10], 4)).unwrap_err();
        assert!(
            matches!(&error, Error::ShapeMismatch { shape, expected: 64, .. } if shape == &[2, 10]),
            "{error}"
        );
        layer.quantize(Format::Q4_0).unwrap();
    }
    let error =
        QLinear::from_packed(layer.packed().unwrap().clone(), Some(uneven([64], 5))).unwrap_err();
    assert!(error.to_string().contains("bias"), "{error}");
}

#[test]
#[should_panic(
    expected = "QLinear::forward: the input has shape [2, 10], but its last axis must be 64"
)]
fn forward_panics_with_the_cause() {
    QLinearConfig::new(64, 10).init(&device()).forward(uneven([2, 10], 6));
}

#[test]
fn an_index_out_of_range_is_refused_float_or_packed() {
    let mut table = QEmbeddingConfig::new(10, 32).init(&device());
    for _ in 0..2 {
        // Row 10 exists in memory, as padding.
        for bad in [10, -1] {
            let error = table.try_forward(Tensor::from_data([[0, bad]], &device())).unwrap_err();
            assert!(
                matches!(error, Error::IndexOutOfRange { index, rows: 10, .. } if index == bad.into()),
                "{error}"
            );
        }
        table.quantize(Format::Q4_0).unwrap();
    }
}
