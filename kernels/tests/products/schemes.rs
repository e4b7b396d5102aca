//! The kernels on Burn's schemes, under every instruction set.

use fastrand::Rng;

use super::oracle::{Matrix, activations};
use super::{EXACT, INT8, LAYER_SHAPES, TRANSPOSED, assert_product};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::scheme::INTEGER_ROWS;
use burn_quant_kernels::format::{Compute, Format, Product};

const VALUES: [&str; 9] = ["Q8F", "Q8S", "Q4F", "Q4S", "Q2F", "Q2S", "E4M3", "E5M2", "E2M1"];

fn format(value: &str, options: &str) -> Format {
    format!("{value}{options}").parse().unwrap()
}

fn assert_exact(weight: &Matrix, row_counts: &[usize], rng: &mut Rng) {
    for product in [EXACT, TRANSPOSED] {
        let input = activations(row_counts[0], product.lengths(weight.layout.matrix()).0, rng);
        assert_product(weight, product, &input, row_counts);
    }
}

#[test]
fn blocks_along_either_axis_match_the_reference() {
    let rng = &mut Rng::with_seed(30);
    let scales = [
        "",
        ":block=16:scale=ue4m3:global=f32",
        ":block=32:scale=ue8m0",
        ":block=32x1:scale=f16:global=f32",
        ":block=3x5:scale=bf16",
        ":block=2x48",
    ];
    for (value, options) in VALUES.iter().flat_map(|value| scales.map(|options| (value, options))) {
        for (rows, cols) in [(4, 48), (33, 1040), (1040, 33), (96, 333), (1, 70), (70, 1)] {
            let weight = Matrix::random(format(value, options), rows, cols, rng);
            assert_exact(&weight, &[50, 2, 1], rng);
            assert_exact(&weight.transposed(), &[7, 1], rng);
        }
    }
}

#[test]
fn one_row_gives_the_bits_that_it_gives_among_others() {
    let rng = &mut Rng::with_seed(33);
    let scales =
        ["", ":block=32", ":block=16:scale=ue4m3:global=f32", ":block=3x48:scale=f16", ":block=8"];
    for (value, options) in VALUES.iter().flat_map(|value| scales.map(|options| (value, options))) {
        // Whole fours of lines and vectors are decoded in registers, and the rest is not.
        for (rows, cols) in [(8, 64), (134, 2240), (12, 4160), (132, 80)] {
            let weight = Matrix::random(format(value, options), rows, cols, rng);
            let input = activations(5, rows, rng);
            assert_product(&weight, TRANSPOSED, &input, &[1]);
            for isa in AnyIsa::available() {
                let alone =
                    input.chunks(rows).flat_map(|row| weight.multiply(isa, TRANSPOSED, row));
                let together = weight.multiply(isa, TRANSPOSED, &input);
                assert_eq!(Vec::from_iter(alone), together, "{value}{options}, {}", isa.name());
            }
        }
    }
}

#[test]
fn layer_sizes_match_the_reference() {
    let rng = &mut Rng::with_seed(31);
    for ((k, n), value) in LAYER_SHAPES.into_iter().zip(["Q4S", "Q8S"].iter().cycle()) {
        assert_exact(&Matrix::random(format(value, ":block=32"), k, n, rng), &[5, 1], rng);
    }
}

#[test]
fn integer_levels_with_blocks_along_the_sum_take_the_integer_kernel() {
    let rng = &mut Rng::with_seed(32);
    let over_rows = Product { sums_rows: true, compute: Compute::Int8 };
    let cases = [
        ("", INT8),
        ("", over_rows),
        (":block=32:scale=f16", INT8),
        (":block=3x64:scale=ue4m3:global=f32", INT8),
        (":block=32x1:scale=ue8m0", over_rows),
        (":block=64x5", over_rows),
    ];
    for value in VALUES.iter().filter(|value| !["E4M3", "E5M2"].contains(value)) {
        for ((options, product), (rows, cols)) in
            cases.iter().flat_map(|case| [(case, (37, 333)), (case, (130, 48))])
        {
            let weight = Matrix::random(format(value, options), rows, cols, rng);
            // The reference has rounded activations, so the float kernel would fail it.
            let input = activations(19, product.lengths([rows, cols]).0, rng);
            assert_product(&weight, *product, &input, &[INTEGER_ROWS, 19]);
        }
    }
}
