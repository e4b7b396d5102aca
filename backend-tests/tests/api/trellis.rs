//! The trellis formats as tensors and layers, and the files that hold any format.

use std::path::{Path, PathBuf};

use burn::prelude::*;
use burn::store::BurnpackStore;
use burn_quant::checkpoint::{Checkpoint, Entry, Loader, Transform, Writer};
use burn_quant::transformer::Pairing;
use burn_quant::{
    Compute, Format, Policy, Protection, QEmbedding, QExpertsConfig, QLinear, QLinearConfig,
    QTensor, QuantizeModule, Runtime, Trellis,
};

use crate::support::*;

const GRADED: Format = Format::Trellis(Trellis::ALL[2].graded());

fn float_file(folder: &Path, tensors: Vec<(Entry, Vec<u8>)>) -> Checkpoint {
    let (path, (entries, bytes)): (_, (_, Vec<_>)) =
        (folder.join("float.safetensors"), tensors.into_iter().unzip());
    let mut writer = Writer::safetensors(&path, entries).unwrap();
    bytes.iter().for_each(|bytes| writer.write(bytes).unwrap());
    writer.finish().unwrap();
    Checkpoint::open(path).unwrap()
}

fn for_burn(source: &Checkpoint, folder: &Path, mut policy: Policy) -> PathBuf {
    let path = folder.join("packed.safetensors");
    (policy.runtime, policy.embeddings) = (Runtime::Burn, Some(Protection::Off));
    source.quantize_to(&path, &policy, |_| {}).unwrap();
    path
}

#[derive(Module, Debug)]
struct Model {
    conv: nn::conv::Conv1d,
    proj: QLinear,
}

fn model() -> Model {
    let device = burn_quant::device();
    let conv = nn::conv::Conv1dConfig::new(24, 5, 3).with_bias(false).init(&device);
    Model { conv, proj: QLinearConfig::new(75, 130).with_bias(false).init(&device) }
}

fn models_file(folder: &Path) -> Checkpoint {
    float_file(folder, vec![float("conv.weight", [5, 24, 3]), float("proj.weight", [130, 75])])
}

fn loaded(loader: Loader, path: impl AsRef<Path>) -> burn_quant::Result<Model> {
    let (checkpoint, mut model) = (Checkpoint::open(path)?, model());
    loader.plan(&checkpoint, &model)?.load(&checkpoint, &mut model).map(|_| model)
}

#[test]
fn any_rows_keep_their_values() {
    for format in [Format::TRELLIS3, GRADED] {
        let matrix = QTensor::quantize(uneven([130, 75], 1), format).unwrap();
        let parts = [0..16, 16..21, 21..130].map(|rows| matrix.slice_rows(rows).unwrap());
        assert_eq!(values(parts[1].dequantize()), values(matrix.dequantize().narrow(0, 16, 5)));
        let joined = QTensor::cat(&parts).unwrap();
        assert_eq!(values(joined.dequantize()), values(matrix.dequantize()));
        assert_eq!(joined.format(), if format == GRADED { Format::Rotated8 } else { format });
        let again =
            QTensor::from_bytes(&parts[0].to_bytes(), [16, 75], parts[0].format(), &device())
                .unwrap();
        assert_eq!(values(again.dequantize()), values(parts[0].dequantize()));
    }
}

#[test]
fn a_table_is_looked_up_and_is_its_own_head() {
    for format in [Format::TRELLIS2, GRADED] {
        let matrix = QTensor::quantize(uneven([130, 75], 1), format).unwrap();
        let (all, indices) =
            (matrix.dequantize(), Tensor::<1, Int>::from_data([129, 0, 17, 17], &device()));
        let rows =
            QEmbedding::from_packed(matrix.clone()).forward(indices.clone().unsqueeze::<2>());
        assert_eq!(values(rows.clone()), values(all.clone().select(0, indices)));
        let expected = rows.clone().matmul(all.transpose().unsqueeze());
        assert!(relative_error(matrix.linear(rows, Compute::Int8).unwrap(), expected) < 5e-4);
    }
}

#[test]
fn a_budget_goes_down_to_two_bits_except_for_gguf() {
    let folder = tempfile::tempdir().unwrap();
    let source = float_file(
        folder.path(),
        vec![float("a.weight", [512, 1024]), float("b.weight", [512, 1024])],
    );
    for bits in [2.07, 2.6, 4.5] {
        let path = for_burn(&source, folder.path(), Policy::with_budget(bits));
        let size = path.metadata().unwrap().len() as f64 * 8.0 / (1 << 20) as f64;
        assert!((bits - 0.5..=bits).contains(&size), "{size} for {bits}");
        let mut layers = [(); 2].map(|()| bare_layer(1024, 512));
        assert!(Policy::with_budget(bits).apply(&mut layers).unwrap().bits_per_weight() <= bits);
    }
    let gguf = |policy| source.dry_run(folder.path().join("out.gguf"), &policy);
    assert!(
        gguf(Policy::with_budget(4.5))
            .unwrap()
            .layers
            .iter()
            .all(|layer| Format::GGUF.contains(&layer.format.unwrap()))
    );
    assert_refused(gguf(Policy::with_budget(2.1)), &["too small"]);
    assert_refused(gguf(Policy::new(Format::TRELLIS4)), &["trellis4", "only Burn"]);
}

