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
