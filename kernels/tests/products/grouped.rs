//! The kernels of integer and FP8 groups.

use fastrand::Rng;

use super::oracle::{Expected, Matrix, activations, uneven};
use super::{EXACT, INT8, assert_kernels, assert_product};
use burn_quant_kernels::Format;
use burn_quant_kernels::cpu::{self, AnyIsa};

/// Those that the integer kernel takes come first.
const FORMATS: [&str; 14] = [
    "int4:group=128",
    "int4:group=32:zero",
    "int4:group=64:scale=bf16:zero:ordered",
    "int4:group=96:scale=f32:bias",
    "int2:group=32:zero",
    "int3:group=64:bias",
    "int5:group=32",
    "int6:group=row:bias",
    "int8:group=row:scale=f32",
    "int8:group=64:zero:ordered",
    "int4:group=20:zero",
    "int3:group=48:ordered",
    "fp8:group=row:scale=f32",
    "fp8:group=24:scale=bf16",
];

fn formats() -> impl Iterator<Item = (Format, Rng)> {
    (0..).zip(FORMATS).map(|(seed, name)| (name.parse().unwrap(), Rng::with_seed(seed)))
}

#[test]
fn ragged_shapes_match_the_reference_at_every_row_count() {
    let row_counts: Vec<_> = (1..=9).chain([17, 50]).collect();
    for (k, n) in [(48, 4), (1040, 33), (576, 96), (33, 3), (300, 130)] {
        for (format, mut rng) in formats() {
            let rng = &mut rng;
            assert_kernels(&Matrix::random(format, n, k, rng), &row_counts, rng);
            assert_kernels(&Matrix::encoded(format, n, k, &uneven(n, k, rng)), &row_counts, rng);
        }
    }
}

#[test]
fn layers_that_take_threads_match_the_reference() {
    for (index, (format, mut rng)) in formats().enumerate() {
        let weight = Matrix::random(format, 512, 2048, &mut rng);
        let kernel = cpu::Matrix::new(&weight.layout, weight.bytes()).multiplier(
            AnyIsa::selected(),
            INT8,
            1,
        );
        assert_eq!(kernel.is_some(), index < 10, "{format}");
        assert_kernels(&weight, &[1, 3], &mut rng);
    }
}

#[test]
fn extreme_codes_against_extreme_activations_do_not_overflow() {
    for ((format, _), highest) in
        formats().take(10).flat_map(|one| [(one.clone(), false), (one, true)])
    {
        let weight = Matrix::extreme(format, 16, 14336, highest);
        for pair in [[3000.0, 3000.0], [-3000.0, -3000.0], [3000.0, -2900.0]] {
            assert_product(&weight, INT8, &pair.repeat(5 * 14336 / 2), &[1, 5]);
        }
    }
}

#[test]
fn one_corrupted_group_of_one_row_is_caught() {
    let (k, n, row) = (1920, 64, 40);
    for (format, mut rng) in formats() {
        let weight = Matrix::encoded(format, n, k, &uneven(n, k, &mut rng));
        let mut file = cpu::to_file(&weight.layout, weight.bytes());
        let row_bytes = weight.layout.split_order(&file).0.len() / n;
        file.copy_within((row - 1) * row_bytes..(row - 1) * row_bytes + 12, row * row_bytes);
        let (corrupted, input) =
            (Matrix::from_file(format, n, k, &file), activations(1, k, &mut rng));
        let expected = Expected::new(&weight, EXACT, &input);
        let fault = expected.check(&corrupted.multiply(AnyIsa::selected(), EXACT, &input));
        assert!(fault.unwrap_err().starts_with(&format!("output {row} ")), "{format}");
    }
}

#[test]
fn bytes_come_back_as_they_went_in() {
    for (format, mut rng) in formats() {
        let weight = Matrix::random(format, 19, 300, &mut rng);
        let file = cpu::to_file(&weight.layout, weight.bytes());
        assert_eq!(Matrix::from_file(format, 19, 300, &file).bytes(), weight.bytes(), "{format}");
    }
}