#[test]
fn a_file_for_burn_holds_any_format_as_a_policy_makes_it_in_memory() {
    let folder = tempfile::tempdir().unwrap();
    let source = models_file(folder.path());
    for name in [
        "trellis2",
        "trellis5:graded",
        "rotated8",
        "q4_k",
        "nf4",
        "int4:group=32:zero",
        "nvfp4",
        "f16",
    ] {
        let policy = Policy::new(name.parse::<Format>().unwrap());
        let path = for_burn(&source, folder.path(), policy.clone());
        let stored = loaded(Loader::new(), &path).unwrap();
        let direct =
            loaded(Loader::new().policy(policy), folder.path().join("float.safetensors")).unwrap();
        for (own, expected) in [
            (stored.proj.float_weight(), direct.proj.float_weight()),
            (stored.conv.weight.val().flatten(1, 2), direct.conv.weight.val().flatten(1, 2)),
        ] {
            assert!(relative_error(own.cast(burn::tensor::DType::F32), expected) < 1e-3, "{name}");
        }
        // It is a source like any other.
        let (packed, plain) =
            (Checkpoint::open(&path).unwrap(), folder.path().join("plain.safetensors"));
        packed.dequantize_to(&plain, |_| {}).unwrap();
        assert_eq!(
            Checkpoint::open(&plain).unwrap().tensor("conv.weight").unwrap().shape,
            [5, 24, 3]
        );
        for other in ["again.gguf", "again.safetensors"].map(|name| folder.path().join(name)) {
            packed.quantize_to(&other, &Policy::default(), |_| {}).unwrap();
            let again =
                loaded(Loader::new().float_dtype(burn::tensor::FloatDType::F32), other).unwrap();
            assert!(
                relative_error(
                    again.proj.float_weight(),
                    stored.proj.float_weight().cast(burn::tensor::DType::F32)
                ) < 1e-12,
                "{name}"
            );
        }
    }
}

#[test]
fn a_load_moves_rows_and_takes_experts_apart_without_encoding_them_again() {
    let folder = tempfile::tempdir().unwrap();
    let path = for_burn(&models_file(folder.path()), folder.path(), Policy::new(Format::TRELLIS3));
    let turning =
        || Loader::new().transform("proj", Transform::Rope { heads: 5, to: Pairing::Halves });
    let [packed, floats] =
        [turning(), turning().unpack()].map(|loader| loaded(loader, &path).unwrap().proj);
    assert_eq!(packed.packed().unwrap().format(), Format::TRELLIS3);
    assert_eq!(values(packed.float_weight()), values(floats.float_weight()));

    let source = float_file(folder.path(), vec![float("experts.weight", [3, 21, 64])]);
    let stack =
        Checkpoint::open(for_burn(&source, folder.path(), Policy::new(Format::TRELLIS4))).unwrap();
    let mut layer = Mixture { experts: QExpertsConfig::new(3, 64, 21).init(&device()) };
    Loader::new().plan(&stack, &layer).unwrap().load(&stack, &mut layer).unwrap();
    let all = Tensor::<3>::from_data(stack.read_floats("experts.weight").unwrap(), &device());
    let (token, chosen) = (uneven([1, 64], 2), Tensor::from_data([[2, 0]], &device()));
    let expected = all
        .select(0, Tensor::from_data([2, 0], &device()))
        .matmul(token.clone().transpose().unsqueeze());
    assert_eq!(layer.experts.experts()[2].packed().unwrap().format(), Format::TRELLIS4);
    assert!(
        relative_error(layer.experts.forward(token, chosen), expected.reshape([1, 2, 21])) < 5e-4
    );
}

#[derive(Module, Debug)]
struct Mixture {
    experts: burn_quant::QExperts,
}

#[test]
fn damaged_or_cut_data_is_refused_by_the_tensors_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = for_burn(&models_file(folder.path()), folder.path(), Policy::new(Format::TRELLIS3));
    let whole = std::fs::read(&path).unwrap();
    let refused = |bytes: &[u8], words: &[&str]| {
        std::fs::write(&path, bytes).unwrap();
        assert_refused(loaded(Loader::new(), &path), words);
    };
    for from_the_end in [1, 200, 3000] {
        let mut bytes = whole.clone();
        bytes[whole.len() - from_the_end] ^= 4;
        refused(&bytes, &["proj.weight", "damaged"]);
        refused(&whole[..whole.len() - from_the_end], &["proj.weight", "cut short"]);
    }
    for (old, new, words) in [
        ("[130,75]", "[131,75]", ["proj.weight", "bytes"]),
        ("trellis3", "trellis9", ["conv.weight", "trellis9"]),
        (r#"version\":1"#, r#"version\":2"#, ["packed.safetensors", "version 2"]),
    ] {
        let (mut bytes, at) = (
            whole.clone(),
            whole.windows(old.len()).position(|part| part == old.as_bytes()).unwrap(),
        );
        bytes[at..][..new.len()].copy_from_slice(new.as_bytes());
        refused(&bytes, &words);
    }
}

/// Both files hold the layers of `models_file`.
#[test]
fn kept_files_open() {
    let folder = tempfile::tempdir().unwrap();
    models_file(folder.path());
    let (float, mut saved) =
        (loaded(Loader::new(), folder.path().join("float.safetensors")).unwrap(), model());
    saved.load_quantized(&mut BurnpackStore::from_file(fixture("trellis.bpk"))).unwrap();
    for kept in [saved, loaded(Loader::new(), fixture("for-burn-1.safetensors")).unwrap()] {
        assert_eq!(kept.proj.packed().unwrap().format(), GRADED);
        assert!(relative_error(kept.proj.float_weight(), float.proj.float_weight()) < 0.015);
        assert!(relative_error(kept.conv.weight.val(), float.conv.weight.val()) < 0.015);
    }
}
