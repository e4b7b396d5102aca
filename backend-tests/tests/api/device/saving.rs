//! A model comes back as it was saved, and a load or a move touches no other.

use burn::module::Lora;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn::tensor::DType;
use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::{QLinear, QLinearConfig};

use super::*;
use crate::support::{Scratch, assert_refused, fixture, values};

type Layers = (nn::Linear, QLinear, nn::Linear, QLinear);

fn layers() -> Layers {
    let stock = || nn::LinearConfig::new(64, 3).init(&device());
    let own = || QLinearConfig::new(64, 3).init(&device());
    (stock(), own(), stock(), own())
}

fn outputs((a, b, c, d): &Layers) -> [Vec<f32>; 4] {
    let input = || on(&device(), [2, 64], 1);
    [a.forward(input()), b.forward(input()), c.forward(input()), d.forward(input())].map(values)
}

#[test]
fn each_layer_gets_its_compute_mode_back() {
    let mut model = packed(layers(), Format::Q8_0, Compute::Int8);
    let rounded = outputs(&model);
    model.0.set_compute(Compute::Exact);
    model.1.set_compute(Compute::Fp8);
    assert!(outputs(&model)[0] != rounded[0] && outputs(&model)[1] != rounded[1]);

    let mut loaded = layers();
    loaded.set_compute(Compute::Exact);
    loaded.load_quantized(&mut saved(&model)).unwrap();
    assert_eq!(outputs(&loaded), outputs(&model));
    let mut by_burn = packed(layers(), Format::Q4_0, Compute::Exact).1;
    by_burn.load_from(&mut saved(&model.1)).unwrap();
    assert_eq!(values(by_burn.forward(on(&device(), [2, 64], 1))), outputs(&model)[1]);
}

/// The file holds the layers above in Q8_0: the first exact, and the second under `Fp8`.
#[test]
fn a_version_3_checkpoint_still_opens() {
    let mut loaded = layers();
    loaded.load_quantized(&mut BurnpackStore::from_file(fixture("version-3.bpk"))).unwrap();
    let mut expected = loaded.clone();
    expected.set_compute(Compute::Int8);
    assert!(outputs(&loaded)[0] != outputs(&expected)[0]);
    expected.0.set_compute(Compute::Exact);
    expected.1.set_compute(Compute::Fp8);
    assert_eq!(outputs(&loaded), outputs(&expected));
}

#[test]
fn an_older_file_leaves_the_compute_mode_alone() {
    let fresh =
        || [(); 2].map(|()| QLinearConfig::new(64, 3).with_bias(false).init(&Device::flex()));
    let mut both = fresh();
    burn_quant::Adapters::attach_adapters(&mut both, &burn_quant::AdapterConfig::new("0", 2))
        .unwrap();
    both.set_compute(Compute::Exact);
    both.load_quantized(&mut BurnpackStore::from_file(fixture("version-2.bpk"))).unwrap();
    let [packed, float] = both.map(|layer| layer.forward(on(&Device::flex(), [2, 64], 1)));
    assert_close(packed, float, 1e-11, "exact");
}

#[test]
fn stock_layers_come_back_in_their_float_type() {
    struct Cast(DType);
    impl burn::module::ModuleMapper for Cast {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|values| values.cast(self.0))
        }
    }
    let fresh = || {
        (
            nn::EmbeddingConfig::new(9, 64).init(&device()),
            nn::LinearConfig::new(64, 3).init(&device()),
        )
    };
    let run = |(table, layer): &(nn::Embedding, nn::Linear)| {
        layer.forward(table.forward(Tensor::from_data([[1, 8]], &device()))).into_data()
    };
    for dtype in [DType::F16, DType::BF16] {
        let (mut model, mut loaded) = (fresh().map(&mut Cast(dtype)), fresh());
        model.quantize(Format::Q8_0).unwrap();
        loaded.load_quantized(&mut saved(&model)).unwrap();
        assert_eq!((run(&loaded).dtype(), run(&loaded)), (dtype, run(&model)));
    }
}

#[test]
fn an_adapter_of_burns_is_not_dropped() {
    let (scratch, fresh) = (Scratch::new(), || nn::LinearConfig::new(64, 64).init(&device()));
    let with_lora = |layer: nn::Linear| layer.apply_lora(Lora::new(2, 4.0));
    let mut store = saved(&with_lora(packed(fresh(), Format::Q8_0, Compute::Int8)));
    assert_refused(fresh().load_quantized(&mut store), &["weight.lora.", "dropped"]);

    let path = scratch.path("float.bpk");
    with_lora(fresh()).save_into(&mut BurnpackStore::from_file(&path)).unwrap();
    let plan = Loader::new().plan(&Checkpoint::open(&path).unwrap(), &fresh());
    assert_refused(plan, &["weight.lora.", "dropped"]);
}

