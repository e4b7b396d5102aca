//! Adapters over packed stock layers.

use burn::module::Lora;
use burn::optim::{AdamConfig, GradientsParams};
use burn::store::BurnpackStore;
use burn_quant::{AdapterConfig, Adapters, Merge, QLinear, QLinearConfig};

use super::*;
use crate::support::{Scratch, assert_refused, values};

type Layers = Vec<nn::Linear>;

pub fn layers(device: &Device, width: usize, compute: Compute) -> Layers {
    let config = nn::LinearConfig::new(width, width);
    let layers = vec![config.init(device), config.with_layout(nn::LinearLayout::Col).init(device)];
    packed(layers, Format::NF4, compute)
}

fn forward(layers: &Layers, input: Tensor<2>) -> Tensor<2> {
    layers.iter().fold(input, |x, layer| layer.forward(x).tanh())
}

pub fn loss(layers: &Layers) -> Tensor<1> {
    let ([width, _], device) = (layers[0].weight.dims(), layers[0].weight.device());
    (forward(layers, on(&device, [4, width], 1)) - on(&device, [4, width], 2)).square().mean()
}

pub fn trained(mut layers: Layers, steps: usize) -> Layers {
    let mut optimizer = AdamConfig::new().init();
    for _ in 0..steps {
        let grads = GradientsParams::from_grads(loss(&layers).backward(), &layers);
        layers = optimizer.step(0.01, layers, grads);
    }
    layers
}

pub fn with_ours(layers: Layers) -> Layers {
    let mut layers = layers.train();
    assert_eq!(layers.attach_adapters(&AdapterConfig::new("", 4)).unwrap(), ["0", "1"]);
    layers
}

pub fn with_burns(layers: Layers) -> Layers {
    layers.train().apply_lora(Lora::new(4, 8.0))
}

#[test]
fn both_kinds_of_adapter_train_as_they_do_over_decoded_weights() {
    for attach in [with_ours, with_burns] {
        let start = attach(layers(&device(), 64, Compute::Exact));
        let (expected, actual) = (trained(decoded(&start), 10), trained(start.clone(), 10));
        assert!(loss(&actual).into_scalar::<f32>() < 0.5 * loss(&start).into_scalar::<f32>());
        assert_close(loss(&actual), loss(&expected), 1e-6, "the loss");
        assert_eq!(formats_of(&actual.valid()), [Some(Format::NF4); 2]);
    }
}

#[test]
fn a_step_with_either_kind_never_takes_the_memory_of_a_float_weight() {
    for attach in [with_ours, with_burns] {
        for device in
            [private_device().autodiff(), private_device().autodiff().gradient_checkpointing()]
        {
            let layers = attach(layers(&device, 1024, Compute::Int8));
            let (peak, _) = allocated(|| drop(trained(layers, 2)));
            assert!((64 * 1024..2 * 1024 * 1024).contains(&peak), "{peak} bytes");
        }
    }
}

#[test]
fn burns_lora_works_on_a_table_and_its_tied_head() {
    let table =
        packed(nn::EmbeddingConfig::new(50, 64).init(&device()), Format::Q8_0, Compute::Exact);
    let mut table = table.apply_lora(Lora::new(2, 4.0));
    let base = table.weight.base();
    // Seeding the factors gives the base new values too, so that is put back.
    struct Keep(Option<Tensor<2>>);
    impl ModuleMapper for Keep {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            param.map(|own| self.0.take().map_or(own.clone(), |base| base.reshape(own.shape())))
        }
    }
    table = seeded(table).map(&mut Keep(Some(base)));
    assert_eq!(formats_of(&table), [Some(Format::Q8_0)]);
    let run = |table: &nn::Embedding| {
        let hidden = table.forward(Tensor::from_data([[3, 49]], &table.weight.device()));
        hidden.matmul(table.weight.val().transpose().unsqueeze())
    };
    assert_close(run(&table), run(&decoded(&table)), EXACT, "the scores");
    assert_close(table.weight.val(), decoded(&table).weight.val(), EXACT, "the weight");
}

