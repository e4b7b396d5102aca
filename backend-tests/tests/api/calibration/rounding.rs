use burn::tensor::quantization::{QuantScheme, QuantValue, ScaleDtype};
use burn_quant::{Absmax, QLinearConfig, QTensor, Trellis};

use super::*;

fn formats_with_fixed_scales() -> [Format; 8] {
    let scheme = |value| QuantScheme::default().with_value(value);
    [
        Format::NF4,
        Absmax::FP4.with_block(50).unwrap().with_double_quantization().into(),
        Absmax::NF4.with_zero_point().into(),
        Format::FP8,
        scheme(QuantValue::Q8S).into(),
        scheme(QuantValue::Q4S).per_block([8], ScaleDtype::F16).into(),
        scheme(QuantValue::Q4F).per_block([32, 1], ScaleDtype::F32).into(),
        scheme(QuantValue::E2M1).per_block([4, 4], ScaleDtype::BF16).into(),
    ]
}

#[test]
fn importance_helps_every_search() {
    let (layer, x) =
        (layer(512, 40), Tensor::eye(512, &device()) * (noise([1, 512], 1) * 2.0).exp());
    let statistics = collect(&layer, &x, false);
    for format in block_formats().chain([Absmax::NF4.with_zero_point().into()]) {
        let [without, with] =
            [None, Some(&statistics)].map(|known| output_error(&layer, &x, format, known));
        assert!(with < without, "{format}: {with} and {without}");
    }
}

#[test]
fn feedback_halves_the_error_on_unseen_inputs_in_every_format() {
    // Neither side is whole tiles or whole blocks.
    let (layer, seen, unseen) =
        (layer(304, 40), activations(1500, 304, 1), activations(100, 304, 3));
    let [squares, whole] = [false, true].map(|feedback| collect(&layer, &seen, feedback));
    for format in
        block_formats().chain(formats_with_fixed_scales()).chain(Trellis::ALL.map(Format::from))
    {
        let [without, with] =
            [&squares, &whole].map(|known| output_error(&layer, &unseen, format, Some(known)));
        assert!(with < 0.5 * without, "{format}: {with} and {without}");
    }
}

#[test]
fn inputs_that_are_alike_and_unrelated_give_the_plain_bytes() {
    let (layer, x) = (layer(256, 24), Tensor::eye(256, &device()));
    let statistics = collect(&layer, &x, true);
    for format in block_formats().chain(formats_with_fixed_scales()) {
        let plain = packed(&layer, format, None).packed().unwrap().to_bytes();
        assert!(bytes(&layer, format, &statistics) == plain, "{format}");
    }
}

#[test]
fn the_report_has_the_errors_that_new_inputs_show() {
    let (layer, x) = (layer(96, 70), activations(300, 96, 1));
    let policy = Policy::new(Format::IQ4_NL).with_statistics(collect(&layer, &x, true));
    let (mut packed, mut steps) = (layer.clone().with_compute(Compute::Exact), Vec::new());
    let report =
        policy.apply_with(&mut packed, |step| steps.push((step.done, step.total))).unwrap();
    let (reported, unseen) = (&report.layers[0], activations(300, 96, 2));
    let of_weights = relative_error(packed.float_weight(), layer.float_weight());
    assert!((reported.error.unwrap() / of_weights - 1.0).abs() < 1e-2);
    // It is an estimate from some twenty vectors.
    let of_outputs = relative_error(packed.forward(unseen.clone()), layer.forward(unseen));
    assert!(
        (reported.output_error.unwrap() / of_outputs).ln().abs() < 0.4,
        "{report}, {of_outputs}"
    );
    assert!(
        report.to_string().contains("output error") && report.to_json().contains("output_error")
    );
    assert_eq!(steps, [(0, report.bytes_after() as u64)]);
}

#[test]
fn a_few_samples_never_do_harm_and_the_report_does_not_flatter() {
    let layer = layer(256, 128);
    for (count, draw) in
        [1, 4, 16, 64, 256].into_iter().flat_map(|count| [(count, 0), (count, 1), (count, 2)])
    {
        let inputs = |rows, seed| match draw {
            0 => noise([rows, 256], seed),
            1 => noise([rows, 256], seed).clamp_min(0.0),
            _ => activations(rows, 256, seed),
        };
        let (seen, unseen) = (inputs(count, 1), inputs(2000, 2));
        let run = |layer: &QLinear, x| layer.try_forward(x).map(burn_quant::Prediction::values);
        let with_gradients =
            Calibration::new().collect_with_gradients(&layer, [seen.clone()], run).unwrap();
        for (statistics, is_weighted) in
            [(collect(&layer, &seen, true), false), (with_gradients, true)]
        {
            for format in [Format::Q4_0, Format::Q3_K, Format::NF4] {
                let [without, with] = [None, Some(&statistics)]
                    .map(|known| output_error(&layer, &unseen, format, known));
                assert!(
                    with <= 1.005 * without,
                    "{format}, {count} of draw {draw}: {with} and {without}"
                );
                let policy = Policy::new(format).with_statistics(statistics.clone());
                let reported =
                    policy.apply(&mut layer.clone()).unwrap().layers[0].output_error.unwrap();
                assert!(
                    is_weighted || count < 16 || reported > 0.6 * with,
                    "{format}, {count} of {draw}: {reported} for {with}"
                );
            }
        }
    }
}

