//! NF4 and FP4, against bitsandbytes.

use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use burn_quant::checkpoint::{Checkpoint, Entry, Loader};
use burn_quant::{Absmax, Format, QTensor};
use safetensors::SafeTensors;

use crate::support::{
    Scratch, assert_refused, bare_layer, device, fixture, open, relative_error, uneven, values,
};

const CASES: [(&str, &str); 5] = [
    ("nf4", "NF4"),
    ("nf4_double", "NF4:double"),
    ("nf4_ragged", "NF4"),
    ("nf4_block128", "NF4:block=128"),
    ("fp4", "FP4"),
];

fn expected(name: &str) -> Tensor<2> {
    Tensor::from_data(
        open("bitsandbytes.expected.safetensors").read_floats(name).unwrap(),
        &device(),
    )
}

fn quantized(source: &Tensor<2>, format: &str) -> QTensor {
    QTensor::quantize(source.clone(), format.parse().unwrap()).unwrap()
}

/// The fixture's tensors as they are in the file, companions apart.
fn raw_tensors() -> Vec<(Entry, Vec<u8>)> {
    let bytes = std::fs::read(fixture("bitsandbytes.safetensors")).unwrap();
    let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
    let dtype = |dtype| if dtype == safetensors::Dtype::U8 { DType::U8 } else { DType::F32 };
    tensors
        .map(|(name, view)| {
            (Entry::new(name, view.shape().to_vec(), dtype(view.dtype())), view.data().to_vec())
        })
        .collect()
}

#[test]
fn checkpoints_stay_packed_and_decode_as_bitsandbytes_does() {
    for file in ["bitsandbytes.safetensors", "bitsandbytes-sharded"].map(open) {
        assert_eq!(file.tensors().len(), CASES.len());
        for (name, format) in CASES {
            let expected = expected(&format!("{name}.weight"));
            let mut layer = bare_layer(expected.dims()[1], expected.dims()[0]);
            Loader::new()
                .rename(format!(r"^{name}\."), "")
                .plan(&file, &layer)
                .unwrap()
                .load(&file, &mut layer)
                .unwrap();
            assert_eq!(layer.format(), format.parse().ok());
            for (ours, theirs) in
                values(layer.packed().unwrap().dequantize()).into_iter().zip(values(expected))
            {
                assert!(
                    (ours - theirs).abs() <= f32::EPSILON * theirs.abs(),
                    "{name}: {ours} for {theirs}"
                );
            }
        }
    }
}

#[test]
fn encoding_leaves_no_more_error_than_bitsandbytes() {
    for (name, format) in CASES {
        let source = expected(&format!("{name}.source"));
        let [ours, theirs] =
            [quantized(&source, format).dequantize(), expected(&format!("{name}.weight"))]
                .map(|decoded| relative_error(decoded, source.clone()));
        assert!(ours <= theirs, "{name}: {ours} for {theirs}");
    }
}

#[test]
fn every_value_gets_the_nearest_level_of_its_own_block() {
    let levels = raw_tensors()
        .into_iter()
        .find(|(entry, _)| entry.name == "nf4.weight.quant_map")
        .unwrap()
        .1;
    let levels: Vec<_> = levels.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    for (format, dims, block) in [
        ("NF4", [3, 33], 64),
        ("NF4:block=2", [5, 7], 2),
        ("NF4:block=22", [40, 31], 22),
        ("NF4:block=row", [19, 33], 33),
        ("NF4:block=4096", [70, 100], 4096),
    ] {
        let source = uneven(dims, 1);
        let decoded = quantized(&source, format).dequantize();
        assert_eq!(decoded.dims(), dims);
        for (source, decoded) in values(source).chunks(block).zip(values(decoded).chunks(block)) {
            let peak = source.iter().fold(0f32, |peak, x| peak.max(x.abs()));
            for (x, decoded) in source.iter().zip(decoded) {
                let nearest = levels
                    .iter()
                    .map(|level| level * peak)
                    .min_by(|a, b| (a - x).abs().total_cmp(&(b - x).abs()));
                assert_eq!(Some(*decoded), nearest, "{format}");
            }
        }
    }
}

#[test]
fn options_combine_and_survive_their_names_and_bytes() {
    let (signed, positive) = (uneven([37, 75], 2), uneven([37, 75], 3).abs() + 0.1);
    for block in ["", ":block=6", ":block=row"] {
        for double in ["", ":double"] {
            let error = |source: &Tensor<2>, zero: &str| {
                let packed = quantized(source, &format!("NF4{block}{double}{zero}"));
                let again = QTensor::from_bytes(
                    &packed.to_bytes(),
                    packed.dims(),
                    packed.format().to_string().parse().unwrap(),
                    &device(),
                );
                assert_eq!(values(again.unwrap().dequantize()), values(packed.dequantize()));
                for dtype in [FloatDType::F16, FloatDType::BF16] {
                    assert_eq!(
                        packed.dequantize_as(dtype).into_data(),
                        packed.dequantize().cast(dtype).into_data()
                    );
                }
                relative_error(packed.dequantize(), source.clone())
            };
            assert!(
                error(&signed, "") < 0.015 && error(&signed, ":zero") < 0.015,
                "{block}{double}"
            );
            assert!(error(&positive, ":zero") < error(&positive, "") / 2.0, "{block}{double}");
        }
    }
    assert_refused(Absmax::NF4.with_block(33), &["even", "33"]);
}

