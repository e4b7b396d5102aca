//! The rotated formats' products, against its decoded values.

use burn_quant_kernels::Trellis;

use super::*;

pub fn relative_error(actual: &[f32], expected: &[f64]) -> f64 {
    let error: f64 = actual.iter().zip(expected).map(|(&a, e)| (f64::from(a) - e).powi(2)).sum();
    error / expected.iter().map(|e| e * e).sum::<f64>()
}

pub fn decoded(weight: &Matrix) -> Vec<f32> {
    let mut values = vec![0.0; weight.layout.matrix().iter().product()];
    cpu::decode(&weight.layout, weight.bytes(), None, &mut values);
    values
}

fn product(weights: &[f32], input: &[f32], cols: usize) -> Vec<f64> {
    let dot =
        |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum();
    input.chunks(cols).flat_map(|row| weights.chunks(cols).map(move |own| dot(row, own))).collect()
}

const SHAPES: [(usize, usize); 9] =
    [(48, 4), (1040, 33), (576, 96), (33, 3), (1, 17), (257, 1), (300, 150), (24, 144), (2100, 20)];

#[test]
fn weights_keep_eight_bits_whatever_their_columns_sizes() {
    for (k, n) in SHAPES {
        let mut values = uneven(n, k, &mut Rng::with_seed(1));
        values.iter_mut().step_by(k).for_each(|value| *value *= 300.0);
        let expected = Vec::from_iter(values.iter().map(|&value| f64::from(value)));
        let error =
            relative_error(&decoded(&Matrix::encoded(Format::Rotated8, n, k, &values)), &expected);
        assert!(error < 1.5e-4, "{k} x {n}: {error:e}");
    }
}

#[test]
fn products_match_on_every_set_even_with_outliers() {
    let rng = &mut Rng::with_seed(2);
    let trellises = Trellis::ALL.into_iter().chain([Trellis::ALL[2].graded()]).map(Format::from);
    let formats = trellises.chain([Format::Rotated8]);
    for (format, (k, n)) in formats.flat_map(|format| SHAPES.map(|shape| (format, shape))) {
        let weight = Matrix::encoded(format, n, k, &uneven(n, k, rng));
        let (values, mut input) = (decoded(&weight), activations(107, k, rng));
        input.iter_mut().step_by(3 * k + 1).for_each(|value| *value *= 500.0);
        let turned =
            Vec::from_iter((0..k).flat_map(|col| values[col..].iter().step_by(k)).copied());
        let gradient = activations(5, n, rng);
        for isa in AnyIsa::available() {
            let back = weight.multiply(isa, TRANSPOSED, &gradient);
            assert!(relative_error(&back, &product(&turned, &gradient, n)) < 1e-10, "{k} x {n}");
            for (rows, (way, bound)) in [7, 8, 13, 107]
                .into_iter()
                .flat_map(|rows| [(rows, (INT8, 1e-3)), (rows, (EXACT, 1e-10))])
            {
                let input = &input[..rows * k];
                let error =
                    relative_error(&weight.multiply(isa, way, input), &product(&values, input, k));
                assert!(
                    error < bound,
                    "{format}, {k} x {n}, {}, {rows} rows, {way:?}: {error:e}",
                    isa.name()
                );
            }
        }
    }
}

#[test]
fn a_row_that_is_not_finite_spoils_only_itself() {
    let rng = &mut Rng::with_seed(3);
    let weight = Matrix::encoded(Format::Rotated8, 20, 100, &uneven(20, 100, rng));
    for (isa, bad) in
        AnyIsa::available().into_iter().flat_map(|isa| [(isa, f32::NAN), (isa, f32::INFINITY)])
    {
        let mut input = activations(3, 100, rng);
        input[150] = bad;
        let finite = weight.multiply(isa, INT8, &input).into_iter().map(f32::is_finite);
        assert!(
            finite.enumerate().all(|(index, is_finite)| is_finite == (index / 20 != 1)),
            "{}",
            isa.name()
        );
    }
}

#[test]
fn sums_do_not_overflow_when_every_level_and_activation_is_as_large_as_it_can_be() {
    // One value in each block of the rotation spreads evenly over it.
    let (k, n) = (256, 32);
    let spikes = |rows: usize, size: f32| {
        Vec::from_iter((0..rows * k).map(|at| if at % 64 == at / k % 64 { size } else { 0.0 }))
    };
    let weight = Matrix::encoded(Format::Rotated8, n, k, &spikes(n, 1.0));
    for (isa, size) in
        AnyIsa::available().into_iter().flat_map(|isa| [1e-25, -1.0, 1e25].map(|size| (isa, size)))
    {
        let input = spikes(12, size);
        let error = relative_error(
            &weight.multiply(isa, INT8, &input),
            &product(&decoded(&weight), &input, k),
        );
        assert!(error < 1e-3, "{}, {size}: {error:e}", isa.name());
    }
}
