//! Slices and joins of a packed matrix's rows.

use burn::prelude::*;
use burn::store::BurnpackStore;
use burn_quant::{Compute, Format, QLinear, QTensor, QuantizeModule};

use crate::support::{
    allocations, assert_refused, bare_layer, device, formats, open, relative_error, uneven, values,
};

const ROWS: usize = 70;

pub fn packed(name: &str, dims: [usize; 2], seed: u64) -> QTensor {
    QTensor::quantize(uneven(dims, seed), name.parse().unwrap()).unwrap()
}

/// Matrices whose blocks stay within rows. Those that cannot be encoded repeat a file's rows.
pub fn matrices() -> Vec<QTensor> {
    let others = [
        "NF4",
        "FP4:block=32:zero",
        "FP8",
        "Q4S:block=32",
        "Q8S",
        "E2M1:block=16:scale=ue4m3:global=f32",
    ];
    let names = formats().map(|format| format.to_string()).chain(others.map(str::to_owned));
    let mut all = Vec::from_iter(names.map(|name| packed(&name, [ROWS, 320], 1)));
    all.extend([packed("Q4_K", [300, 77], 2), packed("NF4:block=row", [ROWS, 33], 3)]);
    all.push(packed("Q4S:block=32x1", [320, ROWS], 4).transpose().unwrap());
    all.push(packed("Q5_0", [ROWS, 64], 5).with_scale(0.25).unwrap());
    let file = open("every-type.gguf");
    for format in Format::GGUF.iter().filter(|format| !format.can_encode()) {
        let rows = file.read_packed(&format.to_string().to_lowercase(), &device()).unwrap();
        let [len, cols] = rows.dims();
        let bytes = rows.to_bytes().repeat(ROWS / len + 1);
        all.push(
            QTensor::from_bytes(&bytes, [(ROWS / len + 1) * len, cols], *format, &device())
                .unwrap(),
        );
    }
    all
}

#[test]
fn a_slice_has_the_values_products_and_bytes_of_its_rows() {
    for matrix in matrices() {
        let [len, cols] = matrix.dims();
        for rows in [0..len, 0..16, 16..48, 32..37, 48..len, 3..40, 17..len] {
            let (slice, what) =
                (matrix.slice_rows(rows.clone()).unwrap(), format!("{matrix:?} {rows:?}"));
            let expected = matrix.dequantize().narrow(0, rows.start, rows.len());
            assert_eq!(
                (slice.format(), slice.dims()),
                (matrix.format(), [rows.len(), cols]),
                "{what}"
            );
            assert_eq!(values(slice.dequantize()), values(expected.clone()), "{what}");
            let last = Tensor::from_data([rows.len() as i64 - 1], &device());
            assert_eq!(
                values(slice.select_rows(last.clone()).unwrap()),
                values(expected.select(0, last))
            );

            let own =
                QTensor::from_bytes(&slice.to_bytes(), slice.dims(), slice.format(), &device());
            let own = own.unwrap().with_scale(matrix.scale()).unwrap();
            assert_eq!(values(own.dequantize()), values(slice.dequantize()), "{what}");
            assert!(slice.size_in_bytes() == own.size_in_bytes() || rows.len() == len, "{what}");
            for (batch, compute) in [(1, Compute::Int8), (9, Compute::Int8), (9, Compute::Exact)] {
                let product =
                    |weight: &QTensor| weight.linear(uneven([batch, cols], 6), compute).unwrap();
                let error = relative_error(
                    product(&slice),
                    product(&matrix).narrow(1, rows.start, rows.len()),
                );
                assert!(
                    error < if compute == Compute::Exact { 1e-12 } else { 5e-4 },
                    "{what}: {error}"
                );
            }
        }
    }
}

#[test]
fn slices_join_to_the_same_bytes() {
    for matrix in matrices() {
        let len = matrix.dims()[0];
        let parts =
            [0..5, 5..5, 5..32, 32..53, 53..len].map(|rows| matrix.slice_rows(rows).unwrap());
        let joined = QTensor::cat(&parts).unwrap();
        assert_eq!(
            (joined.format(), joined.dims(), joined.scale()),
            (matrix.format(), matrix.dims(), matrix.scale())
        );
        assert!(joined.to_bytes() == matrix.to_bytes(), "{matrix:?}");
    }
}

