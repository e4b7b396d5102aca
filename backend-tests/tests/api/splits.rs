//! Fused tensors that a load splits.

use burn::prelude::*;
use burn_quant::checkpoint::{Loader, Transform};
use burn_quant::{Format, Policy, QLinear, QLinearConfig};

use crate::support::*;

const ROWS: [usize; 3] = [600, 21, 43];

fn layers() -> [QLinear; 3] {
    ROWS.map(|rows| QLinearConfig::new(1024, rows).init(&device()))
}

fn splitting() -> Loader {
    Loader::new().split_rows("qkv", ["0", "1", "2"].into_iter().zip(ROWS))
}

fn joined(layers: &[QLinear]) -> Vec<f32> {
    values(Tensor::cat(layers.iter().map(|layer| layer.float_weight().transpose()).collect(), 0))
}

#[test]
fn a_fused_weight_is_split_by_rows_and_stays_packed() {
    for (name, format, kept) in [
        ("in.gguf", "Q4_K", "Q4_K"),
        ("in.gguf", "F16", "F16"),
        ("in.safetensors", "NF4:double", "NF4"),
        ("in.safetensors", "int4:zero", "int4:zero"),
    ] {
        let (weight, bias) = (
            stored("qkv.weight", uneven([664, 1024], 1), format.parse().unwrap()),
            float("qkv.bias", [664]),
        );
        let (file, mut layers) = (Scratch::new().checkpoint(name, vec![weight, bias]), layers());
        let loaded = splitting().plan(&file, &layers).unwrap().load(&file, &mut layers).unwrap();
        assert!(layers.iter().all(|layer| layer.format() == kept.parse().ok()), "{format}");
        assert_eq!(
            joined(&layers),
            Vec::from_iter(file.read_floats("qkv.weight").unwrap().iter::<f32>())
        );
        assert_eq!(values(layers[2].bias.as_ref().unwrap().val()), values(uneven([664], 3))[621..]);
        let before: usize = loaded.report.layers.iter().map(|layer| layer.bytes_before).sum();
        assert!(before.abs_diff(file.tensor("qkv.weight").unwrap().bytes().unwrap()) <= 1);
    }
}

#[test]
fn a_policy_encodes_each_part_from_its_own_rows() {
    let file = Scratch::new().checkpoint(
        "in.safetensors",
        vec![float("qkv.weight", [664, 1024]), float("qkv.bias", [664])],
    );
    let whole = burn_quant::QTensor::quantize(uneven([664, 1024], 3), Format::Q8_0).unwrap();
    for policy in [Policy::new(Format::Q8_0), Policy::with_budget(12.0)] {
        let mut layers = layers();
        splitting().policy(policy).plan(&file, &layers).unwrap().load(&file, &mut layers).unwrap();
        assert_eq!(joined(&layers), values(whole.dequantize()));
    }
}

#[test]
fn parts_may_take_turns_and_must_cover_the_tensor() {
    let file = Scratch::new()
        .checkpoint("in.gguf", vec![stored("both.weight", uneven([6, 32], 1), Format::Q8_0)]);
    let (mut layers, parts) =
        ([bare_layer(32, 2), bare_layer(32, 4)], vec![("0".to_owned(), 1), ("1".to_owned(), 2)]);
    let split = |turns| {
        Loader::new().transform("both", Transform::Split { axis: 0, parts: parts.clone(), turns })
    };
    split(2).plan(&file, &layers).unwrap().load(&file, &mut layers).unwrap();
    let all = Tensor::<2>::from_data(file.read_floats("both.weight").unwrap(), &device());
    assert_eq!(
        joined(&layers),
        values(all.select(0, Tensor::from_data([0, 3, 1, 2, 4, 5], &device())))
    );
    for turns in [0, 1, 4] {
        assert_refused(
            split(turns).plan(&file, &layers),
            &["both.weight", "split(0, [1, 2]", "[6, 32]"],
        );
    }
}
