//! Every kernel that this processor can run, in every format, against an f64 product.

mod absmax;
mod grouped;
mod oracle;
mod outliers;
mod rotated;
mod schemes;
mod threads;
mod trellis;

use fastrand::Rng;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use self::oracle::{Expected, Matrix, activations, uneven};
use burn_quant_kernels::cpu::{self, AnyIsa};
use burn_quant_kernels::format::{Compute, Format, Layout, Product};

/// As `(k, n)`.
const LAYER_SHAPES: [(usize, usize); 9] = [
    (2560, 9216),
    (1024, 2048),
    (1024, 6144),
    (3584, 1024),
    (1024, 3584),
    (1024, 512),
    (2048, 1024),
    (1024, 4096),
    (256, 64),
];

const INT8: Product = Product { sums_rows: false, compute: Compute::Int8 };
const EXACT: Product = Product { sums_rows: false, compute: Compute::Exact };
const TRANSPOSED: Product = Product { sums_rows: true, compute: Compute::Exact };

fn kernels(weight: &Matrix) -> &'static [Product] {
    match weight.layout {
        Layout::Plain(_) | Layout::Absmax(_) => &[EXACT, TRANSPOSED],
        Layout::Codebook(layout) if layout.format.spec().block == 1 => &[EXACT, TRANSPOSED],
        Layout::Grouped(layout) => {
            let bytes = weight.bytes();
            match cpu::Matrix::new(&layout.into(), bytes).multiplier(AnyIsa::selected(), INT8, 1) {
                Some(_) => &[INT8, EXACT, TRANSPOSED],
                None => &[EXACT, TRANSPOSED],
            }
        }
        _ => &[INT8, EXACT, TRANSPOSED],
    }
}

fn assert_product(weight: &Matrix, product: Product, input: &[f32], row_counts: &[usize]) {
    let (len, expected) =
        (product.lengths(weight.layout.matrix()).0, Expected::new(weight, product, input));
    for isa in AnyIsa::available() {
        for &rows in row_counts {
            if let Err(fault) = expected.check(&weight.multiply(isa, product, &input[..rows * len]))
            {
                panic!("{:?}, {product:?}, {}, {rows} rows: {fault}", weight.layout, isa.name());
            }
        }
    }
}

fn assert_kernels(weight: &Matrix, row_counts: &[usize], rng: &mut Rng) {
    for &product in kernels(weight) {
        let (len, _) = product.lengths(weight.layout.matrix());
        let input = activations(*row_counts.iter().max().unwrap(), len, rng);
        assert_product(weight, product, &input, row_counts);
    }
}

fn for_each_format(seed: u64, test: impl Fn(Format, &mut Rng)) {
    Format::GGUF
        .iter()
        .chain(&[Format::NF4, Format::FP8])
        .for_each(|&format| test(format, &mut Rng::with_seed(seed)));
}

#[test]
fn encoded_weights_of_layer_size_match_the_reference() {
    let mut rng = Rng::with_seed(1);
    for (k, n) in LAYER_SHAPES {
        let values = uneven(n, k, &mut rng);
        for_each_format(2, |format, rng| {
            if format.can_encode() {
                assert_kernels(&Matrix::encoded(format, n, k, &values), &[1, 3], rng)
            }
        });
    }
}

#[test]
fn random_blocks_of_layer_size_match_the_reference() {
    for (k, n) in LAYER_SHAPES {
        for_each_format(3, |format, rng| {
            assert_kernels(&Matrix::random(format, n, k, rng), &[1, 3], rng)
        });
    }
}

#[test]
fn ragged_shapes_match_the_reference_at_every_row_count() {
    let row_counts: Vec<_> = (1..=19).chain([50, 150]).collect();
    for (k, n) in [(48, 4), (1040, 33), (576, 96), (33, 3), (1, 17), (257, 1), (300, 530)] {
        for_each_format(4, |format, rng| {
            assert_kernels(&Matrix::random(format, n, k, rng), &row_counts, rng);
            assert_kernels(&Matrix::encoded(format, n, k, &uneven(n, k, rng)), &row_counts, rng);
        });
    }
}

