//! How a file is replaced.

use std::fs;
use std::path::Path;

use burn_quant::checkpoint::{Checkpoint, Entry, OutputFile};
use burn_quant::{Format, Policy};

use crate::support::{Scratch, assert_refused, fixture, open};

fn copy(scratch: &Scratch, name: &str) -> std::path::PathBuf {
    scratch.put(name.rsplit('/').next().unwrap(), fs::read(fixture(name)).unwrap())
}

#[track_caller]
fn assert_kept(input: &Path, output: &Path) {
    let (checkpoint, before) = (Checkpoint::open(input).unwrap(), fs::read(output).unwrap());
    assert_refused(
        checkpoint.quantize_to(output, &Policy::new(Format::Q8_0), |_| {}),
        &["is the input"],
    );
    assert_refused(checkpoint.dequantize_to(output, |_| {}), &["is the input"]);
    assert_eq!(fs::read(output).unwrap(), before);
}

#[test]
fn no_file_of_the_input_is_ever_the_output() {
    let scratch = Scratch::new();
    let input = copy(&scratch, "small.gguf");
    fs::create_dir(scratch.path("sub")).unwrap();
    fs::hard_link(&input, scratch.path("hard.gguf")).unwrap();
    for output in ["small.gguf", "sub/../small.gguf", "hard.gguf"] {
        assert_kept(&input, &scratch.path(output));
    }
    let parts = [1, 2].map(|part| copy(&scratch, &format!("small-split-0000{part}-of-00002.gguf")));
    assert_kept(&parts[0], &parts[1]);
    let shards = [
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "model-00002-of-00002.safetensors",
    ];
    for file in shards.map(|name| copy(&scratch, &format!("bitsandbytes-sharded/{name}"))) {
        assert_kept(&scratch.path(""), &file);
    }
}

#[test]
#[cfg(unix)]
fn a_link_is_followed_a_mode_is_kept_and_a_special_file_is_refused() {
    use std::os::unix::fs::{PermissionsExt, symlink};

    let scratch = Scratch::new();
    let write = |name| open("small.gguf").dequantize_to(scratch.path(name), |_| {});
    let private = scratch.put("private", "old");
    fs::set_permissions(&private, fs::Permissions::from_mode(0o600)).unwrap();
    for (link, target) in [("link", "private"), ("second", "link"), ("dangling", "new")] {
        symlink(target, scratch.path(link)).unwrap();
        write(link).unwrap();
        assert!(scratch.path(link).is_symlink() && Checkpoint::open(scratch.path(target)).is_ok());
    }
    assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_kept(&private, &scratch.path("second"));

    assert!(
        std::process::Command::new("mkfifo").arg(scratch.path("pipe")).status().unwrap().success()
    );
    assert_refused(write("pipe"), &["special file"]);
    symlink("loop", scratch.path("loop")).unwrap();
    assert_refused(write("loop"), &["loop"]);
    assert_refused(write(""), &["folder"]);
    assert_refused(write("absent/"), &["folder"]);
}

/// So a process that is killed leaves nothing.
#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux has files without names")]
fn an_unfinished_file_has_no_name() {
    let scratch = Scratch::new();
    let mut file = OutputFile::create(scratch.path("out")).unwrap();
    file.append(b"half").unwrap();
    assert_eq!(scratch.names(), [""; 0]);
    file.finish().unwrap();
    assert_eq!(scratch.names(), ["out"]);
}

#[test]
fn a_tensor_that_is_only_copied_must_be_finite_too() {
    let scratch = Scratch::new();
    let old = scratch.put("old.gguf", "old");
    let spoilt = [
        (Entry::new("norm", vec![2], Format::F32), f32::INFINITY.to_le_bytes().repeat(2)),
        (Entry::new("blocks", vec![1, 32], Format::Q8_0), vec![0x7f; 34]),
    ];
    for tensor in spoilt {
        let (name, file) = (tensor.0.name.clone(), scratch.checkpoint("in.gguf", vec![tensor]));
        assert_refused(file.quantize_to(&old, &Policy::default(), |_| {}), &[&name]);
        assert_refused(file.dequantize_to(&old, |_| {}), &[&name]);
    }
    assert_eq!(fs::read(old).unwrap(), b"old");
}
