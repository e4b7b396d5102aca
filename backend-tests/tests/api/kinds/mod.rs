//! Other tools' quantized checkpoints, against what those tools decode.

mod configs;
mod refusals;
mod variants;
mod writing;

use std::collections::BTreeMap;

use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn_quant::checkpoint::{Checkpoint, Entry, Limits, Loader};
use burn_quant::{AdapterConfig, Adapters, Compute, Format, Policy, QLinear, QuantizeModule};
use serde_json::Value;

use crate::support::*;

const LAYER: &str = "model.layers.0.mlp.up_proj";
const WEIGHT: &str = "model.layers.0.mlp.up_proj.weight";

/// Each with its format, and the bits of the floats that its tool decodes to.
const KINDS: [(&str, &str, i32); 17] = [
    ("gptq", "INT4:group=64:zero", 11),
    ("gptq-act-order", "INT4:group=64:zero:ordered", 11),
    ("gptq-8bit", "INT8:group=64:zero", 11),
    ("awq", "INT4:group=64:zero", 11),
    ("compressed-w4a16", "INT4:group=128:scale=f32", 23),
    ("compressed-w4a16-asym", "INT4:group=128:scale=f32:zero", 23),
    ("compressed-w8a8", "INT8:group=row:scale=f32", 23),
    ("compressed-fp8-dynamic", "FP8:group=row:scale=f32", 23),
    ("compressed-nvfp4a16", "NVFP4", 7),
    ("compressed-mxfp4a16", "MXFP4", 23),
    ("fp8-blocks", "FP8:group=64:scale=f32", 8),
    ("bitsandbytes-int8", "INT8:group=row:scale=f32", 21),
    ("mlx-affine-4bit", "INT4:group=64:bias", 9),
    ("mlx-affine-3bit", "INT3:group=64:bias", 9),
    ("mlx-mxfp4-4bit", "MXFP4", 23),
    ("mlx-nvfp4-4bit", "NVFP4", 23),
    ("modelopt-nvfp4", "NVFP4", 21),
];

fn open_kind(kind: &str) -> Checkpoint {
    open(&format!("kinds/{kind}"))
}

fn floats(file: &Checkpoint) -> Tensor<2> {
    Tensor::from_data(file.read_floats(WEIGHT).unwrap(), &device())
}

fn loader() -> Loader {
    Loader::new().rename(format!(r"^{LAYER}\."), "")
}

fn loaded<M: Module>(file: &Checkpoint, mut layer: M) -> M {
    loader().plan(file, &layer).unwrap().load(file, &mut layer).unwrap();
    layer
}

/// A fixture's tensors and config, to be changed and written again.
struct Folder {
    tensors: BTreeMap<String, (Entry, Vec<u8>)>,
    config: Value,
}

impl Folder {
    fn of(kind: &str) -> Self {
        let (scratch, read) = (Scratch::new(), |name| {
            std::fs::read(fixture(&format!("kinds/{kind}/{name}"))).unwrap()
        });
        let raw =
            Checkpoint::open(scratch.put("raw.safetensors", read("model.safetensors"))).unwrap();
        let tensor = |entry: &Entry| {
            (
                entry.name.rsplit('.').next().unwrap().to_owned(),
                (entry.clone(), raw.read_bytes(&entry.name).unwrap()),
            )
        };
        let config: Value = serde_json::from_slice(&read("config.json")).unwrap();
        let config = config.get("quantization").unwrap_or(&config["quantization_config"]).clone();
        Self { tensors: raw.tensors().iter().map(tensor).collect(), config }
    }

    /// Sets the value at a JSON pointer, whose last key may be new.
    fn set(mut self, pointer: &str, value: impl Into<Value>) -> Self {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        self.config.pointer_mut(parent).unwrap()[key] = value.into();
        self
    }

    fn with(
        mut self,
        part: &str,
        shape: &[usize],
        stored: impl Into<burn_quant::checkpoint::Stored>,
        bytes: &[u8],
    ) -> Self {
        let entry = Entry::new(format!("{LAYER}.{part}"), shape.into(), stored);
        let bytes = bytes.iter().copied().cycle().take(entry.bytes().unwrap()).collect();
        self.tensors.insert(part.to_owned(), (entry, bytes));
        self
    }

    fn without(mut self, part: &str) -> Self {
        self.tensors.remove(part).unwrap();
        self
    }

    fn edit(mut self, part: &str, edit: impl FnOnce(&mut [u8])) -> Self {
        edit(&mut self.tensors.get_mut(part).unwrap().1);
        self
    }

