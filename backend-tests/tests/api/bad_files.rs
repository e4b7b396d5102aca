//! Files that must be refused, by name and without harm.

use burn_quant::checkpoint::{Checkpoint, Stored};
use fastrand::Rng;

use crate::support::{Scratch, assert_refused, fixture};

fn bytes(name: &str) -> Vec<u8> {
    std::fs::read(fixture(name)).unwrap()
}

#[track_caller]
fn assert_bytes_refused(bytes: impl AsRef<[u8]>, words: &[&str]) {
    assert_refused(Checkpoint::open(Scratch::new().put("model", bytes)), words);
}

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn gguf(tensors: u64, keys: u64, rest: &[&[u8]]) -> Vec<u8> {
    [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes(), &rest.concat(), &[0; 256]]
        .concat()
}

fn tensor(name: &str, dims: &[u64], kind: u32, offset: u64) -> Vec<u8> {
    let rank = (dims.len() as u32).to_le_bytes();
    [
        string(name),
        rank.into(),
        dims.iter().flat_map(|len| len.to_le_bytes()).collect(),
        kind.to_le_bytes().into(),
        offset.to_le_bytes().into(),
    ]
    .concat()
}

fn safetensors(header: &str) -> Vec<u8> {
    [string(header), vec![0; 16]].concat()
}

#[test]
fn what_people_get_in_place_of_a_model_is_named() {
    for (name, cause) in [
        ("big-endian", "big-endian"),
        ("cut-short", "cut short"),
        ("lfs-pointer", "Git LFS pointer"),
        ("web-page", "web page"),
    ] {
        assert_refused(
            Checkpoint::open(fixture(&format!("bad-{name}.gguf"))),
            &[&format!("bad-{name}.gguf"), cause],
        );
    }
    assert_bytes_refused("", &["empty"]);
    assert_bytes_refused(b"PK\x03\x04 and more bytes", &["PyTorch"]);
    assert_bytes_refused(&bytes("bitsandbytes.safetensors")[..9000], &["cut short"]);
    assert_refused(Checkpoint::open(fixture("absent.gguf")), &["absent.gguf"]);
    assert_refused(Checkpoint::open(Scratch::new().path("")), &["no GGUF or safetensors"]);
}

#[test]
fn a_missing_file_is_told_from_a_damaged_one_by_its_source() {
    use std::error::Error as _;
    use std::io::{Error, ErrorKind::NotFound};

    let scratch = Scratch::new();
    let part = scratch.put("m-00001-of-00002.gguf", bytes("small-split-00001-of-00002.gguf"));
    let missing = [
        Checkpoint::open(scratch.path("absent.gguf")).map(drop),
        Checkpoint::open(part).map(drop),
        burn_quant::Policy::from_file(scratch.path("absent.toml")).map(drop),
        burn_quant::Adapters::load_adapters(&mut crate::support::Model::new(), scratch.path("")),
    ];
    for error in missing.map(Result::unwrap_err) {
        assert_eq!(error.io_error().map(Error::kind), Some(NotFound), "{error}");
        assert_eq!(error.source().unwrap().downcast_ref().map(Error::kind), Some(NotFound));
    }
    let damaged = Checkpoint::open(fixture("bad-cut-short.gguf")).unwrap_err();
    assert!(damaged.io_error().is_none() && damaged.source().is_none());
}

