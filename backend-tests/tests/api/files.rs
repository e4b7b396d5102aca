//! Reading and writing files, against those of the formats' own tools.

use burn::tensor::DType;
use burn_quant::checkpoint::{Array, Checkpoint, Entry, Metadata, Stored, Value, Writer};
use burn_quant::{Format, Kept, Mode, Policy, Protection};
use safetensors::SafeTensors;

use crate::support::{Scratch, assert_refused, bits, device, fixture, float, open, stored, uneven};

/// Through the safetensors crate, so that our reader does not judge itself.
fn assert_decodes_as(checkpoint: &Checkpoint, expected: &std::path::Path) {
    let expected = std::fs::read(expected).unwrap();
    let expected = SafeTensors::deserialize(&expected).unwrap();
    assert_eq!(checkpoint.tensors().len(), expected.len());
    for (name, view) in expected.tensors() {
        let values = checkpoint.read_floats(&name).unwrap();
        assert_eq!((&values.shape()[..], values.as_bytes()), (view.shape(), view.data()), "{name}");
    }
}

#[test]
fn every_type_decodes_as_ggml_does() {
    let checkpoint = open("every-type.gguf");
    assert_decodes_as(&checkpoint, fixture("every-type.expected.safetensors").as_ref());
    assert!(
        Format::GGUF
            .iter()
            .all(|&format| checkpoint.tensors().iter().any(|entry| entry.stored == format.into()))
    );
}

#[test]
fn a_file_opens_from_memory_or_a_reader_unless_it_needs_others() {
    let from_bytes =
        |name| Checkpoint::from_bytes("fetched", std::fs::read(fixture(name)).unwrap());
    let expected = fixture("every-type.expected.safetensors");
    assert_decodes_as(&from_bytes("every-type.gguf").unwrap(), expected.as_ref());
    let reader = std::io::BufReader::new(std::fs::File::open(&expected).unwrap());
    assert_decodes_as(&Checkpoint::from_reader("fetched", reader).unwrap(), expected.as_ref());

    assert_refused(from_bytes("bad-cut-short.gguf"), &["fetched"]);
    for name in
        ["small-split-00001-of-00002.gguf", "bitsandbytes-sharded/model.safetensors.index.json"]
    {
        assert_refused(from_bytes(name), &["fetched", "needs other files"]);
    }
    // Its name is no path, even if a config lies there.
    let path = fixture("kinds/awq/model.safetensors");
    let alone = Checkpoint::from_bytes(&path, std::fs::read(&path).unwrap()).unwrap();
    assert_refused(alone.read_floats("model.layers.0.mlp.up_proj.qweight"), &["config"]);
}

#[test]
fn eight_bit_floats_decode_as_pytorch_does_and_stay_packed() {
    let checkpoint = open("float8.safetensors");
    assert_decodes_as(&checkpoint, fixture("float8.expected.safetensors").as_ref());
    for entry in checkpoint.tensors() {
        let packed = checkpoint.read_packed(&entry.name, &device()).unwrap();
        assert_eq!(packed.format().to_string().parse(), Ok(packed.format()));
        assert_eq!(packed.to_bytes(), checkpoint.read_bytes(&entry.name).unwrap());
        assert_eq!(
            bits(packed.dequantize().into_data()),
            bits(checkpoint.read_floats(&entry.name).unwrap())
        );
    }
    let nan = burn_quant::QTensor::from_bytes(&[1, 0x7f], [1, 2], Format::F8_E4M3, &device());
    assert_refused(nan, &["NaN"]);
}