    /// With a shard for each tensor, and no config.
    fn shards(&self) -> Scratch {
        let (scratch, mut index) = (Scratch::new(), serde_json::Map::new());
        for (part, tensor) in &self.tensors {
            scratch.checkpoint(&format!("{part}.safetensors"), vec![tensor.clone()]);
            index.insert(tensor.0.name.clone(), format!("{part}.safetensors").into());
        }
        scratch.put(
            "model.safetensors.index.json",
            serde_json::json!({ "weight_map": index }).to_string(),
        );
        scratch
    }

    fn open(&self) -> burn_quant::Result<Checkpoint> {
        let scratch = self.shards();
        scratch.put(
            "config.json",
            serde_json::json!({ "quantization_config": self.config }).to_string(),
        );
        Checkpoint::open(scratch.path(""))
    }

    #[track_caller]
    fn floats(&self) -> Vec<f32> {
        values(floats(&self.open().unwrap()))
    }
}

#[test]
fn each_kind_is_one_tensor_with_the_values_that_its_tool_decodes() {
    for (kind, format, precision) in KINDS {
        let file = open_kind(kind);
        let [entry] = file.tensors() else { panic!("{kind}: {:?}", file.tensors()) };
        assert_eq!(
            (&*entry.name, &entry.shape[..], &*entry.stored.to_string()),
            (WEIGHT, &[128, 256][..], format)
        );
        let expected = values(floats(&open(&format!("kinds/{kind}.expected.safetensors"))));
        for (ours, theirs) in values(floats(&file)).chunks(256).zip(expected.chunks(256)) {
            let bound =
                theirs.iter().fold(0.0, |peak, x| x.abs().max(peak)) * 2f32.powi(-precision);
            assert!(ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= bound), "{kind}");
        }
        assert_eq!(Folder::of(kind).floats(), values(floats(&file)), "{kind} in shards");
    }
}

#[test]
fn a_layer_keeps_every_code_in_about_the_room_of_the_file() {
    let input = uneven([5, 256], 1);
    for (kind, format, _) in KINDS {
        let (file, on_disk) = (
            open_kind(kind),
            Folder::of(kind).tensors.values().map(|one| one.1.len()).sum::<usize>(),
        );
        let (layer, weight) = (loaded(&file, bare_layer(256, 128)), floats(&file));
        let packed = layer.packed().unwrap();
        assert_eq!(
            (packed.format().to_string(), packed.to_bytes()),
            (format.into(), file.read_bytes(WEIGHT).unwrap())
        );
        assert_eq!(values(packed.dequantize()), values(weight.clone()), "{kind}");
        assert!(packed.size_in_bytes() as f64 <= 1.15 * on_disk as f64, "{kind}");

        let expected = input.clone().matmul(weight.transpose());
        assert!(relative_error(layer.forward(input.clone()), expected.clone()) < 2e-4, "{kind}");
        assert!(
            relative_error(
                layer.with_compute(Compute::Exact).forward(input.clone()),
                expected.clone()
            ) < 1e-11
        );

        let ours = burn_quant::device();
        let stock = loaded(&file, nn::LinearConfig::new(256, 128).with_bias(false).init(&ours));
        let output = stock.forward(input.clone().to_device(&ours)).to_device(&device());
        assert!(relative_error(output, expected) < 2e-4, "{kind}");
        assert_eq!(
            QLinear::from(stock).packed().unwrap().to_bytes(),
            file.read_bytes(WEIGHT).unwrap()
        );
    }
}

#[test]
fn a_layer_saves_through_burn_store_and_takes_an_adapter() {
    let (scratch, input) = (Scratch::new(), uneven([3, 256], 2));
    for (kind, ..) in KINDS {
        let file = open_kind(kind);
        let mut layer = loaded(&file, bare_layer(256, 128));
        let path = scratch.path(&format!("{kind}.bpk"));
        layer.save_into(&mut BurnpackStore::from_file(&path)).unwrap();
        let mut again = bare_layer(256, 128);
        again.load_quantized(&mut BurnpackStore::from_file(&path)).unwrap();
        assert_eq!(
            values(again.forward(input.clone())),
            values(layer.forward(input.clone())),
            "{kind}"
        );
        assert_eq!(
            bits(Checkpoint::open(path).unwrap().read_floats("weight").unwrap()),
            bits(floats(&file).into_data())
        );

        layer.attach_adapters(&AdapterConfig::new("", 4)).unwrap();
        let tracked = Tensor::from_inner(input.clone()).require_grad();
        let gradients = layer.train().forward(tracked.clone()).sum().backward();
        let expected = floats(&file).sum_dim(0).repeat_dim(0, 3);
        assert!(relative_error(tracked.grad(&gradients).unwrap(), expected) < 1e-10, "{kind}");
    }
}

#[test]
fn a_stored_layer_with_ordered_groups_opens_for_good() {
    let mut layer = bare_layer(256, 16);
    layer.load_quantized(&mut BurnpackStore::from_file(fixture("version-1-grouped.bpk"))).unwrap();
    assert_eq!(
        values(layer.float_weight().transpose()),
        values(floats(&open_kind("gptq-act-order")).narrow(0, 0, 16))
    );
}

