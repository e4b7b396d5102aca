//! Weights that are split among several devices.

use burn::store::BurnpackStore;
use burn_quant::checkpoint::Loader;
use burn_quant::testing::parts;
use burn_quant::transformer::{project, project_gated};
use burn_quant::{QExperts, QLinear, QLinearConfig, QTensor, device_across};

use super::training::{layers, loss, trained, with_burns, with_ours};
use super::*;
use crate::rows;
use crate::support::{Scratch, assert_refused, stored, values};

fn across(count: usize) -> Device {
    device_across(&vec![Device::flex(); count]).unwrap()
}

/// With those whose rows share something, and one that is too small to cut.
fn matrices() -> Vec<QTensor> {
    let names = [
        "NF4:double",
        "FP4:block=22:double:zero",
        "INT4:group=32:ordered",
        "E4M3:block=3x5:scale=bf16",
        "rotated8",
        "trellis3",
        "trellis4:graded",
    ];
    let mut all = rows::matrices();
    all.extend(names.map(|name| rows::packed(name, [300, 96], 6)));
    all.push(rows::packed("Q4S:block=32x1", [320, 80], 4).transpose().unwrap());
    all.push(rows::packed("Q4_0", [5, 32], 7));
    all
}

/// One channel is so large that it stays float.
fn with_outliers(rows: usize, cols: usize) -> Tensor<2> {
    uneven([rows, cols], 8).slice_fill([0..1, 3..4], 300.0)
}

/// Every format on `device` has the bytes and values that it has on the CPU, and the same products.
pub fn assert_as_on_the_cpu(device: &Device) {
    for matrix in matrices() {
        let ([len, cols], format) = (matrix.dims(), matrix.format());
        let moved = matrix.clone().to_device(device);
        assert_eq!((moved.device(), moved.format()), (device.clone(), format));
        assert_eq!(moved.to_bytes(), matrix.to_bytes(), "{format}");
        assert_eq!(values(moved.dequantize()), values(matrix.dequantize()), "{format}");

        let picked = |table: &QTensor| {
            let indices =
                Tensor::from_data([len as i32 - 1, 0, len as i32 / 2, 0], &table.device());
            values(table.select_rows(indices).unwrap())
        };
        assert_eq!(picked(&moved), picked(&matrix), "{format}");
        for rows in [len / 4..len, 16.min(len - 1)..len] {
            let [own, expected] =
                [&moved, &matrix].map(|one| one.slice_rows(rows.clone()).unwrap());
            assert_eq!(own.to_bytes(), expected.to_bytes(), "{format}, rows {rows:?}");
        }

        for (rows, compute) in
            [(1, Compute::Int8), (9, Compute::Int8), (3, Compute::Exact), (2, Compute::Fp8)]
        {
            let [actual, expected] = [&moved, &matrix].map(|weight| {
                weight
                    .linear(with_outliers(rows, cols).to_device(&weight.device()), compute)
                    .unwrap()
            });
            // The integer kernel takes a scheme that lies turned only if it has whole tiles, which a part may have.
            let may_round =
                matches!(format, Format::Scheme(_)) && len % 16 != 0 && compute == Compute::Int8;
            assert_close(
                actual,
                expected,
                if may_round { INT8 } else { 0.0 },
                (format, rows, compute),
            );
        }
        assert_eq!(moved.to_device(&Device::flex()).to_bytes(), matrix.to_bytes(), "{format}");
    }
}

pub fn assert_stock_layers_run(device: &Device) {
    for name in ["Q4_0", "NF4:double", "Q8S:block=32", "rotated8"] {
        let model = |device| packed(Stock::new(device), name.parse().unwrap(), Compute::Exact);
        let (own, expected) = (model(device), model(&burn_quant::device()));
        assert_eq!(formats_of(&own), formats_of(&expected));
        assert_close(own.run(), expected.run(), EXACT, name);
        assert_eq!(
            saved(&own).get_bytes().unwrap().len(),
            saved(&expected).get_bytes().unwrap().len()
        );
        let mut loaded = Stock::new(device);
        loaded
            .load_quantized(&mut BurnpackStore::from_bytes(saved(&own).get_bytes().ok()))
            .unwrap();
        assert_close(loaded.run(), own.run(), 0.0, name);
    }
}

