//! Bytes and values, against those of ggml's own tools.

use burn::prelude::*;
use burn::tensor::{DType, s};
use burn_quant::{Compute, Format, QTensor};
use safetensors::SafeTensors;

use crate::support::{block_formats, device, fixture, formats, relative_error, uneven, values};

const DIMS: [usize; 2] = [5, 768];

fn stored(file: &str, name: &str) -> Vec<u8> {
    let file = std::fs::read(fixture(file)).unwrap();
    SafeTensors::deserialize(&file).unwrap().tensor(name).unwrap().data().to_vec()
}

fn fixture_name(format: Format) -> String {
    if format == Format::F32 { "source".to_owned() } else { format.to_string().to_lowercase() }
}

fn ggml_bytes(format: Format) -> Vec<u8> {
    stored("every-type.blocks.safetensors", &fixture_name(format))
}

fn ggml_values(format: Format) -> Tensor<2> {
    let bytes = stored("every-type.expected.safetensors", &fixture_name(format));
    Tensor::from_data(TensorData::from_bytes_vec(bytes, DIMS, DType::F32), &device())
}

fn bits(tensor: Tensor<2>) -> Vec<u32> {
    values(tensor).into_iter().map(f32::to_bits).collect()
}

#[test]
fn decoding_equals_ggmls_bit_for_bit() {
    for &format in Format::GGUF {
        let packed = QTensor::from_bytes(&ggml_bytes(format), DIMS, format, &device()).unwrap();
        assert_eq!(bits(packed.dequantize()), bits(ggml_values(format)), "{format}");
    }
}

#[test]
fn ggmls_bytes_come_back_unchanged() {
    for &format in Format::GGUF {
        let bytes = ggml_bytes(format);
        assert_eq!(
            QTensor::from_bytes(&bytes, DIMS, format, &device()).unwrap().to_bytes(),
            bytes,
            "{format}"
        );
        assert_eq!(8.0 * bytes.len() as f64, format.bits_per_weight() * (5.0 * 768.0), "{format}");
    }
}

#[test]
fn encoding_leaves_no_more_error_than_ggmls_in_any_row() {
    let source = ggml_values(Format::F32);
    let row_errors = |decoded: Tensor<2>| values((decoded - source.clone()).square().sum_dim(1));
    for format in formats() {
        let ours = row_errors(QTensor::quantize(source.clone(), format).unwrap().dequantize());
        let theirs = row_errors(ggml_values(format));
        assert!(
            ours.iter().zip(&theirs).all(|(ours, theirs)| ours <= theirs),
            "{format}: {ours:?} for {theirs:?}"
        );
    }
}

#[test]
fn short_last_blocks_are_as_accurate_as_whole_ones_and_survive_their_bytes() {
    for format in formats() {
        let error = |source: Tensor<2>| {
            let packed = QTensor::quantize(source.clone(), format).unwrap();
            let again =
                QTensor::from_bytes(&packed.to_bytes(), packed.dims(), format, &device()).unwrap();
            assert_eq!(bits(again.dequantize()), bits(packed.dequantize()), "{format}");
            relative_error(packed.dequantize(), source)
        };
        let whole = error(uneven([33, 512], 1));
        for cols in [10, 33, 300, 576] {
            assert!(error(uneven([33, cols], 2)) <= 1.3 * whole, "{format}, {cols} columns");
        }
    }
}

#[test]
fn views_and_half_types_encode_as_their_contiguous_f32_copy_does() {
    let copy = |view: Tensor<2>| {
        Tensor::<2>::from_data(TensorData::new(values(view.clone()), view.dims()), &device())
    };
    let source = uneven([96, 80], 3);
    let views = [
        source.clone().transpose(),
        source.clone().slice(s![1..;3, 2..;2]),
        source.clone().flip([1]),
        source.clone().cast(DType::F16).transpose(),
        source.clone().cast(DType::BF16),
        source.cast(DType::F64),
    ];
    for (format, view) in formats().flat_map(|format| views.iter().map(move |view| (format, view)))
    {
        let bytes = |tensor| QTensor::quantize(tensor, format).unwrap().to_bytes();
        assert_eq!(bytes(view.clone()), bytes(copy(view.clone())), "{format}");
    }
}

