use burn_quant::{Distillation, Error, Prediction};

use super::*;

fn samples() -> Vec<[i32; 4]> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..24).map(|_| [(); 4].map(|()| rng.i32(0..9))).collect()
}

fn logits(net: &Net, ids: &[i32; 4]) -> Result<Prediction, Error> {
    Ok(Prediction::logits(net.run_on(*ids)))
}

fn outputs(net: &Net, ids: &[i32; 4]) -> Result<Prediction, Error> {
    Ok(Prediction::values(net.run_on(*ids)))
}

#[test]
fn it_brings_packed_and_trainable_models_nearer_and_reports_what_it_keeps() {
    for (device, is_trainable) in [
        (burn_quant::device(), false),
        (device(), false),
        (devices()[1].clone(), true),
        (burn_quant::device(), true),
    ] {
        let (float, run) = (Net::new(&device), if is_trainable { outputs } else { logits });
        let (mut net, mut settings) = (float.clone(), Distillation::new());
        (if is_trainable {
            net.quantize_trainable(Format::TRELLIS2)
        } else {
            net.quantize(Format::TRELLIS2)
        })
        .unwrap();
        let (error, count) =
            (relative_error(net.run(), float.run()), net.clone().train().parameters().len());
        (settings.learning_rate, settings.epochs) = (0.01, 3);
        let result = settings.tune(&mut net, &samples(), |ids| run(&float, ids), run).unwrap();
        assert!(result.loss_after < 0.9 * result.loss_before, "{result:?}");
        assert!(relative_error(net.run(), float.run()) < error);
        assert_eq!(net.clone().train().parameters().len(), count);
        assert_eq!(net.table.weight.device().is_autodiff(), device.is_autodiff());
        settings.epochs = 0;
        let again = settings.tune(&mut net, &samples(), |ids| run(&float, ids), run).unwrap();
        assert_eq!(again.loss_before, result.loss_after);
    }
}

#[test]
fn steps_that_do_harm_or_a_loss_that_is_not_finite_leave_the_model_as_it_was() {
    let (float, mut settings) = (Net::new(&burn_quant::device()), Distillation::new());
    let mut net = float.clone();
    assert_refused(
        settings.tune(&mut net, &samples(), |ids| logits(&float, ids), logits),
        &["quantized layer"],
    );
    net.quantize(Format::Q8_0).unwrap();
    let (output, mut calls) = (values(net.run()), 0);
    settings.learning_rate = 0.5;
    let result = settings.tune(&mut net, &samples(), |ids| logits(&float, ids), logits).unwrap();
    assert_eq!(result.loss_after, result.loss_before);
    let spoilt = |ids: &[i32; 4]| {
        calls += 1;
        Ok(Prediction::logits(float.run_on(*ids) * if calls == 20 { f32::NAN } else { 1.0 }))
    };
    assert_refused(Distillation::new().tune(&mut net, &samples(), spoilt, logits), &["not finite"]);
    assert_refused(
        settings.tune(&mut net, &samples(), |ids| outputs(&float, ids), logits),
        &["another kind"],
    );
    assert_refused(
        settings.tune(&mut net, &samples()[..1], |ids| logits(&float, ids), logits),
        &["two samples"],
    );
    assert_eq!(values(net.run()), output);
}

#[test]
fn running_statistics_stay_as_they_are() {
    type Model = (nn::Linear, nn::BatchNorm);
    let device = burn_quant::device().autodiff();
    let float: Model = (
        nn::Linear { weight: param([32, 8], 1, &device), bias: None },
        nn::BatchNormConfig::new(8).init(&device),
    );
    let run = |model: &Model, seed: &u64| {
        Ok::<_, Error>(Prediction::values(
            model.1.forward(model.0.forward(param([16, 32], *seed, &burn_quant::device()).val())),
        ))
    };
    let (mut model, teacher) = (float.clone(), float.valid());
    model.quantize(Format::TRELLIS2).unwrap();
    let result = Distillation::new()
        .tune(&mut model, &Vec::from_iter(0..16), |seed| run(&teacher, seed), run)
        .unwrap();
    assert!(result.loss_after < result.loss_before);
    assert_eq!(values(model.1.running_mean.value_sync()), [0.0; 8]);
}

/// The first layer has more outputs than inputs, so the second can undo most of its error.
#[test]
fn a_refitted_layer_makes_up_for_the_one_before_it() {
    use burn_quant::{Calibration, QLinear, Refit};

    use crate::support::{assert_refused, bare_layer, relative_error, uneven, values};

    let (float, cpu) = ([bare_layer(32, 128), bare_layer(128, 16)], Device::flex());
    let run = |model: &[QLinear; 2], x: Tensor<2>| model[1].forward(model[0].forward(x));
    let watch = |model: &[QLinear; 2], x| model[1].try_forward(model[0].forward(x)).map(drop);
    let statistics = Calibration::new().collect(&float, [uneven([512, 32], 0)], watch).unwrap();
    let mut model = float.clone();
    model[0].quantize(Format::TRELLIS2).unwrap();
    let error = |model: &[QLinear; 2]| {
        relative_error(run(model, uneven([64, 32], 99)), run(&float, uneven([64, 32], 99)))
    };
    let before = error(&model);

    let (mut refit, mut chance) = (Refit::new(128, 16).unwrap(), Refit::new(128, 16).unwrap());
    for seed in 1..12 {
        let (x, given) = (uneven([128, 32], seed), model[0].forward(uneven([128, 32], seed)));
        refit.add(given.clone(), run(&float, x) - float[1].forward(given.clone())).unwrap();
        chance.add(given, uneven([128, 16], 100 + seed)).unwrap();
    }
    let weight = float[1].float_weight().transpose() + refit.correction(&cpu).unwrap();
    let packed = refit.quantize(weight.clone(), Format::Q5_0, &statistics, "1").unwrap();
    model[1] = QLinear::from_packed(packed, None).unwrap();
    assert!(error(&model) < before / 10.0, "{} against {before}", error(&model));

    let fitted = model[0]
        .forward(uneven([128, 32], 50))
        .matmul(chance.correction(&cpu).unwrap().transpose());
    let size = |tensor: Tensor<2>| values(tensor.square().mean())[0];
    assert!(size(fitted) < size(uneven([128, 16], 50)) / 200.0, "it has fitted noise");

    assert_refused(refit.add(uneven([2, 127], 1), uneven([2, 16], 1)), &["127"]);
    assert_refused(refit.add(uneven([2, 128], 1), uneven([3, 16], 1)), &["outputs"]);
    assert_refused(refit.add(uneven([2, 128], 1) * f32::NAN, uneven([2, 16], 1)), &["not finite"]);
    assert_refused(refit.quantize(weight, Format::Q5_0, &statistics, "0"), &["another model"]);
}
