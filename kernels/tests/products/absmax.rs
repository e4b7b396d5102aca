//! The kernels on NF4 and its relatives, with every option.

use fastrand::Rng;

use super::oracle::{Matrix, activations, uneven};
use super::{INT8, LAYER_SHAPES, assert_kernels, assert_product};
use burn_quant_kernels::Format;

#[test]
fn every_option_matches_the_reference_on_blocks_that_cross_rows() {
    let rng = &mut Rng::with_seed(40);
    for levels in ["NF4", "FP4", "FP8"] {
        for block in [":block=2", ":block=22", ":block=64", ":block=4096", ":block=row"] {
            for options in ["", ":double", ":zero", ":double:zero"] {
                let format: Format = format!("{levels}{block}{options}").parse().unwrap();
                for (rows, cols) in [(3, 33), (40, 448), (70, 96), (17, 301)] {
                    assert_kernels(&Matrix::random(format, rows, cols, rng), &[1, 9], rng);
                    assert_kernels(
                        &Matrix::encoded(format, rows, cols, &uneven(rows, cols, rng)),
                        &[2],
                        rng,
                    );
                }
            }
        }
    }
}

#[test]
fn nf4_with_a_scale_for_each_step_takes_the_integer_kernel() {
    let rng = &mut Rng::with_seed(41);
    let ragged = [
        ("NF4", 96, 70),
        ("NF4:double", 448, 40),
        ("NF4:block=96", 160, 33),
        ("NF4:block=row", 301, 17),
        ("NF4:block=4096", 576, 50),
    ];
    for (name, k, n) in ragged.into_iter().chain(LAYER_SHAPES.map(|(k, n)| ("NF4", k, n))) {
        // The reference has rounded activations and levels, so the float kernel would fail it.
        let (weight, counts) = (
            Matrix::random(name.parse().unwrap(), n, k, rng),
            if k < 1000 { &[19, 8, 4, 2, 1][..] } else { &[3, 1] },
        );
        assert_product(&weight, INT8, &activations(counts[0], k, rng), counts);
    }
}
