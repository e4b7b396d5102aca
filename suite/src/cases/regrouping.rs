//! The rule that the values of a moved tensor are held to.

use std::collections::BTreeSet;

use burn::backend::quantization::QuantizedBytes;
use burn::backend::{Backend, TensorMetadata};

use crate::Extension::KeptBlocks;
use crate::compare::assert_same;
use crate::dense::{Dense, coordinates};
use crate::oracle::{Blocks, Levels, round_up};
use crate::subject::Subject;

/// The roundings of f32 in a product and a quotient.
const ROUNDING: f32 = 1e-6;

/// A value, and where it stood before the move.
#[derive(Clone, Copy, Debug)]
pub struct Traced {
    pub value: f32,
    /// The operand and the block in it.
    block: (usize, usize),
    index: usize,
    /// The values that a new block must have of this one to count as the same block.
    needed: usize,
}

impl Traced {
    /// A new value, which no block has to keep exactly.
    pub fn changed_to(self, value: f32) -> Self {
        Self { value, needed: usize::MAX, ..self }
    }
}

pub fn trace<B: Backend>(
    on: &Subject<B>,
    tensor: &B::QuantizedTensorPrimitive,
    operand: usize,
) -> Dense<Traced> {
    let (values, scheme) = (on.values(tensor), tensor.scheme());
    let blocks = Blocks::new(&scheme, &values.dims);
    let members = blocks.members();
    let traced = |(index, (&value, &block)): (usize, (&f32, &usize))| {
        let needed = if scheme.block_size().is_some() { members[block].len() } else { 1 };
        Traced { value, block: (operand, block), index, needed }
    };
    Dense::new(
        &values.dims,
        values.items.iter().zip(&blocks.of_value).enumerate().map(traced).collect::<Vec<_>>(),
    )
}

/// A block keeps its values, or is within half a step of them under a scale that is no coarser than
/// they call for. With [`KeptBlocks`], one that stayed whole must keep them.
#[track_caller]
pub fn assert_moved<B: Backend>(
    on: &Subject<B>,
    tensor: &B::QuantizedTensorPrimitive,
    expected: &Dense<Traced>,
) {
    let (actual, scheme) = (on.values(tensor), tensor.scheme());
    assert_same("the shape", &actual.dims, &expected.dims);
    on.assert_survives_its_data(tensor);
    let (_, scales) =
        QuantizedBytes { bytes: on.data(tensor).into_bytes(), scheme, shape: tensor.shape() }
            .into_vec_i8();
    let (levels, global) = (Levels::of(scheme.value), scales.global.unwrap_or(1.0));

    for (members, stored) in Blocks::new(&scheme, &actual.dims).members().iter().zip(scales.block) {
        let sources: Vec<_> = members.iter().map(|&index| expected.items[index]).collect();
        let Some(first) = sources.first() else { continue };
        let one_block = sources.iter().all(|source| source.block == first.block);
        let whole = on.has(KeptBlocks)
            && one_block
            && sources.iter().map(|source| source.index).collect::<BTreeSet<_>>().len()
                >= first.needed;
        let pairs =
            || members.iter().map(|&index| (actual.items[index], expected.items[index].value));
        if pairs().all(|(actual, expected)| actual.to_bits() == expected.to_bits()) {
            continue;
        }
        let scale = global * stored;
        for (&index, (got, expected)) in members.iter().zip(pairs()) {
            let allowed = scale * levels.step(expected / scale) / 2.0 + ROUNDING * expected.abs();
            let at = || coordinates(&actual.dims, index);
            assert!(
                !whole || got.to_bits() == expected.to_bits(),
                "the value at {:?}, whose block stayed whole: expected {expected:?}, got {got:?}",
                at()
            );
            assert!(
                (got - expected).abs() <= allowed,
                "the value at {:?}: expected {expected:?} ± {allowed:?}, got {got:?}",
                at()
            );
        }
        let peak = pairs().map(|(_, expected)| expected.abs()).fold(0.0, f32::max);
        let coarsest =
            round_up(peak / levels.highest() / global * (1.0 + ROUNDING), scheme.scale_dtype());
        assert!(
            stored <= coarsest,
            "a new block's scale: expected at most {coarsest:?}, got {stored:?}"
        );
    }
}
