//! Files, stores and moves.

use burn::store::{BurnpackStore, ModuleSnapshot, ModuleStore, SafetensorsStore};
use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::{QEmbedding, QLinear, QTensor};

use super::*;
use crate::support::{Model, Scratch, assert_refused, fixture, open, stored, values};

#[test]
fn every_kind_of_weight_is_saved_and_loaded_packed() {
    let scratch = Scratch::new();
    for name in ["Q4_K", "NF4:double", "Q4S:block=32"] {
        let (format, path) =
            (name.parse().unwrap(), scratch.path(&format!("{}.safetensors", &name[..3])));
        let model = packed(Stock::new(&device()), format, Compute::Int8);
        model.save_quantized(&mut SafetensorsStore::from_file(&path)).unwrap();
        let (mut first, mut second) =
            (Stock::new(&device()), packed(Stock::new(&device()), Format::Q8_0, Compute::Int8));
        let lazy = first.row.weight.clone();
        first.load_quantized(&mut SafetensorsStore::from_file(&path)).unwrap();
        second.load_quantized(&mut saved(&model)).unwrap();
        assert!(!lazy.is_initialized());
        for loaded in [first, second] {
            assert_eq!(formats_of(&loaded), [Some(format); 5]);
            assert_eq!(values(loaded.run()), values(model.run()), "{name}");
        }
    }
}

/// As [`Model`], from Burn's own layers.
#[derive(Module, Debug)]
struct Twin {
    table: nn::Embedding,
    norm: nn::LayerNorm,
    layers: Vec<nn::Linear>,
}

impl Twin {
    fn new(device: &Device) -> Self {
        let second =
            nn::LinearConfig::new(40, 64).with_bias(false).with_layout(nn::LinearLayout::Col);
        Self {
            table: nn::EmbeddingConfig::new(50, 64).init(device),
            norm: nn::LayerNormConfig::new(64).init(device),
            layers: vec![nn::LinearConfig::new(64, 40).init(device), second.init(device)],
        }
    }

    fn run(&self) -> Tensor<3> {
        let hidden = self.norm.forward(
            self.table.forward(Tensor::from_data([[3, 49, 0]], &self.table.weight.device())),
        );
        let hidden = self.layers.iter().fold(hidden, |x, layer| layer.forward(x));
        hidden.matmul(self.table.weight.val().transpose().unsqueeze())
    }
}

fn contents(store: &mut BurnpackStore) -> Vec<(String, TensorData)> {
    let tensors = store.get_all_tensors().unwrap();
    tensors.iter().map(|(name, tensor)| (name.clone(), tensor.to_data().unwrap())).collect()
}

#[test]
fn a_file_from_qlinear_loads_into_the_stock_layer_and_back() {
    for name in ["IQ4_XS", "NF4", "Q8S:block=8"] {
        let mut own = Model::new();
        own.quantize(name.parse().unwrap()).unwrap();
        let (mut store, mut twin, mut back) =
            (BurnpackStore::from_bytes(None), Twin::new(&device()), Model::new());
        own.save_into(&mut store).unwrap();
        twin.load_quantized(&mut store).unwrap();
        assert_close(twin.run(), own.run(), INT8, name);
        assert!(contents(&mut saved(&twin)) == contents(&mut store), "{name}");
        back.load_quantized(&mut saved(&twin)).unwrap();
        assert_eq!(values(back.run()), values(own.run()));
    }
}

#[test]
fn a_released_file_loads_into_stock_layers() {
    for (file, count) in [("version-1.bpk", 9), ("version-1-absmax.bpk", 4)] {
        // Each holds packed layers, and beside them the floats that they decode to.
        let fresh = || vec![nn::LinearConfig::new(40, 3).init(&device()); count];
        let mut both = (fresh(), fresh());
        both.load_quantized(&mut BurnpackStore::from_file(fixture(file))).unwrap();
        assert!(formats_of(&both.0).iter().all(Option::is_some));
        for (packed, float) in both.0.iter().zip(&both.1) {
            assert_eq!(values(packed.weight.val()), values(float.weight.val()));
        }
    }
}

#[test]
fn a_plain_save_writes_the_decoded_weights() {
    let (model, mut store) = (
        packed(Stock::new(&device()), Format::Q4_0, Compute::Exact),
        BurnpackStore::from_bytes(None),
    );
    model.save_into(&mut store).unwrap();
    let mut float = Stock::new(&Device::flex());
    float.load_from(&mut store).unwrap();
    assert_close(float.run(), model.run(), EXACT, "the model");
}

#[test]
fn a_packed_file_that_does_not_fit_is_refused() {
    let mut store = saved(&packed(Stock::new(&device()), Format::Q4_0, Compute::Int8));
    assert_refused(
        Stock::new(&Device::flex()).load_quantized(&mut store),
        &["\"table\"", "burn_quant::device()"],
    );
    let mut other =
        Stock { row: nn::LinearConfig::new(64, 41).init(&device()), ..Stock::new(&device()) };
    assert_refused(other.load_quantized(&mut store), &["\"row\"", "[41, 64]"]);
    assert_eq!(formats_of(&other), [None; 5]);
}