#[test]
fn a_digest_covers_every_part_and_a_failed_load_changes_nothing() {
    let swap = |bytes: &mut [u8]| {
        let other = (4..).step_by(4).find(|&at| bytes[at] != bytes[0]).unwrap();
        bytes.swap(0, other);
    };
    for (kind, part) in [
        ("gptq-act-order", "g_idx"),
        ("gptq", "qzeros"),
        ("awq", "scales"),
        ("mlx-affine-4bit", "biases"),
        ("modelopt-nvfp4", "weight_scale_2"),
    ] {
        let digests =
            BTreeMap::from([(WEIGHT.to_owned(), open_kind(kind).digest(WEIGHT).unwrap())]);
        let load = |file: &Checkpoint, layer: &mut QLinear| {
            loader().verify(digests.clone()).plan(file, layer)?.load(file, layer)
        };
        load(&Folder::of(kind).open().unwrap(), &mut bare_layer(256, 128)).unwrap();

        let changed = Folder::of(kind)
            .edit(part, |bytes| if part == "g_idx" { swap(bytes) } else { bytes[0] ^= 1 });
        let mut layer = bare_layer(256, 128);
        assert_refused(load(&changed.open().unwrap(), &mut layer), &[WEIGHT, "digest"]);
        assert_eq!(layer.format(), None);
    }
    let mut limits = Limits::default();
    limits.total_bytes = Some(16_000);
    assert_refused(
        loader().limits(limits).plan(&open_kind("awq"), &bare_layer(256, 128)),
        &["16000"],
    );
}

#[test]
fn each_kind_converts_to_floats_and_to_gguf() {
    let scratch = Scratch::new();
    let (floats_path, gguf) = (scratch.path("f32.safetensors"), scratch.path("out.gguf"));
    for (kind, ..) in KINDS {
        let (file, reopened) = (open_kind(kind), |path| floats(&Checkpoint::open(path).unwrap()));
        file.dequantize_to(&floats_path, |_| {}).unwrap();
        assert_eq!(values(reopened(&floats_path)), values(floats(&file)), "{kind}");
        for path in [&gguf, &floats_path] {
            file.quantize_to(path, &Policy::default(), |_| {}).unwrap();
            assert_eq!(values(reopened(path)), values(floats(&file)), "{kind}");
        }
        for policy in [Policy::new(Format::Q8_0), Policy::with_budget(9.0)] {
            file.quantize_to(&gguf, &policy, |_| {}).unwrap();
            assert!(relative_error(reopened(&gguf), floats(&file)) < 1e-4, "{kind}");
        }
    }
}

#[test]
fn gpt_oss_s_experts_are_listed_as_transformers_has_them_and_load_packed() {
    const NAME: &str = "model.layers.0.mlp.experts.down_proj";
    let (file, scratch) = (open_kind("gpt-oss"), Scratch::new());
    let expected = open("kinds/gpt-oss.expected.safetensors");
    file.dequantize_to(scratch.path("f32.safetensors"), |_| {}).unwrap();
    for ours in [&file, &Checkpoint::open(scratch.path("f32.safetensors")).unwrap()] {
        // As values, since ggml's MXFP4 has no negative zero.
        let [ours, theirs] = [ours, &expected]
            .map(|one| Tensor::<3>::from_data(one.read_floats(NAME).unwrap(), &device()));
        assert_eq!((ours.dims(), values(ours)), (theirs.dims(), values(theirs)));
    }
    let turned = Tensor::<3>::from_data(expected.read_floats(NAME).unwrap(), &device()).transpose();
    file.quantize_to(scratch.path("out.gguf"), &Policy::default(), |_| {}).unwrap();
    let gguf = Checkpoint::open(scratch.path("out.gguf")).unwrap();
    assert_eq!(gguf.tensors(), [Entry::new(NAME, vec![2, 64, 256], Format::MXFP4)]);

    let loader = Loader::new().rename(NAME, "weight");
    let turning = loader.clone().transform("weight", burn_quant::checkpoint::Transform::Transpose);
    for (loader, file, format) in [
        (&turning, &file, Some(Format::MXFP4)),
        (&turning, &expected, None),
        (&loader, &gguf, Some(Format::MXFP4)),
    ] {
        let mut layer = burn_quant::QExpertsConfig::new(2, 256, 64).init(&device());
        loader.plan(file, &layer).unwrap().load(file, &mut layer).unwrap();
        let weights = layer.experts().iter().map(|expert| expert.float_weight().transpose());
        assert_eq!(values(Tensor::cat(weights.collect(), 0)), values(turned.clone()));
        assert_eq!(layer.experts()[1].format(), format);
    }
}