#[test]
fn versions_alignments_and_parts_give_the_same_tensors() {
    for name in [
        "small",
        "small-v2",
        "small-align64",
        "small-split-00001-of-00002",
        "small-split-00002-of-00002",
    ] {
        let checkpoint = open(&format!("{name}.gguf"));
        assert_decodes_as(&checkpoint, fixture("small.expected.safetensors").as_ref());
        assert_eq!(checkpoint.metadata()["general.name"].as_str(), Some("poids légers 重み"));
        assert_eq!(
            checkpoint.metadata()["fixture.words"],
            Value::Array(Array::String(["a", "", "ß"].map(String::from).into()))
        );
        let experts = checkpoint.read_packed("experts", &device()).unwrap();
        assert_eq!((experts.dims(), experts.format()), ([6, 64], Format::Q8_0));
    }
}

#[test]
fn dequantized_files_are_safetensors_with_the_same_names_and_values() {
    let scratch = Scratch::new();
    for name in ["every-type.gguf", "small.gguf", "bitsandbytes-sharded"] {
        open(name).dequantize_to(scratch.path("out.safetensors"), |_| {}).unwrap();
        assert_decodes_as(&open(name), &scratch.path("out.safetensors"));
    }
}

#[test]
fn every_kind_of_metadata_and_rank_survives_writing() {
    use Value::*;
    let arrays = vec![
        self::Array::I16(vec![-1, 2]),
        self::Array::Bool(vec![true, false]),
        self::Array::F64(vec![]),
        self::Array::Bytes(vec![vec![0xff], vec![]]),
    ];
    let vocabulary = self::Array::String((0..260_000).map(|token| format!("t{token}")).collect());
    let values = [
        U8(1),
        I8(-2),
        U16(3),
        I16(-4),
        U32(5),
        I32(-6),
        F32(0.5),
        Bool(true),
        String("é".into()),
        Bytes(vec![0xc3]),
        U64(u64::MAX),
        I64(i64::MIN),
        F64(1e300),
        Array(self::Array::Array(arrays)),
        Array(vocabulary),
    ];
    let mut metadata: Metadata = values
        .into_iter()
        .enumerate()
        .map(|(index, value)| (format!("key.{index}"), value))
        .collect();
    metadata.insert("general.alignment".into(), U32(24));
    let tensors = [
        stored("one", uneven([7], 1), Format::F16),
        stored("four", uneven([2, 1, 3, 64], 2), Format::NVFP4),
        (Entry::new("ints", vec![3], DType::I8), vec![1, 2, 255]),
        (Entry::new("empty", vec![0, 32], Format::Q4_0), vec![]),
    ];
    let scratch = Scratch::new();
    let mut writer = Writer::gguf(
        scratch.path("all.gguf"),
        &metadata,
        tensors.iter().map(|one| one.0.clone()).collect(),
    )
    .unwrap();
    tensors.iter().for_each(|(_, bytes)| writer.write(bytes).unwrap());
    writer.finish().unwrap();

    let read = Checkpoint::open(scratch.path("")).unwrap();
    assert!(*read.metadata() == metadata);
    for (entry, bytes) in tensors {
        assert_eq!(
            (read.tensor(&entry.name), read.read_bytes(&entry.name).unwrap()),
            (Some(&entry), bytes)
        );
    }
    assert_eq!(Vec::from_iter(read.read_floats("ints").unwrap().iter::<f32>()), [1.0, 2.0, -1.0]);
}

#[test]
fn a_write_that_fails_leaves_the_old_file_and_nothing_else() {
    let scratch = Scratch::new();
    let path = scratch.put("model.gguf", "old");
    let entry = |format, cols| Entry::new("w", vec![2, cols], format);
    let start = |entries| Writer::gguf(&path, &Metadata::new(), entries);
    assert_refused(start(vec![entry(Format::NF4, 64)]), &["\"w\"", "NF4"]);
    assert_refused(start(vec![entry(Format::Q4_K, 576)]), &["576", "256"]);
    assert_refused(start(vec![entry(Format::F32, 1); 2]), &["two tensors"]);
    let mut writer = start(vec![entry(Format::Q4_0, 32)]).unwrap();
    assert_refused(writer.write(&[0; 35]), &["36", "35"]);
    assert_refused(writer.finish(), &["not been written"]);

    let spoilt =
        (Entry::new("bad.weight", vec![1, 32], Format::F32), f32::NAN.to_le_bytes().repeat(32));
    let other = Scratch::new();
    assert_refused(
        other.checkpoint("in.gguf", vec![spoilt]).quantize_to(
            &path,
            &Policy::new(Format::Q4_0),
            |_| {},
        ),
        &["bad.weight", "NaN"],
    );
    assert_eq!(
        (scratch.names(), std::fs::read(&path).unwrap()),
        (vec!["model.gguf".to_owned()], b"old".to_vec())
    );
}

