use burn_quant::checkpoint::{Checkpoint, Loader};
use burn_quant::{Absmax, Prediction};

use super::*;

/// A layer called `proj`, and its statistics.
fn measured() -> (QLinear, Statistics) {
    let (layer, x) = (layer(96, 80), activations(200, 96, 1));
    let statistics =
        Calibration::new().collect_with_gradients(&layer, x.split(50, 0), |layer, x| {
            Ok::<_, Error>(Prediction::logits(layer.forward(x) * 0.1))
        });
    (layer, statistics.unwrap().renamed(|_| "proj".to_owned()).unwrap())
}

fn unnamed(statistics: &Statistics) -> Statistics {
    statistics.renamed(|_| String::new()).unwrap()
}

#[test]
fn a_module_a_load_and_a_file_come_to_the_same_bytes() {
    let ((layer, statistics), scratch) = (measured(), Scratch::new());
    let source = scratch.checkpoint(
        "float.gguf",
        vec![stored("proj.weight", layer.float_weight().transpose(), Format::F32)],
    );
    for (format, name) in [
        (Format::Q4_1, "out.gguf"),
        (Absmax::NF4.with_double_quantization().into(), "out.safetensors"),
    ] {
        let expected = bytes(&layer, format, &unnamed(&statistics));
        assert!(expected != packed(&layer, format, None).packed().unwrap().to_bytes());

        let (mut loaded, policy) =
            (bare_layer(96, 80), Policy::new(format).with_statistics(unnamed(&statistics)));
        let plan =
            Loader::new().rename(r"^proj\.", "").policy(policy).plan(&source, &loaded).unwrap();
        let of_load = plan.load(&source, &mut loaded).unwrap().report;
        assert!(loaded.packed().unwrap().to_bytes() == expected);

        let policy = Policy::new(format).with_statistics(statistics.clone());
        assert_eq!(
            source.dry_run(scratch.path(name), &policy).unwrap().layers[0].format,
            Some(format)
        );
        assert!(!scratch.path(name).exists());
        let of_file = source.quantize_to(scratch.path(name), &policy, |_| {}).unwrap();
        assert!(
            Checkpoint::open(scratch.path(name)).unwrap().read_bytes("proj.weight").unwrap()
                == expected
        );
        assert_eq!(
            of_file.layers[0].output_error.unwrap(),
            of_load.layers[0].output_error.unwrap()
        );
    }
}

#[test]
fn saved_statistics_give_the_same_bytes() {
    let ((layer, statistics), scratch) = (measured(), Scratch::new());
    statistics.save(scratch.path("saved")).unwrap();
    let opened = Statistics::open(scratch.path("saved")).unwrap();
    // They may replace the file that they are read from.
    opened.save(scratch.path("saved")).unwrap();
    let again = Statistics::open(scratch.path("saved")).unwrap();
    let [a, b, c] =
        [statistics, opened, again].map(|one| bytes(&layer, Format::Q4_0, &unnamed(&one)));
    assert!(a == b && a == c);
}

#[test]
fn statistics_of_every_version_still_guide_their_layer() {
    let ((layer, fresh), x) = (measured(), activations(200, 96, 5));
    for name in ["statistics-1.safetensors", "statistics-2.safetensors"] {
        let kept = Statistics::open(fixture(name)).unwrap();
        assert!(kept.has_gradients() && kept.paths().eq(["proj"]));
        let [kept, fresh] =
            [&kept, &fresh].map(|one| output_error(&layer, &x, Format::Q4_0, Some(&unnamed(one))));
        assert!(
            (kept / fresh - 1.0).abs() < 0.1
                && kept < 0.5 * output_error(&layer, &x, Format::Q4_0, None)
        );
    }
}

#[test]
fn damaged_statistics_are_refused_with_their_file() {
    let (good, scratch) =
        (std::fs::read(fixture("statistics-1.safetensors")).unwrap(), Scratch::new());
    let replaced = |from: &str, to: &str| {
        let at = good.windows(from.len()).position(|part| part == from.as_bytes()).unwrap();
        [&good[..at], to.as_bytes(), &good[at + to.len()..]].concat()
    };
    let cases = [
        (replaced(r#"version":"1"#, r#"version":"3"#), "version \"3\""),
        (replaced(r#"input_span\":96"#, r#"input_span\":48"#), "do not fit"),
        (replaced(r#"input_span\":96"#, r#"input_span\": 0"#), "do not fit"),
        (replaced("0.squares", "0.circles"), "0.squares"),
        (good[..good.len() - 9].to_vec(), "cut short"),
        (std::fs::read(fixture("small.gguf")).unwrap(), "no importance matrix"),
        (std::fs::read(fixture("bitsandbytes.safetensors")).unwrap(), "neither"),
        (std::fs::read(fixture("imatrix.dat")).unwrap()[..300].to_vec(), "cut short"),
    ];
    for (bytes, why) in cases {
        assert_refused(Statistics::open(scratch.put("bad", bytes)), &["bad", why]);
    }
}

#[test]
fn both_of_llama_imatrix_s_formats_open_and_are_written_back_alike() {
    let (theirs, scratch) = (open("imatrix.gguf"), Scratch::new());
    for name in ["imatrix.gguf", "imatrix.dat"] {
        let statistics = Statistics::open(fixture(name)).unwrap();
        assert!(
            statistics.paths().any(|path| path == "blk.0.ffn_down") && !statistics.has_gradients()
        );
        statistics.save_imatrix(scratch.path("ours.gguf"), "text").unwrap();
        let ours = Checkpoint::open(scratch.path("ours.gguf")).unwrap();
        assert_eq!(ours.tensors().len(), 2 * statistics.paths().count());
        for path in statistics.paths() {
            let [ours, theirs] = [&ours, &theirs].map(|file| {
                let read = |part| {
                    Tensor::<1>::from_floats(
                        &*Vec::from_iter(
                            file.read_floats(&format!("{path}.weight.{part}"))
                                .unwrap()
                                .iter::<f32>(),
                        ),
                        &device(),
                    )
                };
                read("in_sum2") / read("counts")
            });
            assert!(relative_error(ours, theirs) < 1e-10, "{name}: {path}");
        }
    }
}