/// The weights of [`Stock`] as PyTorch has them, with the matrices in `format`.
fn file(scratch: &Scratch, name: &str, format: Format) -> Checkpoint {
    let model = seeded(Stock::new(&Device::flex()));
    let vector =
        |name, param: Option<Param<Tensor<1>>>| stored(name, param.unwrap().val(), Format::F32);
    let tensors = vec![
        stored("table.weight", model.table.weight.val(), format),
        stored("row.weight", model.row.weight.val().transpose(), format),
        stored("col.weight", model.col.weight.val().transpose(), Format::F32),
        stored("conv.weight", model.conv.weight.val(), Format::F32),
        stored("bare", model.bare.val(), format),
        vector("row.bias", model.row.bias),
        vector("col.bias", model.col.bias),
        vector("conv.bias", model.conv.bias),
        vector("norm.weight", Some(model.norm.gamma)),
        vector("norm.bias", model.norm.beta),
    ];
    scratch.checkpoint(name, tensors)
}

fn load<M: Module>(loader: Loader, file: &Checkpoint, mut module: M) -> M {
    loader.plan(file, &module).unwrap().load(file, &mut module).unwrap();
    module
}

#[test]
fn the_loader_puts_floats_in_both_layouts_on_any_device() {
    let file = file(&Scratch::new(), "float.safetensors", Format::F32);
    let expected = seeded(Stock::new(&Device::flex())).run();
    for device in [Device::flex(), device()] {
        for model in [Stock::new(&device), seeded(Stock::new(&device))] {
            assert_close(load(Loader::new(), &file, model).run(), expected.clone(), EXACT, &device);
        }
    }
}

#[test]
fn the_loader_keeps_what_a_file_has_packed_and_a_save_keeps_its_axes() {
    let scratch = Scratch::new();
    for (name, format) in [("packed.gguf", Format::Q5_0), ("packed.safetensors", Format::NF4)] {
        let file = file(&scratch, name, format);
        let mut model = load(Loader::new(), &file, Stock::new(&device()));
        assert_eq!(formats_of(&model), [Some(format), Some(format), None, None, Some(format)]);
        model.set_compute(Compute::Exact);
        let expected = load(Loader::new(), &file, Stock::new(&Device::flex())).run();
        assert_close(model.run(), expected.clone(), EXACT, name);

        // The bare matrix is square, so its shape does not say which way its blocks run.
        let mut again = Stock::new(&device());
        again.bare = packed(again.bare, Format::Q8_0, Compute::Int8);
        again.load_quantized(&mut saved(&model)).unwrap();
        again.set_compute(Compute::Exact);
        assert_close(again.run(), expected, EXACT, name);
    }
}

#[test]
fn a_policy_in_the_loader_gives_what_it_gives_afterwards() {
    let file = file(&Scratch::new(), "float.safetensors", Format::F32);
    for policy in [Policy::new(Format::Q4_K), Policy::new(Format::NF4), Policy::with_budget(7.0)] {
        let mut after = load(Loader::new(), &file, Stock::new(&device()));
        policy.apply(&mut after).unwrap();
        let during = load(Loader::new().policy(policy), &file, Stock::new(&device()));
        assert_eq!(formats_of(&during), formats_of(&after));
        assert_eq!(values(during.run()), values(after.run()));
    }
}

#[test]
fn a_convolution_keeps_the_blocks_of_a_gguf_file() {
    let weight = uneven([16, 2, 32], 1);
    let file = Scratch::new()
        .checkpoint("conv.gguf", vec![stored("weight", weight.clone(), Format::Q4_0)]);
    let conv = load(
        Loader::new(),
        &file,
        nn::conv::Conv1dConfig::new(2, 16, 32).with_bias(false).init(&device()),
    );
    assert_eq!(formats_of(&conv), [Some(Format::Q4_0)]);
    assert_eq!(
        values(conv.weight.val()),
        values(QTensor::quantize(weight, Format::Q4_0).unwrap().dequantize())
    );
}

#[test]
fn the_loader_ties_a_stock_head_to_its_table() {
    let file = Scratch::new()
        .checkpoint("tied.gguf", vec![stored("0.weight", uneven([50, 64], 1), Format::Q4_0)]);
    let head = nn::LinearConfig::new(64, 50).with_bias(false).init(&device());
    let model = (nn::EmbeddingConfig::new(50, 64).init(&device()), head);
    let model = load(Loader::new().tie("1.weight", "0.weight"), &file, model);
    assert_eq!(formats_of(&model), [Some(Format::Q4_0); 2]);
    assert_eq!(values(model.1.weight.val().transpose()), values(model.0.weight.val()));
}