#[test]
fn a_missing_part_or_shard_is_named() {
    let scratch = Scratch::new();
    let first = scratch.put("m-00001-of-00002.gguf", bytes("small-split-00001-of-00002.gguf"));
    assert_refused(Checkpoint::open(&first), &["m-00002-of-00002.gguf"]);
    scratch.put("m-00002-of-00002.gguf", bytes("small.gguf"));
    assert_refused(Checkpoint::open(&first), &["not part 2 of 2"]);
    assert_bytes_refused(bytes("small-split-00001-of-00002.gguf"), &["one of 2 parts"]);
    assert_bytes_refused(
        bytes("bitsandbytes-sharded/model.safetensors.index.json"),
        &["model-00001-of-00002.safetensors"],
    );
    for shard in ["../other.safetensors", "/other.safetensors", "a/../../b"] {
        assert_bytes_refused(
            format!(r#"{{"weight_map": {{"w": "{shard}"}}}}"#),
            &[shard, "outside its folder"],
        );
    }
}

#[test]
fn claims_beyond_the_file_are_refused_without_allocating_for_them() {
    let (huge, array) = ((1u64 << 40).to_le_bytes(), 9u32.to_le_bytes());
    let nested = [&array[..], &1u64.to_le_bytes()].concat().repeat(20);
    let files = [
        (gguf(1 << 40, 0, &[]), "tensors"),
        (gguf(0, 100_000, &[]), "keys"),
        (gguf(0, 1, &[&huge]), "string"),
        (gguf(0, 1, &[&string("k"), &array, &8u32.to_le_bytes(), &huge]), "strings"),
        (
            gguf(0, 1, &[&string("k"), &array, &6u32.to_le_bytes(), &30_000_000u64.to_le_bytes()]),
            "array items",
        ),
        (gguf(0, 1, &[&string("k"), &array, &nested]), "nest deeper"),
        (gguf(1, 0, &[&tensor("w", &[1; 5], 0, 0)]), "5 axes"),
        (gguf(1, 0, &[&tensor("w", &[1 << 40, 1 << 40, 0], 0, 0)]), "too large"),
        (gguf(1, 0, &[&tensor("w", &[1 << 20, 1 << 10], 0, 0)]), "cut short"),
        ([&90_000_000u64.to_le_bytes()[..], b"{}"].concat(), "claims a header"),
    ];
    for (file, cause) in files {
        let peak = allocation_counter::measure(|| assert_bytes_refused(&file, &[cause])).bytes_max;
        assert!(peak < 100_000, "{cause}: {peak} bytes");
    }
}

#[test]
fn tensors_that_overlap_repeat_or_misstate_their_size_are_refused() {
    assert_bytes_refused(
        gguf(2, 0, &[&tensor("a", &[16], 0, 0), &tensor("b", &[4], 0, 32)]),
        &["\"a\"", "\"b\"", "overlap"],
    );
    assert_bytes_refused(
        gguf(2, 0, &[&tensor("a\x1b[2J", &[4], 0, 0), &tensor("a\x1b[2J", &[4], 0, 32)]),
        &["two tensors", "a\\u{1b}[2J"],
    );
    assert_bytes_refused(gguf(1, 0, &[&tensor("a", &[33], 2, 0)]), &["33", "Q4_0"]);
    let item = |name: &str, start: u8, end: u8| {
        format!(r#""{name}":{{"dtype":"F32","shape":[2],"data_offsets":[{start},{end}]}}"#)
    };
    for (second, cause) in [
        (item("b", 4, 12), "overlap"),
        (item("a", 8, 16), "two tensors"),
        (item("b", 8, 12), "takes 8 bytes"),
    ] {
        assert_bytes_refused(safetensors(&format!("{{{},{second}}}", item("a", 0, 8))), &[cause]);
    }
}

#[test]
fn a_tensor_of_an_unknown_type_is_listed_and_refused_alone() {
    let files = [
        (gguf(2, 0, &[&tensor("new", &[32], 77, 0), &tensor("old", &[2], 0, 64)]), "77"),
        (
            safetensors(
                r#"{"new":{"dtype":"F5","shape":[3],"data_offsets":[0,2]},"old":{"dtype":"F32","shape":[2],"data_offsets":[2,10]}}"#,
            ),
            "F5",
        ),
    ];
    for (file, kind) in files {
        let checkpoint = Checkpoint::open(Scratch::new().put("model", file)).unwrap();
        assert!(matches!(checkpoint.tensors()[0].stored, Stored::Unknown(_)));
        assert_refused(checkpoint.read_floats("new"), &["\"new\"", kind]);
        assert_eq!(checkpoint.read_floats("old").unwrap().num_elements(), 2);
    }
}

#[test]
fn cut_and_mutated_files_give_errors_and_never_panic() {
    let (scratch, mut rng, mut refused) = (Scratch::new(), Rng::with_seed(1), 0);
    for (name, header) in
        [("small.gguf", 420), ("every-type.gguf", 1300), ("bitsandbytes.safetensors", 14_000)]
    {
        let whole = bytes(name);
        for round in 0..600 {
            let mut file = whole.clone();
            match round % 4 {
                0 => file.truncate(rng.usize(..whole.len() - 32)),
                1 => file[rng.usize(..header)] = rng.digit(10) as u8,
                2 => file[rng.usize(..header)] ^= 1 << rng.u8(..8),
                _ => file[rng.usize(..header)..][..8].fill([0, 0xff][rng.usize(..2)]),
            }
            let read_all = |checkpoint: Checkpoint| {
                checkpoint
                    .tensors()
                    .iter()
                    .try_for_each(|entry| checkpoint.read_floats(&entry.name).map(drop))
            };
            let result = Checkpoint::open(scratch.put("model", &file)).and_then(read_all);
            assert!(
                result.is_err() || file.len() == whole.len(),
                "{name} cut to {} bytes",
                file.len()
            );
            refused += usize::from(result.is_err());
        }
    }
    assert!(refused > 900, "{refused}");
}
