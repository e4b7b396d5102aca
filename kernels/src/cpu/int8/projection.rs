//! Weights as the kernel's callers hand them over, and the rounded inputs that they need.

use core::ops::Range;

use super::activations::{self, Rounded, Rounding};
use super::{Finish, Pair, Scratch};
use crate::cpu::elementwise::gate;
use crate::cpu::isa::Isa;
use crate::format::LANES;

/// A weight in any format, ready for the integer kernel.
pub trait Multiplier: Sync {
    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];
    fn rounding(&self) -> Rounding;
    /// Where it wants each input, unless that is in its own place.
    fn order(&self) -> Option<&[u32]>;
    /// Multiplies `rows` by the two tiles from `tile` on.
    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    );
}

/// Some of a weight's outputs, from the start of a pair of tiles on.
pub struct Outputs<'a>(pub Box<dyn Multiplier + 'a>, pub Range<usize>);

impl Outputs<'_> {
    /// What the first output must be a multiple of.
    pub const ALIGN: usize = 2 * LANES;
}

/// A weight under a scale for the whole tensor.
pub struct Scaled<'a>(pub Box<dyn Multiplier + 'a>, pub f32);

/// What a wrapper leaves to the weight inside it.
macro_rules! same_inputs {
    () => {
        fn rounding(&self) -> Rounding {
            self.0.rounding()
        }

        fn order(&self) -> Option<&[u32]> {
            self.0.order()
        }
    };
}

impl Multiplier for Outputs<'_> {
    same_inputs!();

    fn extent(&self) -> [usize; 2] {
        [self.1.len(), self.0.extent()[1]]
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        self.0.multiply(self.1.start / LANES + tile, input, rows, scratch, finish);
    }
}

impl Multiplier for Scaled<'_> {
    same_inputs!();

    fn extent(&self) -> [usize; 2] {
        self.0.extent()
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        self.0.multiply(tile, input, rows, scratch, &mut |sums| {
            bytemuck::cast_slice_mut::<_, f32>(sums).iter_mut().for_each(|sum| *sum *= self.1);
            finish(sums);
        });
    }
}

/// `input · weightᵀ`, times the SiLU of `input · gateᵀ` if there is a gate.
pub struct Projection<'a> {
    pub weight: Box<dyn Multiplier + 'a>,
    pub gate: Option<Box<dyn Multiplier + 'a>>,
}

impl Projection<'_> {
    /// The weight, and any gate.
    pub fn weights(&self) -> impl Iterator<Item = &dyn Multiplier> {
        [&self.weight].into_iter().chain(&self.gate).map(|weight| &**weight as _)
    }

    /// The multiplications for one row of the input.
    pub(super) fn work(&self) -> usize {
        self.weights().map(|weight| weight.extent().iter().product::<usize>()).sum()
    }

    /// As [`Multiplier::multiply`], given the weight's input and the gate's.
    pub(super) fn multiply<I: Isa>(
        &self,
        isa: I,
        tile: usize,
        ([input, gate_input], rows): ([&Rounded; 2], Range<usize>),
        (scratch, gates): &mut (Scratch, Vec<Pair>),
        finish: Finish<'_>,
    ) {
        gates.clear();
        if let Some(weight) = &self.gate {
            let mut keep = |sums: &mut [Pair]| gates.extend_from_slice(sums);
            weight.multiply(tile, gate_input, rows.clone(), scratch, &mut keep);
        }
        let mut gates = &gates[..];
        self.weight.multiply(tile, input, rows, scratch, &mut |sums| {
            if let Some(gates) = gates.split_off(..sums.len()) {
                gate(isa, gates.as_flattened(), sums.as_flattened_mut());
            }
            finish(sums);
        });
    }
}

/// An input, rounded once for each way that some projections want it.
pub struct Inputs {
    pub rounded: Vec<Rounded>,
    /// For each projection, that of its weight and that of any gate.
    places: Vec<[usize; 2]>,
}

impl Inputs {
    /// Unless they are `in_bands`, the rows lie one after another.
    pub fn new<'a, I: Isa>(
        isa: I,
        projections: impl Iterator<Item = &'a Projection<'a>>,
        input: &[f32],
        in_bands: bool,
    ) -> Self {
        let (mut rounded, mut orders) = (Vec::<Rounded>::new(), Vec::new());
        let mut place = |weight: &'a dyn Multiplier| {
            let (rounding, order) = (weight.rounding(), weight.order());
            let mut alike = (0..rounded.len()).filter(|&other| {
                rounded[other].rounding.has_codes_of(&rounding) && orders[other] == order
            });
            if let Some(same) = alike.clone().find(|&other| rounded[other].rounding == rounding) {
                return same;
            }
            let new = match alike.next() {
                Some(other) => activations::with_other_terms(isa, &rounded[other], rounding),
                None => activations::quantize(
                    isa,
                    input,
                    (weight.extent()[1], order),
                    if in_bands { rounding.tallest } else { 1 },
                    rounding,
                ),
            };
            rounded.push(new);
            orders.push(order);
            rounded.len() - 1
        };
        let both = |Projection { weight, gate }: &'a Projection<'a>| {
            let own = place(&**weight);
            [own, gate.as_deref().map_or(own, &mut place)]
        };
        Self { places: projections.map(both).collect(), rounded }
    }

    /// What [`Projection::multiply`] takes for the projection with this index.
    pub fn of(&self, projection: usize) -> [&Rounded; 2] {
        self.places[projection].map(|place| &self.rounded[place])
    }
}