pub fn assert_adapters_train(device: &Device) {
    for attach in [with_ours, with_burns] {
        let start = attach(layers(device, 64, Compute::Exact));
        let (expected, actual) = (trained(decoded(&start), 10), trained(start.clone(), 10));
        assert!(loss(&actual).into_scalar::<f32>() < 0.5 * loss(&start).into_scalar::<f32>());
        assert_close(loss(&actual), loss(&expected), 1e-6, "the loss");
        assert_eq!(formats_of(&actual.valid()), [Some(Format::NF4); 2]);
    }
}

#[test]
fn every_format_gives_what_one_device_does() {
    [2, 3].into_iter().for_each(|count| assert_as_on_the_cpu(&across(count)));
}

#[test]
fn stock_layers_run_and_are_saved() {
    assert_stock_layers_run(&across(2));
}

#[test]
fn adapters_train() {
    assert_adapters_train(&across(3));
}

#[test]
fn each_member_gets_about_its_share() {
    for name in ["Q4_K", "NF4", "Q4S:block=32", "trellis3"] {
        let whole = rows::packed(name, [1000, 256], 1);
        let sizes =
            Vec::from_iter(parts(&whole.clone().to_device(&across(3))).iter().map(|part| part.1));
        assert!(
            sizes.len() == 3 && sizes.iter().all(|size| size * 100 < whole.size_in_bytes() * 35),
            "{name}: {sizes:?}"
        );
    }
}

#[test]
fn a_loader_splits_each_weight_as_it_comes() {
    let (scratch, device) = (Scratch::new(), across(2));
    let file = scratch
        .checkpoint("layer.gguf", vec![stored("weight", uneven([96, 256], 1), Format::Q4_K)]);
    let [own, expected] = [&device, &Device::flex()].map(|device| {
        let mut layer = QLinearConfig::new(256, 96).with_bias(false).init(device);
        Loader::new().plan(&file, &layer).unwrap().load(&file, &mut layer).unwrap();
        layer
    });
    assert_eq!(parts(own.packed().unwrap()).len(), 2);
    let run = |layer: &QLinear, device| values(layer.forward(on(device, [3, 256], 2)));
    assert_eq!(run(&own, &device), run(&expected, &Device::flex()));
}

#[test]
fn a_transformers_projections_and_experts_are_those_of_one_device() {
    let run = |device: &Device| {
        let layer = |seed, name| {
            QLinear::from_packed(rows::packed(name, [80, 256], seed).to_device(device), None)
                .unwrap()
        };
        let (gate, up, input) =
            (layer(1, "Q4_K"), layer(2, "Q6_K"), with_outliers(2, 256).to_device(device));
        let mut outputs = project([&gate, &up], input.clone()).unwrap().to_vec();
        outputs.push(project_gated(&gate, &up, input).unwrap());
        values(Tensor::cat(outputs, 0))
    };
    assert_eq!(run(&across(2)), run(&Device::flex()));

    let experts = |device: &Device| {
        let stack =
            QTensor::quantize(uneven([3, 32, 64], 3), Format::Q4_0).unwrap().to_device(device);
        let chosen = Tensor::from_data([[2, 0], [1, 2]], device);
        QExperts::from_packed(stack, None).unwrap().forward(on(device, [2, 64], 4), chosen)
    };
    assert_close(experts(&across(2)), experts(&Device::flex()), EXACT, "experts");
}

#[test]
fn a_list_names_one_device_and_bad_input_is_refused() {
    assert_eq!(across(2), device_across(&[device(), Device::flex()]).unwrap());
    assert!(across(1) == device() && across(2) != device() && across(2) != across(3));
    assert!(device_across(&[Device::flex().autodiff(), Device::flex()]).unwrap().is_autodiff());
    assert_refused(device_across(&[]), &["no devices"]);

    let weight = rows::packed("Q4_0", [64, 32], 1).to_device(&across(2));
    assert_refused(weight.linear(on(&device(), [1, 32], 1), Compute::Int8), &["weight is on"]);
    assert_refused(weight.select_rows(Tensor::from_data([64], &across(2))), &["64"]);
    assert_eq!(
        weight.linear(Tensor::<2>::zeros([0, 32], &across(2)), Compute::Int8).unwrap().dims(),
        [0, 64]
    );
}
