//! What no public call can reach on a test machine.

use std::fs;

use burn::backend::ops::{FloatTensorOps, QTensorOps};
use burn::backend::quantization::{QuantPropagation, QuantScheme, QuantValue};
use burn::backend::{
    DType, Flex, TensorData, TensorMetadata, TensorPrimitive, get_device_settings,
};
use burn_quant::testing::{matmul_under, resolve, room_in};
use burn_quant::{Error, Mode, Packed, Result};

/// Burn offers no way to give Flex this setting, so the shared suite only meets the other one.
#[test]
fn propagation_quantizes_the_product_in_the_scheme_of_the_last_packed_operand() {
    type B = Packed<Flex>;
    let device = Default::default();
    let mut settings = get_device_settings::<B>(&device);
    settings.quantization.propagation = QuantPropagation::Propagate;
    let floats = || B::float_from_data(TensorData::from([[1.0f32, 0.0], [0.0, -1.0]]), &device);
    let [q4, q8] =
        [QuantValue::Q4S, QuantValue::Q8S].map(|value| QuantScheme::default().with_value(value));
    let operand = |scheme: Option<QuantScheme>| match scheme {
        Some(scheme) => TensorPrimitive::<B>::QFloat(B::quantize_dynamic(floats(), &scheme)),
        None => TensorPrimitive::Float(floats()),
    };
    for (lhs, rhs, expected) in
        [(None, Some(q4), q4), (Some(q8), None, q8), (Some(q8), Some(q4), q4)]
    {
        let output = matmul_under(&settings, operand(lhs), operand(rhs));
        assert_eq!(output.dtype(), DType::QFloat(expected));
        output
            .tensor()
            .into_data()
            .assert_approx_eq::<f32>(&[[1.0f32, 0.0], [0.0, 1.0]].into(), Default::default());
    }
    assert_eq!(matmul_under(&settings, operand(None), operand(None)).dtype(), DType::F32);
}

const LADDER: [Mode; 3] = [Mode::Fp8Dynamic, Mode::Int8, Mode::Fp8];

fn failing(bad: &[Mode]) -> impl Fn(Mode) -> Result<()> {
    move |mode| {
        if bad.contains(&mode) { Err(Error::Policy(format!("{mode} is broken"))) } else { Ok(()) }
    }
}

#[test]
fn auto_passes_over_a_mode_that_fails_its_probe_and_says_so() {
    let auto = |bad| resolve(Mode::Auto, &LADDER, failing(bad)).unwrap();
    assert_eq!(auto(&[]), (Mode::Fp8Dynamic, vec![]));
    assert_eq!(auto(&LADDER[..1]), (Mode::Int8, vec!["fp8_dynamic is broken".to_owned()]));
    assert_eq!((auto(&LADDER).0, auto(&LADDER).1.len()), (Mode::None, 3));
}

#[test]
fn an_explicit_mode_that_fails_its_probe_is_an_error() {
    let result = resolve(Mode::Int8, &LADDER, failing(&[Mode::Int8]));
    assert_eq!(result.unwrap_err().to_string(), "int8 is broken");
}

#[test]
fn the_tightest_limit_above_a_nested_group_counts() {
    let root = tempfile::tempdir().unwrap();
    for (file, text) in [
        ("a/memory.max", "1000\n"),
        ("a/memory.stat", "anon 300\nanon_thp 0\nfile 600\n"),
        ("a/b/memory.max", "max\n"),
        ("a/b/c/memory.max", "900\n"),
        ("memory/old/memory.limit_in_bytes", "500\n"),
        ("memory/old/memory.stat", "rss 1\ntotal_rss 100\n"),
    ] {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    assert_eq!(room_in("0::/a/b/c\n", root.path()), Some(700));
    assert_eq!(room_in("5:cpu:/a\n4:memory:/old/job\n0::/\n", root.path()), Some(400));
    assert_eq!(room_in("0::/elsewhere\n", root.path()), None);
}
