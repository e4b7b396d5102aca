use burn_quant::{Prediction, Trellis};

use super::*;

#[test]
fn a_trellis_loses_less_for_its_size_and_gains_from_each_kind_of_statistics() {
    let (layer, seen, unseen) =
        (layer(512, 40), activations(1500, 512, 1), activations(100, 512, 3));
    let [squares, whole] = [false, true].map(|feedback| collect(&layer, &seen, feedback));
    for (trellis, blocks) in [(Format::TRELLIS3, Format::Q3_K), (Format::TRELLIS4, Format::IQ4_XS)]
    {
        let errors = [None, Some(&squares), Some(&whole)]
            .map(|known| output_error(&layer, &unseen, trellis, known));
        assert!(errors.is_sorted_by(|a, b| a > b), "{trellis}: {errors:?}");
        // Each bit more is worth a quarter of the error.
        let handicap = 4f64.powf(blocks.bits_per_weight() - trellis.bits_per_weight());
        assert!(
            errors[0] < handicap * output_error(&layer, &unseen, blocks, None),
            "{trellis}: {errors:?}"
        );
        assert!(errors[2] < errors[0] / 5.0, "{trellis}: {errors:?}");
    }
}

#[test]
fn feedback_stays_within_parts_of_a_wide_layer_and_survives_a_huge_channel() {
    let (layer, mut settings) = (layer(2300, 16), Calibration::new());
    settings.memory = 32 << 20;
    let sizes = Tensor::ones([1, 2300], &device()).slice_fill([0..1, 9..10], 3e3);
    let [seen, unseen] =
        [(600, 1), (50, 3)].map(|(rows, seed)| activations(rows, 2300, seed) * sizes.clone());
    let [squares, parts] =
        [collect(&layer, &seen, false), try_collect(&settings, &layer, &seen).unwrap()];
    let [without, with] = [&squares, &parts]
        .map(|known| output_error(&layer, &unseen, Format::TRELLIS3, Some(known)));
    assert!(with < 0.5 * without, "{with} and {without}");
}

#[test]
fn a_budget_grades_a_head_whose_first_rows_matter_most() {
    let rows = 8 * 1024;
    let (head, x) = (layer_of(noise([rows, 64], 7) * 0.1), noise([400, 64], 1));
    let prior = (Tensor::<1, Int>::arange(1..rows as i64 + 1, &device()).float().log() * -1.5)
        .unsqueeze::<2>();
    let predict = |head: &QLinear, x: Tensor<2>| {
        let logits = head.try_forward(x)?;
        Ok::<_, Error>(Prediction::logits(prior.clone().to_device(&logits.device()) + logits))
    };
    let statistics =
        Calibration::new().collect_with_gradients(&head, x.split(100, 0), predict).unwrap();
    let report =
        Policy::with_budget(4.3).with_statistics(statistics).apply(&mut head.clone()).unwrap();
    assert_eq!(report.layers[0].format, Some(Trellis::ALL[2].graded().into()), "{report}");
}