#[test]
fn an_adapter_of_burns_computes_as_saved_under_another_scale() {
    let with_lora = |alpha| {
        let layer =
            packed(nn::LinearConfig::new(64, 64).init(&device()), Format::Q8_0, Compute::Exact);
        layer.apply_lora(Lora::new(2, alpha))
    };
    struct Shift;
    impl burn::module::ModuleMapper for Shift {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            if param.dims().contains(&2) { param.map(|factor| factor + 0.5) } else { param }
        }
    }
    let (model, mut loaded) = (with_lora(6.0).map(&mut Shift), with_lora(2.0));
    assert!(loaded.load_quantized(&mut saved(&model)).unwrap().unused.is_empty());
    let run = |model: &nn::Linear| model.forward(Tensor::<2>::ones([1, 64], &device()));
    assert!(relative_error(run(&loaded), run(&model)) < 1e-10);
}

fn normed(outputs: usize, mean: f32) -> (nn::BatchNorm, nn::Linear) {
    let mut norm = nn::BatchNormConfig::new(4).init(&device());
    norm.running_mean = burn::module::RunningState::new(Tensor::full([4], mean, &device()));
    (norm, nn::LinearConfig::new(64, outputs).init(&device()))
}

#[test]
fn running_statistics_are_untouched_by_a_failed_load_and_by_a_clone() {
    let mean = |model: &(nn::BatchNorm, nn::Linear)| values(model.0.running_mean.value())[0];
    let mut model = normed(3, 1.0);
    assert!(model.load_quantized(&mut saved(&normed(5, 2.0))).is_err());
    assert_eq!(mean(&model), 1.0);

    let mut clone = model.clone();
    clone.load_quantized(&mut saved(&normed(3, 2.0))).unwrap();
    assert_eq!([mean(&model), mean(&clone)], [1.0, 2.0]);
    let mut clone = model.clone();
    clone.move_quantized(&Device::flex()).unwrap();
    assert_eq!([model.devices(), clone.devices()], [[device()], [Device::flex()]]);
}

#[test]
fn a_model_in_training_still_trains_after_a_load() {
    let mut model = normed(3, 1.0).train();
    model.load_quantized(&mut saved(&normed(3, 2.0))).unwrap();
    assert!(model.0.gamma.is_require_grad() && model.1.weight.is_require_grad());
    model.0.forward(on(&device().autodiff(), [2, 4, 5], 1));
    assert!(values(model.0.running_mean.value_sync())[0] < 2.0);
}

#[test]
fn compute_modes_that_are_set_in_turn_do_not_pile_up() {
    let mut layer = nn::LinearConfig::new(32, 2).init(&device());
    for turn in 0..20_000 {
        layer.set_compute([Compute::Int8, Compute::Exact][turn % 2]);
    }
    layer.quantize(Format::Q8_0).unwrap();
    let error = relative_error(
        layer.forward(on(&device(), [1, 32], 1)),
        decoded(&layer).forward(on(&Device::flex(), [1, 32], 1)),
    );
    assert!(error < 1e-11, "the last mode holds: {error}");
}

fn rotated_layers() -> (nn::conv::Conv1d, QLinear) {
    let conv = nn::conv::Conv1dConfig::new(24, 3, 2).with_bias(false).init(&device());
    (conv, QLinearConfig::new(75, 2).with_bias(false).init(&device()))
}

/// The file holds the seeded layers above.
#[test]
fn rotated_layers_come_back_from_a_store_and_from_a_kept_file() {
    let (float, model) =
        (seeded(rotated_layers()), packed(rotated_layers(), Format::Rotated8, Compute::Int8));
    let run = |(conv, layer): &(nn::conv::Conv1d, QLinear)| {
        layer.forward(conv.forward(on(&device(), [4, 24, 26], 1)).flatten::<2>(1, 2))
    };
    let [mut again, mut kept] = [(); 2].map(|()| rotated_layers());
    again.load_quantized(&mut saved(&model)).unwrap();
    assert_eq!(values(run(&again)), values(run(&model)));
    kept.load_quantized(&mut BurnpackStore::from_file(fixture("rotated8.bpk"))).unwrap();
    assert_eq!(formats_of(&kept), [Some(Format::Rotated8); 2]);
    assert_close(kept.0.weight.val(), float.0.weight.val(), 1e-4, "the filters");
    assert_close(kept.1.float_weight(), float.1.float_weight(), 1e-4, "the matrix");
}