#[test]
fn quantizing_a_file_names_its_fallbacks_and_keeps_the_rest() {
    let scratch = Scratch::new();
    let tensors = vec![
        float("token_embd.weight", [8, 256]),
        float("blk.0.ffn_down.weight", [8, 512]),
        float("blk.0.ffn_up.weight", [8, 576]),
        float("blk.0.odd.weight", [8, 33]),
        stored("blk.0.attn_norm.weight", uneven([256], 4), Format::F32),
    ];
    let source = scratch.checkpoint("in.gguf", tensors);
    let report =
        source.quantize_to(scratch.path("out.gguf"), &Policy::new(Format::Q4_K), |_| {}).unwrap();
    let written = Checkpoint::open(scratch.path("out.gguf")).unwrap();
    let formats =
        [Format::F32, Format::Q4_K, Format::IQ4_NL, Format::F32, Format::F32].map(Stored::from);
    assert_eq!(Vec::from_iter(written.tensors().iter().map(|entry| entry.stored.clone())), formats);
    assert_eq!(report.layers[0].kept, Some(Kept::Embedding));
    assert!(
        report.layers[2].fallbacks[0].contains("576")
            && report.layers[3].fallbacks[0].contains("33")
    );
    assert_eq!(
        written.read_bytes("blk.0.ffn_down.weight").unwrap(),
        stored("", uneven([8, 512], 3), Format::Q4_K).1
    );
    assert_eq!(
        bits(written.read_floats("blk.0.odd.weight").unwrap()),
        bits(uneven([8, 33], 3).into_data())
    );

    assert_refused(
        source.quantize_to(scratch.path("out.gguf"), &Policy::new(Mode::Fp8), |_| {}),
        &["cannot hold FP8"],
    );
    let mut denying = Policy::new(Format::Q4_K);
    denying.profile.deny.push(Format::IQ4_NL.into());
    assert_refused(
        source.quantize_to(scratch.path("out.gguf"), &denying, |_| {}),
        &["ffn_up", "denies IQ4_NL"],
    );
    open("small-split-00001-of-00002.gguf")
        .quantize_to(scratch.path("joined.gguf"), &Policy::default(), |_| {})
        .unwrap();
    let joined = Checkpoint::open(scratch.path("joined.gguf")).unwrap();
    assert_eq!(joined.metadata(), open("small.gguf").metadata());
    assert_decodes_as(&joined, fixture("small.expected.safetensors").as_ref());
}

#[test]
fn a_layer_held_to_eight_bits_stays_float_in_safetensors() {
    let scratch = Scratch::new();
    let names = ["token_embd.weight", "blk.0.ffn_up.weight"];
    let source = scratch.checkpoint(
        "in.gguf",
        names.map(|name| stored(name, uneven([8, 64], 5), Format::F32)).into(),
    );
    let mut policy = Policy::new(Format::NF4);
    policy.embeddings = Some(Protection::EightBits);
    let report = source.quantize_to(scratch.path("out.safetensors"), &policy, |_| {}).unwrap();
    assert_eq!(report.layers[0].kept, Some(Kept::Embedding));
    let written = Checkpoint::open(scratch.path("out.safetensors")).unwrap();
    assert_eq!(
        names.map(|name| written.tensor(name).unwrap().stored.clone()),
        [Format::F32, Format::NF4].map(Stored::from)
    );
}