#[test]
fn rows_of_zeros_and_empty_shapes_work_with_every_option() {
    for format in ["NF4", "NF4:double", "NF4:zero", "FP4:double:zero", "FP8"] {
        let decoded =
            values(quantized(&uneven([3, 128], 4).slice_fill(s![1, ..], 0.0), format).dequantize());
        assert!(
            decoded[128..256] == [0.0; 128] && decoded.iter().all(|x| x.is_finite()),
            "{format}"
        );
        for dims in [[0, 64], [4, 0]] {
            let packed = quantized(&Tensor::zeros(dims, &device()), format);
            assert_eq!(
                QTensor::from_bytes(&packed.to_bytes(), dims, packed.format(), &device())
                    .unwrap()
                    .dequantize()
                    .dims(),
                dims
            );
        }
    }
}

#[test]
fn sizes_count_all_that_is_stored() {
    let source = uneven([1024, 1024], 5);
    let (plain, double) = (quantized(&source, "NF4"), quantized(&source, "NF4:double"));
    // Codes, scales and the table of levels; then the second scales, their offset and their table.
    assert_eq!(plain.size_in_bytes(), (1 << 19) + 4 * 16_384 + 64);
    assert_eq!(double.size_in_bytes(), (1 << 19) + 16_384 + 64 + 4 * 64 + 4 + 1024);
    assert_eq!(Format::NF4.bits_per_weight(), 4.5);
    assert!((4.12..4.14).contains(&(32.0 / double.compression_ratio())));
}

#[test]
fn what_we_write_has_the_tensors_that_bitsandbytes_wrote() {
    let (scratch, file) = (Scratch::new(), open("bitsandbytes.safetensors"));
    let tensors = file
        .tensors()
        .iter()
        .map(|entry| (entry.clone(), file.read_packed(&entry.name, &device()).unwrap().to_bytes()));
    scratch.checkpoint("out.safetensors", tensors.collect());
    let written = std::fs::read(scratch.path("out.safetensors")).unwrap();
    let written = SafeTensors::deserialize(&written).unwrap();
    assert_eq!(written.len(), raw_tensors().len());
    for (entry, theirs) in raw_tensors() {
        let ours = written.tensor(&entry.name).unwrap();
        if entry.name.contains("quant_state") {
            let [mut ours, mut theirs] = [ours.data(), &theirs]
                .map(|bytes| serde_json::from_slice::<serde_json::Value>(bytes).unwrap());
            let [a, b] = [&mut ours, &mut theirs]
                .map(|state| state["nested_offset"].take().as_f64().map(|offset| offset as f32));
            assert_eq!((ours, a), (theirs, b));
        } else {
            // The nibble after an odd number of codes means nothing.
            let len = theirs.len() - usize::from(entry.name == "nf4_ragged.weight");
            assert_eq!(
                (ours.shape(), &ours.data()[..len]),
                (&entry.shape[..], &theirs[..len]),
                "{}",
                entry.name
            );
        }
    }
}

#[test]
fn a_missing_or_inconsistent_companion_is_named() {
    let scratch = Scratch::new();
    let changed = |name: &str, change: fn(&mut Entry, &mut Vec<u8>)| {
        let mut tensors = raw_tensors();
        let (entry, bytes) = tensors.iter_mut().find(|(entry, _)| entry.name == name).unwrap();
        change(entry, bytes);
        let mut writer = burn_quant::checkpoint::Writer::safetensors(
            scratch.path("m"),
            tensors.iter().map(|one| one.0.clone()).collect(),
        )
        .unwrap();
        tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
        writer.finish().unwrap();
        assert_refused(
            Checkpoint::open(scratch.path("m"))
                .and_then(|file| file.read_packed("nf4_double.weight", &device())),
            &[name],
        );
    };
    for suffix in [
        "",
        ".absmax",
        ".nested_absmax",
        ".quant_map",
        ".nested_quant_map",
        ".quant_state.bitsandbytes__nf4",
    ] {
        let name = format!("nf4_double.weight{suffix}");
        changed(&name, |entry, _| entry.name = "other".to_owned());
        changed(&name, |entry, bytes| {
            entry.shape[0] /= 2;
            bytes.truncate(bytes.len() / 2);
        });
    }
    changed("nf4_double.weight.quant_map", |_, bytes| bytes[7] ^= 0x80);
}
