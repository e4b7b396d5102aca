//! The first steps after a kernel, which it applies while its results are in registers.

use super::strided::Operand;
use super::{Operator, Step};
use crate::cpu::float::Vector;
use crate::cpu::isa::Isa;
use crate::format::{LANES, Lanes};

/// A bias or a normalization for each column, and then bounds. It gives the bits of those steps.
pub struct Prefix {
    /// The scales and shifts of each vector of a row.
    pub vectors: Vec<[Vector; 2]>,
    pub bounds: [f32; 2],
}

impl Prefix {
    /// Takes those that it stands for out of the steps for rows of `cols` values.
    pub(super) fn take<M>(steps: &mut Vec<Step<Operand<'_, f32>, M>>, cols: usize) -> Self {
        let mut prefix = Self {
            // Adding a negative zero changes nothing, not even the sign of a zero.
            vectors: vec![[Vector([1.0; LANES]), Vector([-0.0; LANES])]; cols.div_ceil(LANES)],
            bounds: [f32::NEG_INFINITY, f32::INFINITY],
        };
        let suits = |operand: &Operand<'_, f32>| operand.stride() == 1 && operand.has_one_row();
        let mut set = |index: usize, operand: &Operand<'_, f32>| {
            for (out, values) in
                prefix.vectors.iter_mut().zip(operand.at(0, 0)[..cols].chunks(LANES))
            {
                match values.first_chunk() {
                    Some(values) => out[index].0 = *values,
                    None => out[index].0[..values.len()].copy_from_slice(values),
                }
            }
        };
        let mut taken = 1;
        match steps.first() {
            Some(Step::Combine(Operator::Add, bias)) if suits(bias) => set(1, bias),
            Some(Step::Affine(scale, shift)) if suits(scale) && suits(shift) => {
                set(0, scale);
                set(1, shift);
            }
            _ => taken = 0,
        }
        if let Some(&Step::Clamp(low, high)) = steps.get(taken) {
            (prefix.bounds, taken) = ([low, high], taken + 1);
        }
        steps.drain(..taken);
        prefix
    }

    /// Takes one of its vectors and its bounds, which a loop keeps in registers.
    #[inline(always)]
    pub fn apply<I: Isa>(
        isa: I,
        [scale, shift]: &[Vector; 2],
        [low, high]: [f32; 2],
        x: I::Float,
    ) -> Lanes {
        let x = isa.add(isa.mul(x, isa.load(&scale.0)), isa.load(&shift.0));
        isa.store(isa.clamp(x, isa.splat(low), isa.splat(high)))
    }
}

/// Writes the first lanes of a vector, as many as there is room for.
#[inline(always)]
pub fn write_lanes(out: &mut [f32], values: Lanes) {
    #[inline(never)]
    fn write_some(out: &mut [f32], values: Lanes) {
        out.copy_from_slice(&values[..out.len()]);
    }
    match out.len() {
        LANES.. => out[..LANES].copy_from_slice(&values),
        8 => out.copy_from_slice(&values[..8]),
        _ => write_some(out, values),
    }
}
