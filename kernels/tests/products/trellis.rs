//! Trellis codes, against the manual's description and the errors that the method is known for.

use burn_quant_kernels::Trellis;
use half::bf16;

use super::rotated::{decoded, relative_error};
use super::*;

fn gaussian(len: usize, rng: &mut Rng) -> Vec<f32> {
    let one =
        |_| (-2.0 * (1.0 - rng.f32()).ln()).sqrt() * (std::f32::consts::TAU * rng.f32()).cos();
    (0..len).map(one).collect()
}

fn error(format: Trellis, [n, k]: [usize; 2], values: &[f32]) -> f64 {
    let expected = Vec::from_iter(values.iter().map(|&value| f64::from(value)));
    relative_error(&decoded(&Matrix::encoded(format.into(), n, k, values)), &expected)
}

/// A matrix without taps, read from its file as `docs/stored.md` says.
fn as_the_manual_says(format: Trellis, [rows, cols]: [usize; 2], file: &[u8]) -> Vec<f64> {
    let half = |at: usize| bf16::from_le_bytes([file[at], file[at + 1]]).to_f64();
    let (steps, tiles, mut at, mut all) = (cols.div_ceil(32), rows.div_ceil(16), 4, Vec::new());
    let factors = file.len() - (2 * cols).next_multiple_of(4);
    for row in 0..rows {
        let passed = [1, 2, 5]
            .into_iter()
            .filter(|eighths| row / 16 >= (eighths * tiles).div_ceil(8))
            .count();
        let bits = if format.is_graded() {
            (format.bits() + 2 - passed).clamp(2, 6)
        } else {
            format.bits()
        };
        let bit = |step: usize, word: usize, bit: usize| {
            file[at + 2 + 4 * (step * bits + word) + bit / 8] >> (bit % 8) & 1
        };
        let (mut path, mut levels) = (vec![0; 6], vec![0.0; 32 * steps]);
        for (coil, place) in
            (0..steps).step_by(64).flat_map(|coil| (0..32).map(move |place| (coil, place)))
        {
            for step in coil..steps.min(coil + 64) {
                path.push(bit(step, 0, place));
                let before = |age: usize| path[path.len() - 1 - age];
                let upper: u8 = (1..bits).map(|word| bit(step, word, place) << word).sum();
                let level = f64::from(
                    Trellis::ALL[bits - 2].levels()
                        [usize::from(upper + (before(0) ^ before(1) ^ before(6)))],
                );
                levels[32 * step + 4 * (place % 8) + place / 8] =
                    if before(2) == before(4) { level } else { -1.0 - level };
            }
        }
        for col in 0..cols {
            let len = 1 << (cols ^ col).ilog2().min(6);
            let term = |other: usize| {
                levels[col / len * len + other]
                    * if (other & col).count_ones() % 2 == 1 { -1.0 } else { 1.0 }
            };
            all.push(half(at) * half(factors + 2 * col) * (0..len).map(term).sum::<f64>());
        }
        at += 2 + 4 * steps * bits;
    }
    assert_eq!(at + 4, factors);
    all
}

#[test]
fn a_file_is_what_the_manual_says() {
    let rng = &mut Rng::with_seed(1);
    for format in Trellis::ALL.into_iter().flat_map(|format| [format, format.graded()]) {
        // Coils that are shorter than the code's memory, and several of them.
        for dims @ [n, k] in [[3, 1], [17, 75], [130, 200], [2, 2049], [2, 4200]] {
            let weight = Matrix::encoded(format.into(), n, k, &uneven(n, k, rng));
            let expected =
                as_the_manual_says(format, dims, &cpu::to_file(&weight.layout, weight.bytes()));
            assert!(relative_error(&decoded(&weight), &expected) < 1e-12, "{format}, {dims:?}");
        }
    }
}

#[test]
fn gaussian_weights_lose_what_marcellin_and_fischer_found() {
    let dims @ [n, k] = [128, 2304];
    let values = gaussian(n * k, &mut Rng::with_seed(2));
    for (format, known) in Trellis::ALL.into_iter().zip([0.0818, 0.0224, 0.00592, 0.00160, 0.00042])
    {
        let error = error(format, dims, &values);
        assert!((0.95..1.02).contains(&(error / known)), "{format}: {error:e}");
    }
}

#[test]
fn odd_weights_lose_little_more() {
    let (dims @ [n, k], rng) = ([40, 4096], &mut Rng::with_seed(3));
    type Change = fn(usize, f32) -> f32;
    let changes: [(&str, Change); 6] = [
        ("a few huge weights", |at, x| if at % 5003 == 0 { 60.0 } else { x }),
        ("a huge column", |at, x| if at % 4096 == 7 { 1e3 * x } else { x }),
        ("zeros", |at, x| if at % 4096 < 100 || at < 4096 { 0.0 } else { x }),
        ("an offset", |_, x| x + 3.0),
        ("tiny values", |_, x| x * 1e-25),
        ("huge values", |_, x| x * 1e25),
    ];
    for (name, change) in changes {
        let values = Vec::from_iter(
            gaussian(n * k, rng).into_iter().enumerate().map(|(at, x)| change(at, x)),
        );
        let error = error(Trellis::ALL[2], dims, &values);
        assert!(error < 0.015, "{name}: {error:e}");
    }
    assert_eq!(decoded(&Matrix::encoded(Format::TRELLIS2, 3, 70, &[0.0; 210])), [0.0; 210]);
}

#[test]
fn a_row_alone_has_the_bits_that_it_has_among_others() {
    let rng = &mut Rng::with_seed(4);
    for (format, k) in
        Trellis::ALL.into_iter().flat_map(|format| [33, 120, 576, 2100].map(|k| (format, k)))
    {
        let (weight, input) =
            (Matrix::encoded(format.into(), 37, k, &uneven(37, k, rng)), activations(3, k, rng));
        for isa in AnyIsa::available() {
            assert_eq!(
                weight.multiply(isa, INT8, &input[..k]),
                weight.multiply(isa, INT8, &input)[..37],
                "{format}, {k}, {}",
                isa.name()
            );
        }
    }
}
