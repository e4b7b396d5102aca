//! Weights as the kernel's callers hand them over, and the rounded inputs that they need.

use core::ops::Range;
use std::sync::Arc;

use super::activations::{self, Rounded};
use super::outliers::{Columns, set_apart};
use super::{Finish, IntegerKernel, Pair, Scratch};
use crate::cpu::elementwise::gate;
use crate::cpu::isa::Isa;

/// A weight in any format, ready for the integer kernel.
pub struct Multiplier<'a> {
    kernel: Box<dyn IntegerKernel + 'a>,
    columns: Arc<Columns>,
    /// That of the whole tensor.
    scale: f32,
}

impl<'a> Multiplier<'a> {
    pub(crate) fn new(
        kernel: Box<dyn IntegerKernel + 'a>,
        columns: Arc<Columns>,
        scale: f32,
    ) -> Self {
        Self { kernel, columns, scale }
    }

    /// The outputs and inputs.
    pub fn extent(&self) -> [usize; 2] {
        self.kernel.extent()
    }

    /// What decides which activations stay float.
    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    /// As [`set_apart`].
    pub(super) fn set_outliers_apart<'r, I: Isa>(
        &self,
        isa: I,
        rounded: (&Rounded, usize),
        row: &(dyn Fn(usize) -> &'r [f32] + Sync),
    ) -> Option<Rounded> {
        set_apart(isa, rounded, row, (&self.columns, self.kernel.order()))
    }

    fn multiply(
        &self,
        tile: usize,
        input: &Rounded,
        rows: Range<usize>,
        scratch: &mut Scratch,
        finish: Finish<'_>,
    ) {
        if self.scale == 1.0 {
            return self.kernel.multiply(tile, input, rows, scratch, finish);
        }
        self.kernel.multiply(tile, input, rows, scratch, &mut |sums| {
            bytemuck::cast_slice_mut::<_, f32>(sums).iter_mut().for_each(|sum| *sum *= self.scale);
            finish(sums);
        });
    }
}

/// `input · weightᵀ`, times the SiLU of `input · gateᵀ` if there is a gate.
pub struct Projection<'a> {
    pub weight: Multiplier<'a>,
    pub gate: Option<Multiplier<'a>>,
}

impl Projection<'_> {
    /// The weight, and any gate.
    pub fn weights(&self) -> impl Iterator<Item = &Multiplier<'_>> {
        [&self.weight].into_iter().chain(&self.gate)
    }

    /// The multiplications for one row of the input.
    pub(super) fn work(&self) -> usize {
        self.weights().map(|weight| weight.extent().iter().product::<usize>()).sum()
    }

    /// As [`IntegerKernel::multiply`], given the weight's input and the gate's.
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
    /// Unless they are `in_bands`, the rows lie one after another, and still hold their outliers.
    pub fn new<'a, I: Isa>(
        isa: I,
        projections: impl Iterator<Item = &'a Projection<'a>>,
        input: &[f32],
        in_bands: bool,
    ) -> Self {
        let (mut rounded, mut orders) = (Vec::<Rounded>::new(), Vec::new());
        let mut shared = |weight: &'a Multiplier<'a>, rounded: &mut Vec<Rounded>| {
            let (rounding, order) = (weight.kernel.rounding(), weight.kernel.order());
            let mut alike = orders.iter().filter(|&&(_, other)| other == order).map(|&(at, _)| at);
            if let Some(same) = alike.clone().find(|&at: &usize| rounded[at].rounding == rounding) {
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
            orders.push((rounded.len(), order));
            rounded.push(new);
            rounded.len() - 1
        };
        // Each weight has outliers of its own, so that its result does not depend on the others.
        let mut place = |weight: &'a Multiplier<'a>| {
            let (at, cols) = (shared(weight, &mut rounded), weight.extent()[1]);
            let row = |row: usize| &input[row * cols..][..cols];
            let own = || weight.set_outliers_apart(isa, (&rounded[at], input.len() / cols), &row);
            in_bands.then(own).flatten().map_or(at, |own| {
                rounded.push(own);
                rounded.len() - 1
            })
        };
        let both = |Projection { weight, gate }: &'a Projection<'a>| {
            let own = place(weight);
            [own, gate.as_ref().map_or(own, &mut place)]
        };
        Self { places: projections.map(both).collect(), rounded }
    }

    /// What [`Projection::multiply`] takes for the projection with this index.
    pub fn of(&self, projection: usize) -> [&Rounded; 2] {
        self.places[projection].map(|place| &self.rounded[place])
    }
}