#[test]
fn inputs_longer_than_one_pass_match_the_reference() {
    for_each_format(5, |format, rng| {
        assert_kernels(&Matrix::random(format, 20, 4200, rng), &[170], rng)
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn any_shape_matches_the_reference(
        format in prop::sample::select(Format::GGUF),
        (k, n, rows, seed) in (8..700usize, 8..150usize, 1..40usize, any::<u64>()),
    ) {
        let rng = &mut Rng::with_seed(seed);
        assert_kernels(&Matrix::random(format, n, k, rng), &[rows], rng);
    }
}

#[test]
fn empty_sums_are_zero_and_empty_outputs_are_left_alone() {
    for_each_format(7, |format, rng| {
        for (rows, k, n) in [(3, 0, 5), (0, 32, 5), (3, 32, 0), (0, 0, 0)] {
            let weight = Matrix::random(format, n, k, rng);
            for isa in AnyIsa::available() {
                let input = (rows, &vec![1.0; rows * k][..]);
                let out = cpu::Matrix::new(&weight.layout, weight.bytes()).linear(isa, INT8, input);
                assert_eq!(out, vec![0.0; rows * n]);
            }
        }
    });
}

#[test]
fn one_corrupted_block_of_one_row_is_caught() {
    let (k, n, row) = (3584, 1024, 700);
    for_each_format(8, |format, rng| {
        let weight = Matrix::encoded(format, n, k, &uneven(n, k, rng));
        let mut file = cpu::to_file(&weight.layout, weight.bytes());
        // A block in the middle of the row, or a run of floats, takes the bytes of the one above it.
        let block = match weight.layout {
            Layout::Block(layout) => layout.format.block_bytes(),
            Layout::Codebook(layout) if layout.format.spec().block > 1 => {
                layout.format.spec().bytes
            }
            _ => 32,
        };
        let row_bytes = if let Layout::Absmax(layout) = weight.layout {
            layout.file_code_bytes()
        } else {
            file.len()
        } / n;
        let above = (row - 1) * row_bytes + row_bytes / 2 / block * block;
        file.copy_within(above..above + block, above + row_bytes);
        let corrupted = Matrix::from_file(format, n, k, &file);

        for &product in kernels(&weight).iter().filter(|product| !product.sums_rows) {
            let input = activations(1, k, rng);
            for isa in AnyIsa::available() {
                let expected = Expected::new(&weight, product, &input);
                assert_eq!(expected.check(&weight.multiply(isa, product, &input)), Ok(()));
                let fault = expected.check(&corrupted.multiply(isa, product, &input)).unwrap_err();
                assert!(fault.starts_with(&format!("output {row} ")), "{format}: {fault}");
            }
        }
    });
}

#[test]
fn the_check_refuses_unwritten_outputs_and_a_reference_of_zeros() {
    let rng = &mut Rng::with_seed(9);
    let input = activations(1, 64, rng);
    let live = Expected::new(&Matrix::random(Format::Q4_0, 8, 64, rng), EXACT, &input);
    assert!(live.check(&[f32::NAN; 8]).is_err());
    let dead = Expected::new(&Matrix::encoded(Format::Q4_0, 8, 64, &[0.0; 512]), EXACT, &input);
    assert!(dead.check(&[0.0; 8]).unwrap_err().contains("zero"));
}

#[test]
fn extreme_codes_against_extreme_activations_do_not_overflow() {
    let (k, n) = (14336, 16);
    for_each_format(10, |format, _| {
        for highest in [false, true] {
            let weight = Matrix::extreme(format, n, k, highest);
            // Neighbours that nearly cancel keep more of the range, and the last all round up.
            for pair in [[3000.0, 3000.0], [-3000.0, -3000.0], [3000.0, -2900.0], [31.5, 31.5]] {
                for &product in kernels(&weight).iter().filter(|product| !product.sums_rows) {
                    assert_product(&weight, product, &pair.repeat(5 * k / 2), &[1, 5]);
                }
            }
        }
    });
}

#[test]
fn int8_stays_within_its_error_of_the_float_product() {
    let (k, n) = (1024, 256);
    for_each_format(11, |format, rng| {
        let weight = Matrix::encoded(format, n, k, &uneven(n, k, rng));
        let input = activations(8, k, rng);
        let exact = Expected::new(&weight, EXACT, &input);
        for isa in AnyIsa::available() {
            let error = exact.normalised_mse(&weight.multiply(isa, INT8, &input));
            assert!(error <= 5e-4, "{format} on {}: {error}", isa.name());
        }
    });
}

#[test]
fn a_row_gives_the_same_bits_alone_and_among_others() {
    let (k, n, rows) = (1100, 70, 29);
    for_each_format(12, |format, rng| {
        let weight = Matrix::random(format, n, k, rng);
        for &product in kernels(&weight) {
            let (len, _) = product.lengths([n, k]);
            let input = activations(rows, len, rng);
            for isa in AnyIsa::available() {
                let alone: Vec<_> =
                    input.chunks(len).flat_map(|row| weight.multiply(isa, product, row)).collect();
                assert_eq!(weight.multiply(isa, product, &input), alone, "{format}, {product:?}");
            }
        }
    });
}

#[test]
fn an_activation_that_is_not_finite_spoils_its_own_row_alone() {
    for_each_format(13, |format, rng| {
        let weight = Matrix::random(format, 20, 96, rng);
        for bad in [f32::NAN, f32::INFINITY] {
            let mut input = activations(2, 96, rng);
            input[40] = bad;
            for (isa, product) in
                AnyIsa::available().into_iter().flat_map(|isa| [(isa, INT8), (isa, EXACT)])
            {
                let out = weight.multiply(isa, product, &input);
                assert!(out[..20].iter().all(|value| !value.is_finite()), "{format}");
                assert!(out[20..].iter().all(|value| value.is_finite()), "{format}");
            }
        }
    });
}

#[test]
fn every_instruction_set_encodes_the_same_bytes() {
    for_each_format(14, |format, rng| {
        let values = uneven(19, 300, rng);
        let expected = Matrix::encoded(format, 19, 300, &values);
        for isa in AnyIsa::available() {
            assert_eq!(
                Matrix::encoded_by(isa, format, 19, 300, &values).bytes(),
                expected.bytes(),
                "{format}"
            );
        }
    });
}

#[test]
fn every_finite_scale_of_a_block_that_is_only_read_is_multiplied_as_it_is() {
    let scales = (0..=u16::MAX).map(half::f16::from_bits).filter(|scale| scale.is_finite());
    // In Q2_0 the code 2 is the level one, and an input of 127 rounds to itself.
    let file = Vec::from_iter(
        scales.clone().flat_map(|scale| [&scale.to_le_bytes()[..], &[0xaa; 16]].concat()),
    );
    let layout = Layout::new(Format::Q2_0, &[file.len() / 18, 64]).unwrap();
    let (mut words, mut input) = (vec![0u32; layout.words()], [0.0; 128]);
    cpu::from_file(&layout, &file, bytemuck::cast_slice_mut(&mut words)).unwrap();
    (input[0], input[64]) = (127.0, 127.0);
    let expected = Vec::from_iter(scales.map(|scale| 127.0 * scale.to_f32()));
    let matrix = cpu::Matrix::new(&layout, bytemuck::cast_slice(&words));
    for (isa, rows) in AnyIsa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 2)]) {
        let out = matrix.linear(isa, INT8, (rows, &input[..64 * rows]));
        assert!(out == expected.repeat(rows), "{}, {rows} rows", isa.name());
    }
}