#[test]
fn a_weight_that_bitsandbytes_wrote_stays_packed() {
    let file = open("bitsandbytes.safetensors");
    let entry = file.tensors().iter().find(|entry| entry.stored == Format::NF4.into()).unwrap();
    let layer =
        nn::LinearConfig::new(entry.shape[1], entry.shape[0]).with_bias(false).init(&device());
    let layer = load(Loader::new().rename(format!("^{}$", entry.name), "weight"), &file, layer);
    assert_eq!(formats_of(&layer), [Some(Format::NF4)]);
    assert_eq!(layer.weight.val().transpose().into_data(), file.read_floats(&entry.name).unwrap());
}

#[test]
fn a_model_moves_with_the_codes_that_the_other_side_can_hold() {
    let model = packed(Stock::new(&device()), Format::Q4_K, Compute::Exact);
    let mut moved = model.clone();
    let other = private_device();
    moved.move_quantized(&other).unwrap();
    assert_eq!(moved.devices(), std::slice::from_ref(&other));
    assert_eq!(formats_of(&moved), [Some(Format::Q4_K); 5]);
    assert_eq!(values(moved.run()), values(model.run()));
    moved.move_quantized(&Device::flex()).unwrap();
    assert_close(moved.run(), model.run(), EXACT, "on Flex");

    let scheme = crate::schemes::scheme("Q4S:block=8");
    let mut layer =
        packed(nn::LinearConfig::new(64, 40).init(&device()), scheme.into(), Compute::Exact);
    let weights = values(layer.weight.val());
    for device in [Device::flex(), device(), other] {
        layer.move_quantized(&device).unwrap();
        assert_eq!(layer.weight.dtype(), burn::tensor::DType::QFloat(scheme));
        assert_eq!(values(layer.weight.val().dequantize()), weights);
    }
}

#[test]
fn layers_convert_to_and_from_stock_ones_with_their_codes() {
    let model = packed(Stock::new(&device()), Format::Q4_K, Compute::Int8);
    for stock in [model.row, model.col] {
        let own = QLinear::from(stock.clone());
        assert_eq!(own.format(), Some(Format::Q4_K));
        assert_eq!(values(own.float_weight()), values(stock.weight.val()));
        assert_eq!(formats_of(&nn::Linear::from(own)), [Some(Format::Q4_K)]);
    }
    assert_eq!(QEmbedding::from(model.table).format(), Some(Format::Q4_K));
}

#[test]
fn a_converted_file_has_its_convolutions_packed() {
    use burn::nn::conv::{Conv1dConfig, Conv2dConfig, ConvTranspose2dConfig};
    use burn_quant::checkpoint::{Entry, Writer};

    let fresh = |device: &Device| {
        let conv = |channels| Conv2dConfig::new(channels, [3, 3]).with_bias(false).init(device);
        let back = ConvTranspose2dConfig::new([5, 8], [2, 2]).with_bias(false).init(device);
        (
            conv([32, 5]),
            conv([3, 4]),
            Conv1dConfig::new(32, 4, 3).with_bias(false).init(device),
            back,
        )
    };
    let shapes = [vec![5, 32, 3, 3], vec![4, 3, 3, 3], vec![4, 32, 3], vec![5, 8, 2, 2]];
    let (scratch, name) = (Scratch::new(), |index: usize| format!("{index}.weight"));
    let entries = (0..)
        .zip(&shapes)
        .map(|(index, shape)| Entry::new(name(index), shape.clone(), Format::F32));
    let mut writer =
        Writer::safetensors(scratch.path("float.safetensors"), entries.collect()).unwrap();
    for shape in &shapes {
        writer.write(uneven([shape.iter().product()], 1).into_data().as_bytes()).unwrap();
    }
    writer.finish().unwrap();
    let open = |file: &str| Checkpoint::open(scratch.path(file)).unwrap();
    let report = open("float.safetensors")
        .quantize_to(scratch.path("packed.gguf"), &Policy::new(Format::Q8_0), |_| {})
        .unwrap();
    assert!(report.bits_per_weight() < 10.0, "{report}");
    open("packed.gguf").dequantize_to(scratch.path("back.safetensors"), |_| {}).unwrap();

    let load = |file: &str, device: &Device| {
        let (file, mut model) = (open(file), fresh(device));
        Loader::new().plan(&file, &model).unwrap().load(&file, &mut model).unwrap();
        model
    };
    let model = load("packed.gguf", &device());
    assert_eq!(formats_of(&model)[..3], [Some(Format::Q8_0), None, Some(Format::Q8_0)]);
    for (file, bound) in
        [("float.safetensors", 1e-4), ("back.safetensors", 0.0), ("packed.gguf", 0.0)]
    {
        let other = load(file, &Device::flex());
        assert_close(model.0.weight.val(), other.0.weight.val(), bound, file);
        assert_close(model.2.weight.val(), other.2.weight.val(), bound, file);
        assert_close(model.3.weight.val(), other.3.weight.val(), bound, file);
        assert_eq!(open(file).read_floats(&name(0)).unwrap().shape()[..], shapes[0][..]);
    }
}