#[test]
fn gradients_are_collected_under_gradient_checkpointing() {
    for plain in [Device::flex(), burn_quant::device()] {
        let paths = |on: Device| {
            let model = (
                QLinearConfig::new(32, 32).init(&on),
                nn::LayerNormConfig::new(32).init(&on),
                nn::LinearConfig::new(32, 8).init(&on),
            );
            let statistics = Calibration::new().collect_with_gradients(
                &model,
                [noise([9, 32], 1).to_device(&on)],
                |model, x| {
                    let output = model.2.forward(model.1.forward(model.0.try_forward(x)?));
                    Ok::<_, burn_quant::Error>(burn_quant::Prediction::logits(output))
                },
            );
            let statistics = statistics.unwrap();
            assert!(statistics.has_gradients());
            statistics.paths().count()
        };
        assert_eq!(paths(plain.clone().autodiff().gradient_checkpointing()), paths(plain));
    }
}

#[test]
fn matrices_beyond_the_memory_wait_in_a_file_and_give_the_same_bytes() {
    let (layers, x, scratch) = (vec![layer(256, 16); 40], activations(120, 256, 1), Scratch::new());
    let run = |memory, folder| {
        let mut settings = Calibration::new();
        (settings.memory, settings.folder) = (memory, Some(scratch.path(folder)));
        settings.collect(&layers, x.clone().split(60, 0), |layers, x| {
            layers.iter().try_for_each(|layer| layer.try_forward(x.clone()).map(drop))
        })
    };
    let bytes = |memory| {
        let mut layers = layers.clone();
        Policy::new(Format::Q4_0)
            .with_statistics(run(memory, "").unwrap())
            .apply(&mut layers)
            .unwrap();
        Vec::from_iter(layers.iter().map(|layer| layer.packed().map(QTensor::to_bytes)))
    };
    // All of them take 6.5 MB, of which 1 MiB may stay. The products' own buffers depend on the processor.
    let [bounded, free] =
        [2 << 20, 1 << 30].map(|memory| allocations(|| drop(run(memory, ""))).bytes_max);
    assert!(bounded + 5_000_000 < free, "{bounded} and {free}");
    assert!(bytes(2 << 20) == bytes(1 << 30));
    assert!(scratch.names().is_empty());
    assert_refused(run(2 << 20, "absent"), &["absent"]);
}

#[test]
fn a_layer_too_wide_for_the_memory_has_feedback_within_parts_of_its_inputs() {
    let (layer, x) = (layer(800, 16), activations(1000, 800, 1));
    let mut settings = Calibration::new();
    settings.memory = 5 << 20;
    let all = [
        collect(&layer, &x, true),
        try_collect(&settings, &layer, &x).unwrap(),
        collect(&layer, &x, false),
    ];
    let [whole, parts, none] =
        all.map(|known| output_error(&layer, &x, Format::Q4_K, Some(&known)));
    assert!(whole < parts && parts < 0.5 * none, "{whole} {parts} {none}");
}

#[test]
fn a_budget_without_gradients_goes_by_output_errors_and_says_so() {
    // Feedback can hide most of the second one's error, and none of the first one's.
    let (mut layers, x) = (vec![layer(64, 64); 2], [noise([600, 64], 1), activations(600, 64, 1)]);
    let statistics = Calibration::new().collect(&layers, [x], |layers, x| {
        layers.iter().zip(x).try_for_each(|(layer, x)| layer.try_forward(x).map(drop))
    });
    let report = Policy::with_budget(20.0)
        .with_statistics(statistics.clone().unwrap())
        .dry_run(&layers)
        .unwrap();
    assert!(report.warnings[0].contains("own output error"));
    let report =
        Policy::with_budget(5.3).with_statistics(statistics.unwrap()).apply(&mut layers).unwrap();
    assert!(report.layers[0].bytes_after > report.layers[1].bytes_after, "{report}");
}

#[test]
fn stock_layers_and_convolutions_are_watched_on_the_device() {
    #[derive(Module, Debug)]
    struct Stock {
        down: nn::conv::Conv1d,
        up: nn::conv::ConvTranspose1d,
        out: nn::Linear,
    }
    let on = burn_quant::device();
    let mut model = Stock {
        down: nn::conv::Conv1dConfig::new(32, 64, 2).with_groups(2).init(&on),
        up: nn::conv::ConvTranspose1dConfig::new([64, 32], 2).init(&on),
        out: nn::LinearConfig::new(32, 24).with_layout(nn::LinearLayout::Col).init(&on),
    };
    model.down.weight =
        model.down.weight.map(|_| noise([64, 32], 1).reshape([64, 16, 2]).to_device(&on));
    model.up.weight =
        model.up.weight.map(|_| noise([64, 64], 2).reshape([64, 32, 2]).to_device(&on));
    model.out.weight = model.out.weight.map(|_| noise([32, 24], 3).to_device(&on));
    let x = activations(800, 32, 1).reshape([8, 100, 32]).swap_dims(1, 2).to_device(&on);
    let run = |model: &Stock| {
        model.out.forward(model.up.forward(model.down.forward(x.clone())).swap_dims(1, 2))
    };
    let statistics = Calibration::new().collect(&model, [()], |model, ()| ran(run(model))).unwrap();
    assert_eq!(Vec::from_iter(statistics.paths()), ["down", "out", "up"]);

    let [without, with] = [None, Some(statistics)].map(|statistics| {
        let (mut packed, mut policy) = (model.clone(), Policy::new(Format::Q4_0));
        policy.statistics = statistics;
        policy.apply(&mut packed).unwrap();
        packed.set_compute(Compute::Exact);
        relative_error(run(&packed), run(&model))
    });
    assert!(with < 0.5 * without, "{with} and {without}");
}
