//! Integer groups are written as compressed-tensors writes them.

use burn_quant::checkpoint::{Checkpoint, Entry};
use burn_quant::{Format, Grouped, Kept, Policy};

use super::{Folder, WEIGHT, open_kind};
use crate::support::{Scratch, assert_refused, float};

#[test]
fn a_weight_is_written_as_the_tensors_that_it_was_read_from() {
    for kind in ["compressed-w4a16", "compressed-w4a16-asym"] {
        let (file, scratch) = (open_kind(kind), Scratch::new());
        let again = scratch.checkpoint(
            "again.safetensors",
            vec![(file.tensors()[0].clone(), file.read_bytes(WEIGHT).unwrap())],
        );
        assert_eq!((again.tensors(), again.digest(WEIGHT)), (file.tensors(), file.digest(WEIGHT)));

        let written = std::fs::read(scratch.path("again.safetensors")).unwrap();
        let written = safetensors::SafeTensors::deserialize(&written).unwrap();
        assert_eq!(written.len(), Folder::of(kind).tensors.len());
        for (Entry { name, shape, .. }, bytes) in Folder::of(kind).tensors.values() {
            let own = written.tensor(name).unwrap();
            assert!(own.shape() == shape && own.data() == bytes, "{name}");
        }
    }
}

#[test]
fn only_linear_layers_that_the_group_divides_are_packed() {
    let (scratch, policy) = (Scratch::new(), Policy::new(Format::from(Grouped::INT4)));
    let names =
        ["up.weight", "experts.0.up.weight", "ragged.weight", "mlp.gate.weight", "embed.weight"];
    let tensors =
        names.map(|name| float(name, [64, if name == "ragged.weight" { 200 } else { 256 }]));
    let file = scratch.checkpoint("in.safetensors", tensors.into());
    let report = file.quantize_to(scratch.path("out.safetensors"), &policy, |_| {}).unwrap();
    let written = Checkpoint::open(scratch.path("out.safetensors")).unwrap();
    let is_packed = names.map(|name| written.tensor(name).unwrap().stored != Format::F32.into());
    assert_eq!(is_packed, [true, true, false, false, false]);
    assert_eq!(
        report.layers.iter().find(|layer| layer.path == "mlp.gate").unwrap().kept,
        Some(Kept::Runtime)
    );

    let config: serde_json::Value =
        serde_json::from_str(written.metadata()["quantization_config"].as_str().unwrap()).unwrap();
    let mut ignored: Vec<String> = serde_json::from_value(config["ignore"].clone()).unwrap();
    ignored.sort();
    assert_eq!(ignored, ["embed", "lm_head", "mlp.gate", "ragged"]);
    let with_biases = Policy::new("int4:bias".parse::<Format>().unwrap());
    assert_refused(
        file.quantize_to(scratch.path("out.safetensors"), &with_biases, |_| {}),
        &["cannot hold"],
    );
}
