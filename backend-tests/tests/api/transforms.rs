//! Each transform against an index oracle, on tensors that take more than one chunk.

use burn::module::Param;
use burn::prelude::*;
use burn::tensor::{DType, FloatDType};
use burn_quant::checkpoint::{Along, Entry, Loader, Transform};
use burn_quant::transformer::Pairing;
use burn_quant::{Format, Policy};

use crate::support::{Scratch, assert_refused, bare_layer, device, stored, uneven, values};

/// A chunk holds 2^19 values.
const ROWS: usize = 1440;
const COLS: usize = 384;

fn param<const D: usize>(dims: [usize; D]) -> Param<Tensor<D>> {
    nn::Initializer::Zeros.init(dims, &device())
}

/// The source's index for each of a result's, from the order of the pieces that it is cut in.
fn order(pieces: impl IntoIterator<Item = usize>, size: usize) -> Vec<usize> {
    pieces.into_iter().flat_map(|piece| piece * size..(piece + 1) * size).collect()
}

fn regroup(along: Along) -> Transform {
    Transform::RegroupHeads { along, groups: 2, per_group: 3 }
}

const REGROUPED: [usize; 6] = [0, 3, 1, 4, 2, 5];

/// Transforms that move whole rows, each with the rows that it gives.
fn row_moves() -> Vec<(Vec<Transform>, Vec<usize>)> {
    let rope = |to| Transform::Rope { heads: ROWS / 6, to };
    let by_head = |within: [usize; 6]| {
        Vec::from_iter((0..ROWS).step_by(6).flat_map(|head| within.map(|row| head + row)))
    };
    let part =
        (0..1200).chain(order(REGROUPED, 30).into_iter().map(|row| row + 1200)).chain(1380..ROWS);
    let both = by_head([0, 2, 4, 1, 3, 5]).into_iter().map(|row| order(REGROUPED, 240)[row]);
    vec![
        (vec![regroup(Along::Rows)], order(REGROUPED, 240)),
        (vec![regroup(Along::RowRange(1200..1380))], part.collect()),
        (vec![rope(Pairing::Halves)], by_head([0, 2, 4, 1, 3, 5])),
        (vec![rope(Pairing::Neighbours)], by_head([0, 3, 1, 4, 2, 5])),
        (vec![regroup(Along::Rows), rope(Pairing::Halves)], both.collect()),
    ]
}

fn loader(transforms: Vec<Transform>) -> Loader {
    transforms.into_iter().fold(Loader::new(), |loader, transform| loader.transform("", transform))
}

#[test]
fn moves_keep_every_bit_of_bf16() {
    // Random bits, NaNs among them, which arithmetic would not keep.
    let mut source = vec![0; 2 * ROWS * COLS];
    fastrand::Rng::with_seed(1).fill(&mut source);
    let file = Scratch::new().checkpoint(
        "m.safetensors",
        vec![(Entry::new("", vec![ROWS, 1, COLS], DType::BF16), source.clone())],
    );
    let check = |transforms: Vec<Transform>,
                 dims: [usize; 2],
                 from: &dyn Fn(usize, usize) -> (usize, usize)| {
        let (mut loaded, all) = (param(dims), [vec![Transform::Squeeze(1)], transforms].concat());
        loader(all.clone()).plan(&file, &loaded).unwrap().load(&file, &mut loaded).unwrap();
        let places = (0..dims[0] * dims[1]).map(|index| from(index / dims[1], index % dims[1]));
        let expected: Vec<u8> =
            places.flat_map(|(row, col)| source.as_chunks::<2>().0[row * COLS + col]).collect();
        assert!(loaded.val().into_data().as_bytes() == expected, "{all:?}");
    };
    for (transforms, rows) in row_moves() {
        check(transforms, [ROWS, COLS], &|row, col| (rows[row], col));
    }
    let (rows, cols) = (order(REGROUPED, 240), order(REGROUPED, 64));
    check(vec![regroup(Along::Columns)], [ROWS, COLS], &|row, col| (row, cols[col]));
    check(vec![Transform::Transpose], [COLS, ROWS], &|row, col| (col, row));
    check(
        vec![regroup(Along::Rows), Transform::Transpose, regroup(Along::Rows)],
        [COLS, ROWS],
        &|row, col| (rows[col], cols[row]),
    );
}

