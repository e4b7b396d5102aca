//! Policies and compute modes on stock layers.

use burn_quant::{Error, Kept, Mode, QLinear, QLinearConfig};

use super::*;
use crate::support::{assert_refused, values};

#[test]
fn a_stock_layer_gets_the_codes_and_the_results_of_a_qlinear() {
    for mode in ["q4_k", "nf4", "int8", "fp8", "fp8_dynamic", "nvfp4", "Q4S:block=32", "auto"] {
        for layout in [nn::LinearLayout::Row, nn::LinearLayout::Col] {
            let mut stock =
                seeded(nn::LinearConfig::new(96, 40).with_layout(layout).init(&device()));
            let mut own = QLinear::from(decoded(&stock));
            let policy = Policy::new(mode.parse::<Mode>().unwrap());
            assert_eq!(policy.apply(&mut stock).unwrap(), policy.apply(&mut own).unwrap());
            assert_eq!(values(stock.weight.val()), values(own.float_weight()), "{mode}");
            let expected = own.forward(on(&Device::flex(), [9, 96], 1));
            assert_eq!(
                values(stock.forward(on(&device(), [9, 96], 1))),
                values(expected),
                "{mode}"
            );
        }
    }
}

#[test]
fn rules_protections_and_budgets_see_stock_layers() {
    let mut model = seeded(Stock::new(&device()));
    let report = Policy::new(Format::Q4_0)
        .with_rule("^bare$", Format::Q8_0)
        .with_rule("col", Mode::None)
        .apply(&mut model)
        .unwrap();
    let paths: Vec<_> = report.layers.iter().map(|layer| layer.path.as_str()).collect();
    assert_eq!(paths, ["table", "row", "col", "conv", "bare"]);
    assert_eq!(report.layers[0].kept, Some(Kept::Embedding));
    assert_eq!(
        formats_of(&model),
        [None, Some(Format::Q4_0), None, Some(Format::Q4_0), Some(Format::Q8_0)]
    );

    let report = Policy::with_budget(7.0).apply(&mut model).unwrap();
    assert!((6.0..=7.0).contains(&report.bits_per_weight()), "{report}");
}

#[test]
fn a_compute_mode_that_is_set_first_outlasts_a_load_and_quantizing() {
    use burn::store::{BurnpackStore, ModuleSnapshot};
    let mut store = BurnpackStore::from_bytes(None);
    seeded(Stock::new(&device())).save_into(&mut store).unwrap();
    let mut model = Stock::new(&device());
    let untouched = model.clone();
    model.set_compute(Compute::Exact);
    assert!(!model.row.weight.is_initialized() && !model.col.weight.is_initialized());
    model.load_from(&mut store).unwrap();
    model.quantize(Format::Q8_0).unwrap();
    assert_close(model.run(), decoded(&model).run(), EXACT, "the model");

    let mut untouched = seeded(untouched);
    untouched.quantize(Format::Q8_0).unwrap();
    assert!(relative_error(untouched.run(), model.run()) > 1e-7);
}

#[derive(Module, Debug)]
struct Mixed {
    own: QLinear,
    stock: nn::Linear,
    stack: Param<Tensor<3>>,
}

fn mixed(device: &Device) -> Mixed {
    Mixed {
        own: QLinearConfig::new(64, 64).init(device),
        stock: nn::LinearConfig::new(64, 64).init(device),
        stack: nn::Initializer::Ones.init([2, 32, 64], device),
    }
}

#[test]
fn the_report_lists_and_counts_what_stays_float_and_says_why() {
    let report = mixed(&Device::flex()).quantize(Format::Q4_0).unwrap();
    let kept: Vec<_> = report.layers.iter().map(|layer| layer.kept.clone()).collect();
    assert_eq!(kept, [None, Some(Kept::Device), Some(Kept::NotAMatrix)]);
    assert_eq!(report.bits_per_weight(), (4.5 + 32.0 + 32.0) / 3.0);
    assert!(report.to_string().contains("burn_quant::device()"));

    let report = mixed(&device()).quantize(Format::Q4_0).unwrap();
    assert_eq!(report.bits_per_weight(), (4.5 + 4.5 + 32.0) / 3.0);

    let refused = Stock::new(&Device::flex()).quantize(Format::Q4_0);
    assert_eq!(refused, Err(Error::NoLayers));
    assert_refused(refused, &["burn_quant::device()"]);
}

#[test]
fn a_weight_that_is_not_finite_is_named_and_nothing_changes() {
    let mut model = seeded(Stock::new(&device()));
    model.conv.weight = model.conv.weight.map(|weight| weight.slice_fill(3..4, f32::NAN));
    assert_refused(model.quantize(Format::Q4_0), &["\"conv\"", "NaN"]);
    assert_eq!(formats_of(&model), [None; 5]);
}