#[test]
fn leading_axes_count_as_rows() {
    let source = uneven([2, 3, 64], 4);
    let deep = QTensor::quantize(source.clone(), Format::Q8_0).unwrap();
    let flat = QTensor::quantize(source.reshape([6, 64]), Format::Q8_0).unwrap();
    assert_eq!(deep.dequantize().dims(), [2, 3, 64]);
    assert_eq!(values(deep.dequantize()), values(flat.dequantize()));
    assert_eq!(deep.dequantize_as(DType::BF16.into()).dtype(), DType::BF16);
}

#[test]
fn an_all_zero_row_stays_exactly_zero() {
    let source = uneven([3, 300], 5).slice_fill(s![1, ..], 0.0);
    for format in formats() {
        let packed = QTensor::quantize(source.clone(), format).unwrap();
        assert_eq!(values(packed.dequantize())[300..600], [0.0; 300], "{format}");
        assert_eq!(
            values(packed.linear(uneven([300], 6), Compute::Int8).unwrap())[1],
            0.0,
            "{format}"
        );
    }
}

fn error_of(source: Tensor<2>, format: Format) -> f64 {
    relative_error(QTensor::quantize(source.clone(), format).unwrap().dequantize(), source)
}

/// The formats that leave more than 1% of error on any weights, with what they may leave.
fn coarse_bound(format: Format) -> Option<f64> {
    match format {
        Format::Q2_K => Some(0.1),
        Format::Q3_K => Some(0.03),
        Format::MXFP4 => Some(0.02),
        _ => None,
    }
}

#[test]
fn tiny_values_stay_finite_and_never_gain_error() {
    for (format, size) in
        formats().flat_map(|format| [1e-4, 1e-7, 1e-20, 1e-40].map(|size| (format, size)))
    {
        let error = error_of(uneven([4, 256], 7) * size, format);
        let representable = size == 1e-4;
        assert!(
            error <= if representable { 2.0 * coarse_bound(format).unwrap_or(0.01) } else { 1.0 },
            "{format} at {size:e}: {error}"
        );
    }
}

#[test]
fn large_constant_and_one_sided_rows_are_kept() {
    for format in block_formats() {
        let large = match format {
            Format::Q4_1 | Format::Q5_1 => 6e4,
            Format::NVFP4 => 2e3,
            Format::MXFP4 => 1e38,
            _ => 3e5,
        };
        for source in [
            uneven([2, 256], 8) * large,
            Tensor::full([2, 256], -0.37, &device()),
            uneven([2, 256], 9).abs() + 1.0,
        ] {
            let error = error_of(source, format);
            assert!(error < coarse_bound(format).unwrap_or(0.01), "{format}: {error}");
        }
    }
}

#[test]
fn ternary_weights_keep_their_three_values() {
    let source = (uneven([4, 256], 10) * 20.0).round().clamp(-1.0, 1.0) * 0.3;
    // These can place all three on levels, so only the f16 scales round.
    for format in [Format::Q4_0, Format::Q8_0, Format::Q4_K] {
        let error = relative_error(
            QTensor::quantize(source.clone(), format).unwrap().dequantize(),
            source.clone(),
        );
        assert!(error < 2e-6, "{format}: {error}");
    }
}

#[test]
fn empty_shapes_give_empty_tensors() {
    for (format, dims) in
        formats().flat_map(|format| [[0, 32], [4, 0], [0, 0]].map(|dims| (format, dims)))
    {
        let packed = QTensor::quantize(Tensor::<2>::zeros(dims, &device()), format).unwrap();
        assert_eq!((packed.dequantize().dims(), packed.to_bytes().len()), (dims, 0));
        let output =
            packed.linear(Tensor::<2>::ones([3, dims[1]], &device()), Compute::Int8).unwrap();
        assert_eq!(values(output), vec![0.0; 3 * dims[0]]);
    }
}

#[test]
fn names_parse_however_they_are_typed() {
    for format in formats() {
        let typed = format!(" {} ", format.to_string().to_lowercase().replace('_', "-"));
        assert_eq!(typed.parse(), Ok(format));
    }
}
