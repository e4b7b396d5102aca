//! Saving and loading through burn-store.

use burn::prelude::*;
use burn::store::{
    BurnToPyTorchAdapter, BurnpackStore, ModuleSnapshot, ModuleStore, PyTorchToBurnAdapter,
    SafetensorsStore,
};
use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::{AdapterConfig, Adapters, Format, Policy, QLinearConfig, QuantizeModule};
use safetensors::{SafeTensors, tensor::TensorView};

use crate::support::{Model, Scratch, assert_refused, device, fixture, formats, values};

#[derive(Module, Debug)]
struct StockModel {
    table: nn::Embedding,
    norm: nn::LayerNorm,
    layers: Vec<nn::Linear>,
}

impl StockModel {
    fn new() -> Self {
        let device = &device();
        let second =
            nn::LinearConfig::new(40, 64).with_bias(false).with_layout(nn::LinearLayout::Col);
        Self {
            table: nn::EmbeddingConfig::new(50, 64).init(device),
            norm: nn::LayerNormConfig::new(64).init(device),
            layers: vec![nn::LinearConfig::new(64, 40).init(device), second.init(device)],
        }
    }

    fn weights(&self) -> [Vec<f32>; 3] {
        [&self.table.weight, &self.layers[0].weight, &self.layers[1].weight]
            .map(|weight| values(weight.val()))
    }
}

fn weights(model: &Model) -> [Vec<f32>; 3] {
    [model.table.float_weight(), model.layers[0].float_weight(), model.layers[1].float_weight()]
        .map(values)
}

fn quantized(format: Format) -> Model {
    let mut model = Model::new();
    model.quantize(format).unwrap();
    model
}

fn saved<S: ModuleStore>(module: &impl Module, mut store: S) -> S {
    module.save_into(&mut store).unwrap();
    store
}

/// A safetensors checkpoint in which `edit` has changed or, by returning false, dropped tensors.
fn edited(model: &Model, edit: impl Fn(&str, &mut Vec<u8>) -> bool) -> SafetensorsStore {
    let file = saved(model, SafetensorsStore::from_bytes(None)).get_bytes().unwrap();
    let tensors = SafeTensors::deserialize(&file).unwrap().tensors();
    let kept: Vec<_> = tensors
        .iter()
        .map(|(name, view)| (name, view, view.data().to_vec()))
        .filter_map(|(name, view, mut bytes)| edit(name, &mut bytes).then_some((name, view, bytes)))
        .collect();
    let views = kept.iter().map(|(name, view, bytes)| {
        (name, TensorView::new(view.dtype(), view.shape().to_vec(), bytes).unwrap())
    });
    SafetensorsStore::from_bytes(Some(safetensors::serialize(views, None).unwrap()))
}

#[test]
fn float_checkpoints_pass_between_burns_layers_and_ours() {
    let stock = StockModel::new();
    let mut model = Model::new();
    let result = model.load_from(&mut saved(&stock, BurnpackStore::from_bytes(None))).unwrap();
    assert!(result.missing.is_empty() && result.unused.is_empty());
    assert_eq!(weights(&model), stock.weights());
    assert_eq!(StockModel::new().load_record(model.into_record()).weights(), stock.weights());
}

#[test]
fn pytorch_checkpoints_are_transposed_as_they_are_for_linear() {
    let stock = nn::LinearConfig::new(8, 8).init(&device());
    let file =
        saved(&stock, SafetensorsStore::from_bytes(None).with_to_adapter(BurnToPyTorchAdapter))
            .get_bytes();
    let mut store =
        SafetensorsStore::from_bytes(Some(file.unwrap())).with_from_adapter(PyTorchToBurnAdapter);
    let mut layer = QLinearConfig::new(8, 8).init(&device());
    layer.load_from(&mut store).unwrap();
    assert_eq!(values(layer.float_weight()), values(stock.weight.val()));
}

