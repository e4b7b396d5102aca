//! A quantized model against its float one, and policies that take an error.

use burn::nn::conv::{Conv2d, Conv2dConfig};

use super::*;
use crate::support::assert_refused;

type Net = (Conv2d, Conv2d, nn::Linear);

fn net() -> Net {
    let conv = |channels| Conv2dConfig::new(channels, [2, 2]).init(&device());
    seeded((conv([64, 64]), conv([64, 16]), nn::LinearConfig::new(64, 8).init(&device())))
}

fn run((first, second, head): &Net, seed: u64) -> Tensor<2> {
    let hidden = second.forward((first.forward(on(&device(), [8, 64, 4, 4], seed)) * 0.2).tanh());
    head.forward(hidden.flatten(1, 3))
}

#[test]
fn a_comparison_names_the_layer_that_does_the_harm() {
    let (float, mut own) = (net(), net());
    Policy::new(Format::Q8_0)
        .with_rule("^1$", Format::Q4_0)
        .with_rule("^2$", burn_quant::Mode::None)
        .apply(&mut own)
        .unwrap();
    let found = burn_quant::compare(&float, &own, [1], run).unwrap();
    assert!((found.error / relative_error(run(&own, 1), run(&float, 1)) - 1.0).abs() < 1e-3);
    let layers = Vec::from_iter(found.layers.iter().map(|layer| (&*layer.path, layer.format)));
    assert_eq!(layers, [("1", Format::Q4_0), ("0", Format::Q8_0)]);
    assert!((found.layers[0].error / found.error - 1.0).abs() < 0.2, "{found}");
    assert_refused(burn_quant::compare(&float, &own, [], run), &["empty"]);
    assert_refused(
        burn_quant::compare(
            &decoded(&float).2,
            &packed(float.2, Format::Q4_0, Compute::Int8),
            [()],
            |layer, ()| layer.weight.val(),
        ),
        &["device"],
    );
}

#[test]
fn a_policy_stays_under_an_error_and_spends_more_for_less() {
    let bits = [5e-2, 2e-3, 2e-5].map(|bound| {
        let mut own = net();
        let report = Policy::default().apply_within(&mut own, bound, [1], run).unwrap();
        let measured = relative_error(run(&own, 1), run(&net(), 1));
        assert!(
            measured <= bound && (report.error.unwrap() - measured).abs() <= 1e-3 * measured,
            "{report}"
        );
        report.bits_per_weight()
    });
    assert!(bits[0] < 5.0 && bits[0] + 1.0 < bits[1] && bits[1] < 8.5 && bits[2] > 8.5, "{bits:?}");

    let mut own = net();
    let coarse = Policy::default().with_rule("^1$", Format::Q4_0);
    assert_refused(coarse.apply_within(&mut own, 1e-4, [1], run), &["rules alone"]);
    assert_refused(
        Policy::with_budget(4.0).apply_within(&mut own, 1e-4, [1], run),
        &["mode or bits"],
    );
    assert_refused(Policy::default().apply_within(&mut own, f64::NAN, [1], run), &["positive"]);
    assert_eq!(formats_of(&own), [None; 3]);
}