#[test]
fn a_slice_that_starts_a_tile_copies_nothing() {
    for name in ["Q4_K", "F16", "NF4", "Q4S:block=32"] {
        let matrix = packed(name, [512, 512], 7);
        let peak = allocations(|| drop(matrix.slice_rows(256..500).unwrap())).bytes_max;
        assert!(peak < 4096, "{name}: {peak}");
    }
}

#[test]
fn double_quantized_rows_keep_their_values_under_f32_scales() {
    let parts = [8, 9].map(|seed| packed("NF4:double:zero", [40, 640], seed));
    let joined = QTensor::cat(&parts).unwrap();
    assert_eq!(joined.format(), "NF4:zero".parse().unwrap());
    assert_eq!(
        values(joined.dequantize()),
        values(Tensor::cat(parts.each_ref().map(QTensor::dequantize).into(), 0))
    );
    let slice = parts[0].slice_rows(16..32).unwrap();
    assert_eq!(values(slice.dequantize()), values(parts[0].dequantize().narrow(0, 16, 16)));
}

#[test]
fn blocks_that_cross_rows_are_encoded_again_only_where_they_are_cut() {
    for (name, whole, cut) in [("NF4", 16..20, 3..20), ("Q8S:block=4x8", 4..12, 3..20)] {
        let matrix = packed(name, [24, 100], 10);
        for (rows, bound) in [(whole, 0.0), (cut, if name == "NF4" { 0.02 } else { 1e-4 })] {
            let slice = matrix.slice_rows(rows.clone()).unwrap();
            let error = relative_error(
                slice.dequantize(),
                matrix.dequantize().narrow(0, rows.start, rows.len()),
            );
            assert!(
                slice.format() == matrix.format() && error <= bound,
                "{name} {rows:?}: {error}"
            );
        }
    }
}

#[test]
fn a_layer_from_a_slice_trains_and_is_saved_as_its_own_rows() {
    for (name, device) in [("Q4_K", device()), ("NF4", burn_quant::device())] {
        let matrix = packed(name, [64, 256], 11).to_device(&device);
        let layer = QLinear::from_packed(matrix.slice_rows(16..37).unwrap(), None).unwrap();
        let input = Tensor::from_inner(uneven([2, 256], 12).to_device(&device)).require_grad();
        let gradient =
            input.grad(&layer.clone().train().forward(input.clone()).sum().backward()).unwrap();
        let expected = matrix.dequantize().narrow(0, 16, 21).sum_dim(0).repeat_dim(0, 2);
        assert!(relative_error(gradient, expected) < 1e-12, "{name}");

        let (mut store, mut loaded) = (BurnpackStore::from_bytes(None), bare_layer(256, 21));
        layer.save_quantized(&mut store).unwrap();
        loaded.load_quantized(&mut store).unwrap();
        assert_eq!(
            values(loaded.packed().unwrap().dequantize()),
            values(layer.packed().unwrap().dequantize())
        );
    }
}

#[test]
fn ranges_and_matrices_that_do_not_fit_are_refused() {
    let matrix = packed("Q4_0", [8, 64], 13);
    assert_refused(matrix.slice_rows(4..9), &["4..9", "8 rows"]);
    assert_refused(matrix.slice_rows(std::ops::Range { start: 5, end: 4 }), &["5..4"]);
    assert_refused(QTensor::cat(&[]), &["no matrix"]);
    let with = |other| QTensor::cat(&[matrix.clone(), other]);
    assert_refused(with(packed("Q8_0", [8, 64], 14)), &["Q4_0", "Q8_0"]);
    assert_refused(with(packed("Q4_0", [8, 32], 15)), &["[8, 32]", "64"]);
    assert_refused(with(matrix.clone().with_scale(2.0).unwrap()), &["scale 2"]);
    assert_refused(with(matrix.clone().to_device(&burn_quant::device())), &["is on"]);
}

#[test]
fn rotated_rows_keep_their_bytes_unless_they_come_from_several_matrices() {
    let [a, b] =
        [1, 2].map(|seed| QTensor::quantize(uneven([40, 75], seed), Format::Rotated8).unwrap());
    let parts = [0..16, 16..21, 21..40].map(|rows| a.slice_rows(rows).unwrap());
    assert_eq!(values(parts[1].dequantize()), values(a.dequantize().narrow(0, 16, 5)));
    assert_eq!(QTensor::cat(&parts).unwrap().to_bytes(), a.to_bytes());
    let expected = Tensor::cat(vec![a.dequantize(), b.dequantize()], 0);
    assert!(relative_error(QTensor::cat(&[a, b]).unwrap().dequantize(), expected) < 1e-4);
}