#[test]
fn our_adapters_go_between_stock_layers_and_qlinear_by_folder_and_by_store() {
    let (tuned, scratch) =
        (trained(with_ours(layers(&device(), 64, Compute::Exact)), 3).valid(), Scratch::new());
    let expected = forward(&tuned, on(&device(), [3, 64], 5));
    let run_own = |layers: &[QLinear]| {
        layers.iter().fold(uneven([3, 64], 5), |x, layer| layer.forward(x).tanh())
    };
    tuned.save_adapters(scratch.path("adapter")).unwrap();

    let mut stock = with_ours(layers(&device(), 64, Compute::Exact)).valid();
    stock.load_adapters(scratch.path("adapter")).unwrap();
    assert_eq!(values(forward(&stock, on(&device(), [3, 64], 5))), values(expected.clone()));

    let base = layers(&device(), 64, Compute::Exact);
    let mut own = Vec::from_iter(base.into_iter().map(QLinear::from)).to_device(&Device::flex());
    own.load_adapters(scratch.path("adapter")).unwrap();
    assert_close(run_own(&own), expected.clone(), EXACT, "from the folder");

    let mut store = BurnpackStore::from_bytes(None);
    tuned.save_quantized(&mut store).unwrap();
    let mut own = vec![QLinearConfig::new(64, 64).init(&Device::flex()); 2];
    assert_refused(own.load_quantized(&mut store), &["lora_A", "attach"]);
    own.attach_adapters(&AdapterConfig::new("", 4)).unwrap();
    own.load_quantized(&mut store).unwrap();
    own.set_compute(Compute::Exact);
    assert_close(run_own(&own), expected.clone(), EXACT, "from the store");

    let mut stock = with_ours(layers(&device(), 64, Compute::Exact)).valid();
    stock.load_quantized(&mut store).unwrap();
    assert_eq!(values(forward(&stock, on(&device(), [3, 64], 5))), values(expected));
}

#[test]
fn merging_takes_our_adapters_off() {
    let tuned = trained(with_ours(layers(&device(), 64, Compute::Exact)), 3).valid();
    let run = |layers: &Layers| forward(layers, on(&device(), [3, 64], 5));
    for (merge, format, bound) in
        [(Merge::Float, None, EXACT), (Merge::Requantize, Some(Format::NF4), 0.05)]
    {
        let mut merged = tuned.clone();
        merged.merge_adapters(merge).unwrap();
        assert_eq!((formats_of(&merged), merged.num_params()), (vec![format; 2], 2 * 65 * 64));
        assert_close(run(&merged), run(&tuned), bound, merge);
        assert!(merged.apply_lora(Lora::new(2, 2.0))[0].weight.adapter().is_some());
    }
}

#[test]
fn ours_are_refused_where_burns_are() {
    let mut layers = with_burns(layers(&device(), 64, Compute::Int8));
    assert_refused(layers.attach_adapters(&AdapterConfig::new("", 4)), &["\"0\"", "Burn's LoRA"]);
}

#[test]
fn adapters_train_over_rotated_weights_and_merge_into_them() {
    let base = vec![nn::LinearConfig::new(72, 72).init(&device()); 2];
    let start = with_ours(packed(base, Format::Rotated8, Compute::Int8));
    let mut tuned = trained(start.clone(), 20).valid();
    let [before, after] = [&start, &tuned].map(|layers| loss(layers).into_scalar::<f32>());
    assert!(after < 0.7 * before, "{before} and {after}");
    tuned.merge_adapters(Merge::Requantize).unwrap();
    assert_eq!(formats_of(&tuned), [Some(Format::Rotated8); 2]);
    assert!((loss(&tuned).into_scalar::<f32>() / after - 1.0).abs() < 0.05);
}