#[test]
fn a_fresh_model_takes_the_formats_of_its_checkpoint() {
    fn check(model: &Model, store: impl ModuleStore) {
        let mut loaded = Model::new();
        let result = loaded.load_quantized(&mut saved(model, store)).unwrap();
        assert!(result.missing.is_empty() && result.unused.is_empty());
        assert_eq!(
            (loaded.formats(), values(loaded.run())),
            (model.formats(), values(model.run()))
        );
    }
    for format in formats() {
        let mut model = Model::new();
        model.table.quantize(Format::Q8_0).unwrap();
        model.layers[1].quantize(format).unwrap();
        check(&model, BurnpackStore::from_bytes(None));
        check(&model, SafetensorsStore::from_bytes(None));
    }
}

#[test]
fn a_packed_model_follows_its_checkpoint_into_another_format() {
    // Q4_0 and IQ4_NL take the same number of bytes.
    for format in [Format::IQ4_NL, Format::Q6_K] {
        let model = quantized(format);
        let mut by_store = quantized(Format::Q4_0);
        by_store.load_from(&mut saved(&model, BurnpackStore::from_bytes(None))).unwrap();
        let by_record = quantized(Format::Q4_0).load_record(model.clone().into_record());
        for loaded in [by_store, by_record] {
            assert_eq!(
                (loaded.formats(), values(loaded.run())),
                (model.formats(), values(model.run()))
            );
        }
    }
}

#[test]
fn blocks_without_their_header_never_load_as_another_format() {
    let store = edited(&quantized(Format::IQ4_NL), |name, _| !name.ends_with(".format"));
    let mut model = quantized(Format::Q4_0);
    let before = weights(&model);
    let result = model.load_from(&mut store.allow_partial(true)).unwrap();
    assert_eq!(weights(&model), before);
    assert!(result.unused.contains(&"table.weight.IQ4_NL".to_owned()), "{result:?}");
}

#[test]
fn float_and_packed_never_load_into_each_other_unnoticed() {
    let mut packed = saved(&quantized(Format::Q4_0), BurnpackStore::from_bytes(None));
    assert!(Model::new().load_from(&mut packed).unwrap_err().to_string().contains("table.weight"));
    let mut float = saved(&Model::new(), BurnpackStore::from_bytes(None));
    assert!(quantized(Format::Q4_0).load_from(&mut float).is_err());
    let error = quantized(Format::Q4_0).load_quantized(&mut float).unwrap_err().to_string();
    assert!(error.contains("\"table\"") && error.contains("before quantizing"), "{error}");
}

#[test]
fn damaged_checkpoints_are_refused_with_the_cause_and_change_nothing() {
    let model = quantized(Format::Q4_0);
    let damage = |tensor: &'static str, bytes: &'static [u8]| {
        edited(&model, move |name, stored| {
            if name == tensor {
                stored[..bytes.len()].copy_from_slice(bytes);
            }
            true
        })
    };
    let header = "layers.1.weight.format";
    for (mut store, cause) in [
        (damage(header, b"burn-quant 4"), "version"),
        (damage(header, b"burn-quant 3 Q9_9"), "unknown format"),
        (damage(header, b"burn-quant 3 Q4_0 64 41"), "[64, 41]"),
        (damage(header, b"burn-quant 3 Q4_0 64 40 1e0 false int4"), "\"int4\""),
        (damage(header, b"\xff\xff"), "damaged"),
        (damage("layers.1.weight.Q4_0", b"\xff\x7f"), "NaN"),
        (edited(&model, |name, _| name != "layers.1.weight.Q4_0"), "Q4_0"),
    ] {
        let mut target = quantized(Format::Q8_0);
        let before = weights(&target);
        let typed = target.load_quantized(&mut store).unwrap_err().to_string();
        assert_eq!(weights(&target), before);
        let plain = target.load_from(&mut store).unwrap_err().to_string();
        assert_eq!(target.layers[1].format(), Some(Format::Q8_0));
        for message in [typed, plain] {
            assert!(message.contains("layers.1") && message.contains(cause), "{cause}: {message}");
        }
    }
}

#[test]
fn a_lenient_store_cannot_leave_a_layer_without_its_blocks() {
    let store = edited(&quantized(Format::Q4_0), |name, _| name != "layers.0.weight.Q4_0");
    let error =
        Model::new().load_quantized(&mut store.allow_partial(true)).unwrap_err().to_string();
    assert!(error.contains("\"layers.0\"") && error.contains("not loaded"), "{error}");
}

