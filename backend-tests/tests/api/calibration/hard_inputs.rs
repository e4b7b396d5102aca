use burn_quant::Prediction;

use super::*;

#[test]
fn feedback_is_never_worse_on_the_inputs_that_it_saw() {
    let (layer, usual) = (layer(256, 20), activations(300, 256, 1));
    let by_channel = |size: fn(usize) -> f32| {
        let sizes = TensorData::new((0..256).map(size).collect(), [1, 256]);
        usual.clone() * Tensor::from_data(sizes, &device())
    };
    let cases = [
        ("mostly zero", by_channel(|channel| f32::from(channel % 5 == 0))),
        ("outliers", by_channel(|channel| if channel % 100 == 3 { 1e6 } else { 1.0 })),
        ("tiny", usual.clone() * 1e-12),
        ("huge", usual.clone() * 1e12),
        ("one sample", activations(1, 256, 1)),
        ("few samples", activations(20, 256, 1)),
        ("one direction", Tensor::ones([50, 256], &device())),
        ("unrelated", noise([3000, 256], 1)),
    ];
    for (name, x) in cases {
        let [squares, whole] = [false, true].map(|feedback| collect(&layer, &x, feedback));
        for format in [Format::Q4_0, Format::Q4_1, Format::Q2_K, Format::IQ4_XS, Format::NF4] {
            let [without, with] =
                [&squares, &whole].map(|known| output_error(&layer, &x, format, Some(known)));
            assert!(with <= without, "{name} in {format}: {with} and {without}");
            // Inputs that it never saw must still come out as more than noise.
            let elsewhere = output_error(&layer, &noise([20, 256], 9), format, Some(&whole));
            let plain = output_error(&layer, &noise([20, 256], 9), format, None);
            assert!(elsewhere < 3.0 * plain, "{name} in {format}: {elsewhere} and {plain}");
        }
    }
}

#[test]
fn inputs_that_are_all_zero_give_the_plain_bytes() {
    let layer = layer(64, 8);
    let statistics = collect(&layer, &Tensor::zeros([9, 64], &device()), true);
    let plain = packed(&layer, Format::Q5_0, None);
    assert_eq!(bytes(&layer, Format::Q5_0, &statistics), plain.packed().unwrap().to_bytes());
    Policy::with_budget(20.0).with_statistics(statistics).apply(&mut layer.clone()).unwrap();
}

#[test]
fn a_layer_that_never_ran_is_encoded_plainly_and_named() {
    let mut layers = vec![layer(64, 8); 2];
    let first = |layers: &Vec<QLinear>, x: Tensor<2>| layers[0].try_forward(x).map(drop);
    let batches = [noise([9, 64], 1), Tensor::zeros([0, 64], &device())];
    let statistics = Calibration::new().collect(&layers, batches, first).unwrap();
    assert_refused(Calibration::new().collect(&layers, [], first), &["no layer ran"]);

    let report = Policy::new(Format::Q4_0).with_statistics(statistics).apply(&mut layers).unwrap();
    assert!(report.layers[0].fallbacks.is_empty() && report.layers[1].output_error.is_none());
    assert!(report.layers[1].fallbacks[0].contains("without statistics"));
    let plain = packed(&layer(64, 8), Format::Q4_0, None);
    assert_eq!(layers[1].packed().unwrap().to_bytes(), plain.packed().unwrap().to_bytes());
}

#[test]
fn a_nan_names_the_first_layer_that_meets_it() {
    let layers = vec![layer(32, 32); 3];
    for bad in [f32::NAN, f32::INFINITY, 1e30] {
        let run = |layers: &Vec<QLinear>, x: Tensor<2>| {
            layers[2].forward(layers[1].forward(layers[0].forward(x) * bad))
        };
        let batch = [noise([4, 32], 1)];
        let plain =
            Calibration::new().collect(&layers, batch.clone(), |layers, x| ran(run(layers, x)));
        let measured = Calibration::new().collect_with_gradients(&layers, batch, |layers, x| {
            Ok(Prediction::values(run(layers, x)))
        });
        assert_refused(plain, &["layer \"1\"", "inputs", "NaN"]);
        assert_refused(measured, &["layer \"1\"", "inputs", "NaN"]);
    }
    let at_the_end =
        Calibration::new().collect_with_gradients(&layers, [noise([4, 32], 1)], |layers, x| {
            Ok(Prediction::logits(layers[0].forward(x) * f32::NAN))
        });
    assert_refused(at_the_end, &["output is not finite"]);
}

#[test]
fn statistics_of_another_model_are_refused_and_change_nothing() {
    let statistics =
        collect(&layer(64, 8), &noise([9, 64], 1), true).renamed(|_| "1".to_owned()).unwrap();
    let others = [
        (vec![layer(64, 8)], "no such layer"),
        (vec![layer(32, 8); 2], "[8, 32]"),
        (vec![layer_of(noise([8, 64], 2)); 2], "other values"),
    ];
    for (mut layers, why) in others {
        let policy = Policy::new(Format::Q4_0).with_statistics(statistics.clone());
        assert_refused(policy.apply(&mut layers), &["layer \"1\"", "another model", why]);
        assert!(layers.iter().all(|layer| layer.format().is_none()));
    }
}

#[test]
fn a_first_row_that_packing_loses_does_not_make_another_model() {
    for size in [1e-7, 1e-6, 3e-6, 1e-5, 1e-4, 1e-3] {
        let rows = vec![noise([1, 64], 2).powi_scalar(5) * size, noise([7, 64], 3)];
        let mut float = layer_of(Tensor::cat(rows, 0));
        let mut watched = float.clone();
        watched.quantize(Format::Q8_0).unwrap();
        let statistics = collect(&watched, &noise([9, 64], 1), false);
        Policy::new(Format::Q4_0).with_statistics(statistics).apply(&mut float).unwrap();
    }
}

#[test]
fn a_weight_that_is_not_finite_is_named_as_it_is_without_statistics() {
    let statistics = collect(&layer(64, 80), &noise([9, 64], 1), true);
    let mut bad = layer_of(noise([80, 64], 7).slice_fill([70..71, 5..6], f32::NAN));
    assert_refused(
        Policy::new(Format::Q4_0).with_statistics(statistics).apply(&mut bad),
        &["[70, 5]", "NaN"],
    );
}