#[test]
fn row_moves_keep_packed_rows_whole_and_commute_with_encoding() {
    let (scratch, source) = (Scratch::new(), uneven([ROWS, COLS], 2));
    let (entry, packed) = stored("weight", source.clone(), Format::Q5_1);
    let files = [
        scratch.checkpoint("packed.gguf", vec![(entry, packed.clone())]),
        scratch.checkpoint("float.gguf", vec![stored("weight", source, Format::F32)]),
    ];
    for ((transforms, rows), file) in
        row_moves().into_iter().flat_map(|case| files.each_ref().map(|file| (case.clone(), file)))
    {
        let mut layer = bare_layer(COLS, ROWS);
        loader(transforms.clone())
            .policy(Policy::new(Format::Q5_1))
            .plan(file, &layer)
            .unwrap()
            .load(file, &mut layer)
            .unwrap();
        let expected = order(rows, packed.len() / ROWS).into_iter().map(|byte| packed[byte]);
        assert!(layer.packed().unwrap().to_bytes().into_iter().eq(expected), "{transforms:?}");
    }
}

#[test]
fn a_split_gives_the_query_and_the_gate_a_buffer_each() {
    let (entry, packed) = stored("0.weight", uneven([ROWS, COLS], 3), Format::Q4_0);
    let file = Scratch::new().checkpoint("m.gguf", vec![(entry, packed.clone())]);
    let mut layers = [bare_layer(COLS, ROWS / 2), bare_layer(COLS, ROWS / 2)];
    let plan = Loader::new()
        .transform("^0", Transform::SplitQueryGate { heads: 3, gate: "1".into() })
        .plan(&file, &layers)
        .unwrap();
    assert_eq!((plan.sources().len(), plan.total_bytes()), (1, packed.len() as u64));
    plan.load(&file, &mut layers).unwrap();
    for (layer, pieces) in layers.iter().zip([[0, 2, 4], [1, 3, 5]]) {
        assert!(
            layer
                .packed()
                .unwrap()
                .to_bytes()
                .into_iter()
                .eq(order(pieces, packed.len() / 6).into_iter().map(|byte| packed[byte]))
        );
    }
}

#[test]
fn arithmetic_composes_in_the_order_given() {
    let source = uneven([ROWS, COLS], 4).cast(DType::BF16);
    let file =
        Scratch::new().checkpoint("m.safetensors", vec![stored("", source.clone(), Format::BF16)]);
    let run = |transforms| {
        let mut loaded = param([ROWS, COLS]);
        loader(transforms).plan(&file, &loaded).unwrap().load(&file, &mut loaded).unwrap();
        (loaded.dtype(), values(loaded.val()))
    };
    let each =
        |change: fn(f32) -> f32| Vec::from_iter(values(source.clone()).into_iter().map(change));
    assert!(run(vec![Transform::AddOne]) == (DType::F32, each(|x| x + 1.0)));
    assert!(
        run(vec![Transform::NegatedExp, Transform::AddOne])
            == (DType::F32, each(|x| 1.0 - x.exp()))
    );
    let rounded = values((source.clone().cast(DType::F32) + 1.0).cast(DType::F16));
    assert!(
        run(vec![Transform::AddOne, Transform::Cast(FloatDType::F16)]) == (DType::F16, rounded)
    );
    for wrong in [
        Transform::Squeeze(0),
        Transform::Rope { heads: 7, to: Pairing::Halves },
        regroup(Along::RowRange(0..2 * ROWS)),
    ] {
        assert_refused(
            loader(vec![wrong]).plan(&file, &param([ROWS, COLS])),
            &["does not fit the shape [1440, 384]"],
        );
    }
}