#[test]
fn a_checkpoint_lists_and_decodes_saved_layers_and_sends_a_load_to_load_quantized() {
    let scratch = Scratch::new();
    for name in ["Q4_K", "NF4:double", "Q4S:block=8:scale=f32"] {
        let model = quantized(name.parse().unwrap());
        saved(&model, BurnpackStore::from_file(scratch.path("m.bpk")).overwrite(true));
        saved(&model, SafetensorsStore::from_file(scratch.path("m.safetensors")).overwrite(true));
        for file in
            ["m.bpk", "m.safetensors"].map(|file| Checkpoint::open(scratch.path(file)).unwrap())
        {
            assert_eq!(
                (file.tensors().len(), file.tensor("table.weight").unwrap().stored.to_string()),
                (6, name.to_owned())
            );
            file.dequantize_to(scratch.path("float.safetensors"), |_| {}).unwrap();
            let floats = Checkpoint::open(scratch.path("float.safetensors")).unwrap();
            let read = |name| Vec::from_iter(floats.read_floats(name).unwrap().iter::<f32>());
            assert_eq!(read("table.weight"), values(model.table.float_weight()));
            // A scheme is stored in the shape of Burn's layer.
            let weight = model.layers[0].float_weight();
            assert_eq!(
                read("layers.0.weight"),
                values(if name.starts_with("Q4S") { weight } else { weight.transpose() })
            );

            assert_refused(Loader::new().plan(&file, &Model::new()), &["load_quantized"]);
            assert_refused(
                Loader::new().allow_partial().plan(&file, &Model::new()),
                &["load_quantized"],
            );
            assert_refused(
                file.quantize_to(scratch.path("o.gguf"), &Policy::new(Format::Q8_0), |_| {}),
                &["load_quantized"],
            );
        }
    }
}

#[test]
fn a_parameter_that_is_not_finite_is_not_saved() {
    let (scratch, mut model) = (Scratch::new(), quantized(Format::Q8_0));
    model.norm.gamma = model.norm.gamma.map(|gamma| gamma / 0.0);
    let mut store = BurnpackStore::from_file(scratch.put("m.bpk", "old")).overwrite(true);
    assert_refused(model.save_quantized(&mut store), &["norm.gamma", "infinity"]);
    assert_eq!(std::fs::read(scratch.path("m.bpk")).unwrap(), b"old");
}

/// The file holds a layer with a scale and an adapter of alpha 5, and the float layer that equals it.
#[test]
fn a_version_2_checkpoint_still_opens() {
    let mut both = [(); 2].map(|()| QLinearConfig::new(64, 3).with_bias(false).init(&device()));
    both.attach_adapters(&AdapterConfig::new("0", 2)).unwrap();
    both.load_quantized(&mut BurnpackStore::from_file(fixture("version-2.bpk"))).unwrap();
    assert_eq!(
        both[0].packed().map(|packed| (packed.format(), packed.scale())),
        Some((Format::NVFP4, 0.003))
    );
    let [merged, float] = both.map(|layer| nn::Linear::from(layer).weight.val());
    assert!(crate::support::relative_error(merged, float) < 1e-13);
}

/// The file holds a `[3, 40]` layer in each format, and beside it the floats that they decode to.
#[test]
fn a_version_1_checkpoint_still_opens() {
    let files = [
        (
            "version-1.bpk",
            &["Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ4_NL", "IQ4_XS", "F32", "F16", "BF16"][..],
        ),
        ("version-1-absmax.bpk", &["NF4", "NF4:block=6:double:zero", "FP4:block=row", "FP8"]),
    ];
    for (file, names) in files {
        let fresh =
            || Vec::from_iter(names.iter().map(|_| QLinearConfig::new(40, 3).init(&device())));
        let mut both = (fresh(), fresh());
        both.load_quantized(&mut BurnpackStore::from_file(fixture(file))).unwrap();
        for ((packed, float), name) in both.0.iter().zip(&both.1).zip(names) {
            assert_eq!((packed.format(), float.format()), (Some(name.parse().unwrap()), None));
            assert_eq!(values(packed.float_weight()), values(float.float_weight()), "{name}");
        }
    }
}
