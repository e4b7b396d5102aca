//! The default compute on inputs with large channels, against the exact product.

use burn_quant_kernels::cpu::{self, AnyIsa, Expert, Projection};
use burn_quant_kernels::format::{Compute, Format, Product};
use fastrand::Rng;

use super::oracle::{Expected, Matrix, activations, uneven};
use super::{EXACT, INT8};

const K: usize = 640;
const N: usize = 200;
const ROWS: usize = 19;

/// Weights and inputs as a norm leaves them whose gain is `size` in `count` channels.
fn after_a_gain(count: usize, size: f32, rng: &mut Rng) -> [Vec<f32>; 2] {
    let (mut weights, mut input) = (uneven(N, K, rng), activations(ROWS, K, rng));
    let mut gains = [vec![size; count], vec![1.0; K - count]].concat();
    rng.shuffle(&mut gains);
    weights.iter_mut().zip(gains.iter().cycle()).for_each(|(weight, gain)| *weight /= gain);
    input.iter_mut().zip(gains.iter().cycle()).for_each(|(value, gain)| *value *= gain);
    [weights, input]
}

fn assert_safe(weight: &Matrix, product: Product, input: &[f32]) {
    let exact = Expected::new(weight, Product { compute: Compute::Exact, ..product }, input);
    for isa in AnyIsa::available() {
        let all = weight.multiply(isa, product, input);
        let error = exact.normalised_mse(&all);
        assert!(error < 1e-3, "{:?} on {}: {error}", weight.layout, isa.name());
        // A scheme takes the integer kernel from eight rows on.
        let last = weight.multiply(isa, product, &input[(ROWS - 9) * K..]);
        assert_eq!(all[(ROWS - 9) * N..], last);
    }
}

#[test]
fn any_number_of_outliers_of_any_size_is_safe_in_every_format() {
    let others = ["NF4", "INT4:zero", "INT3:group=32:bias", "INT8:group=row", "Q4S:block=32"];
    let others = others.map(|name| name.parse::<Format>().unwrap());
    let cases =
        [(1, 1e3), (5, 300.0), (40, 20.0), (40, 1e6), (K / 2, 100.0), (K - 20, 1e3), (3, 1e25)];
    for (seed, (count, size)) in (0..).zip(cases) {
        let [weights, input] = after_a_gain(count, size, &mut Rng::with_seed(seed));
        for &format in Format::GGUF.iter().chain(&others).filter(|format| format.can_encode()) {
            assert_safe(&Matrix::encoded(format, N, K, &weights), INT8, &input);
        }
    }
}

#[test]
fn a_scheme_is_safe_along_its_rows_too() {
    let [weights, input] = after_a_gain(9, 1e3, &mut Rng::with_seed(1));
    let weight = Matrix::encoded("Q8S:block=32".parse().unwrap(), N, K, &weights).transposed();
    assert_safe(&weight, Product { sums_rows: true, ..INT8 }, &input);
}

/// Squares beyond f32's range, and rows in which every value is an outlier.
#[test]
fn a_column_of_zeros_hides_no_other_input() {
    let rng = &mut Rng::with_seed(2);
    for scale in [1e-25, 1.0, 1e20] {
        let [mut weights, mut input] = after_a_gain(0, 1.0, rng);
        input.iter_mut().for_each(|value| *value *= scale);
        for col in (0..K).step_by(7) {
            weights.iter_mut().skip(col).step_by(K).for_each(|weight| *weight = 0.0);
            input.iter_mut().skip(col).step_by(K).for_each(|value| *value = 1e12 * scale);
        }
        assert_safe(&Matrix::encoded(Format::Q8_0, N, K, &weights), INT8, &input);
    }
}

/// Random bytes give a weight an order of its inputs, and reach the formats that have no encoder.
#[test]
fn outliers_meet_their_own_columns_in_formats_that_are_only_read() {
    let (rng, mut seen) = (&mut Rng::with_seed(3), 0);
    let ordered = "INT4:group=64:zero:ordered".parse().unwrap();
    for &format in Format::GGUF.iter().filter(|format| !format.can_encode()).chain([&ordered]) {
        // With one output, some weights are zero or small by chance.
        let weight = Matrix::random(format, 1, K, rng);
        let mut decoded = [0.0; K];
        cpu::decode(&weight.layout, weight.bytes(), None, &mut decoded);
        let mut input = activations(ROWS, K, rng);
        let smallest =
            (0..K).min_by(|&a, &b| decoded[a].abs().total_cmp(&decoded[b].abs())).unwrap();
        input.iter_mut().skip(smallest).step_by(K).for_each(|value| *value = 3e3);
        let exact = Expected::new(&weight, EXACT, &input);
        for isa in AnyIsa::available() {
            let all = weight.multiply(isa, INT8, &input);
            assert!(exact.normalised_mse(&all) < 1e-3, "{format} on {}", isa.name());
            assert_eq!(weight.multiply(isa, INT8, &input[..K]), all[..1]);
            seen += 1;
        }
    }
    assert!(seen > 0);
}

#[test]
fn weights_that_share_an_input_keep_their_own_outliers() {
    let rng = &mut Rng::with_seed(4);
    let [small, input] = after_a_gain(6, 500.0, rng);
    let weights = [(Format::Q4_0, uneven(N, K, rng)), (Format::Q8_0, small)]
        .map(|(format, values)| Matrix::encoded(format, N, K, &values));
    let slots = Vec::from_iter(0..2 * ROWS);
    let slots = [0, 1].map(|expert| Vec::from_iter(slots.iter().copied().skip(expert).step_by(2)));
    for isa in AnyIsa::available() {
        let alone = weights.each_ref().map(|weight| weight.multiply(isa, INT8, &input));
        let projection = |index: usize| {
            let matrix = cpu::Matrix::new(&weights[index].layout, weights[index].bytes());
            Projection { weight: matrix.multiplier(isa, INT8, ROWS).unwrap(), gate: None }
        };
        assert_eq!(cpu::products(isa, &[0, 1].map(projection), &input), alone);
        let experts =
            [0, 1].map(|index| Expert { projection: projection(index), slots: &slots[index] });
        for (slot, row) in cpu::expert_products(isa, &experts, &input, 2).chunks(N).enumerate() {
            assert_eq!(row, &alone[slot % 2][slot / 2 * N..][..N]);
        }
    }
}
