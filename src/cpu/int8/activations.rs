//! Quantizes activations to eight bits for the integer kernel.

use bytemuck::Zeroable;

use crate::cpu::{bands, isa::Isa, patches::threads_for, unpack::QUADS};
use crate::format::{STEP, search::low_byte};

/// Steps whose values are all below this become zero, since their inverse scale could overflow.
const SMALLEST: f32 = 1e-35;

/// 32 activations, within ±127 of a scale that they share.
#[derive(Clone, Copy, Debug, Zeroable)]
pub struct Step {
    pub quads: [u32; QUADS],
    pub scale: f32,
    /// For each group of the weight's step, the bits of its [`Term`].
    pub terms: [u32; 2],
}

/// What a format needs from the sum of a group's activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// `-offset * sum` as an i32, which takes the offset out of a product with unsigned codes.
    Offset(u8),
    /// `-scale * sum` as an f32, which multiplies the weight's minimum.
    Minimum,
}

/// What a format needs beside the rounded activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    pub group: usize,
    pub term: Term,
}

impl Step {
    #[inline(always)]
    pub fn new(values: &[f32; STEP], group: usize, term: Term) -> Self {
        // Compared as integers, a NaN is the largest magnitude and so reaches the scale.
        let mut peak = 0;
        for value in values {
            peak = peak.max(value.abs().to_bits());
        }
        let peak = f32::from_bits(peak);
        let (scale, inverse) = match peak {
            ..SMALLEST => (0.0, 0.0),
            ..=f32::MAX => (peak / 127.0, 127.0 / peak),
            _ => return Self { scale: f32::NAN, ..Self::zeroed() },
        };

        let mut codes = [0; STEP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = low_byte(value * inverse) as i8;
        }
        Self::with_terms(codes, scale, group, term)
    }

    #[inline(always)]
    fn with_terms(codes: [i8; STEP], scale: f32, group: usize, term: Term) -> Self {
        let mut terms = [0; 2];
        for (bits, codes) in terms.iter_mut().zip(codes.chunks_exact(group)) {
            let mut sum = 0i32;
            for &code in codes {
                sum = sum.wrapping_add(code.into());
            }
            *bits = match term {
                Term::Offset(offset) => (-i32::from(offset) * sum) as u32,
                Term::Minimum => (-scale * sum as f32).to_bits(),
            };
        }
        Self { quads: bytemuck::cast(codes), scale, terms }
    }
}

/// Quantizes rows of `cols` values into a matrix of bands, padding the last step with zeros.
pub fn quantize<I: Isa>(
    isa: I,
    input: &[f32],
    cols: usize,
    tallest: usize,
    Rounding { group, term }: Rounding,
) -> Vec<Step> {
    let (rows, steps) = (input.len() / cols, cols.div_ceil(STEP));
    bands::build(rows, steps, tallest, threads_for(4 * input.len()), |band, out| {
        let rows = input[band.first * cols..].chunks_exact(cols).take(band.rows);
        for (index, row) in rows.enumerate() {
            let out = out[index..].iter_mut().step_by(band.height);
            isa.run(
                #[inline(always)]
                || match group {
                    STEP => quantize_row(row, STEP, term, out),
                    _ => quantize_row(row, STEP / 2, term, out),
                },
            );
        }
    })
}

#[inline(always)]
fn quantize_row<'a>(
    row: &[f32],
    group: usize,
    term: Term,
    mut out: impl Iterator<Item = &'a mut Step>,
) {
    let (whole, rest) = row.as_chunks();
    for (values, out) in whole.iter().zip(&mut out) {
        *out = Step::new(values, group, term);
    }
    if let Some(out) = out.next() {
        let mut values = [0.0; STEP];
        values[..rest.len()].copy_from_slice(rest);
        *out = Step::new(&values, group, term);
    }
}

/// The same activations, for a format that needs other terms.
pub fn with_other_terms<I: Isa>(isa: I, steps: &[Step], rounding: Rounding) -> Vec<Step> {
    let mut steps = steps.to_vec();
    isa.run(
        #[inline(always)]
        || {
            for step in &mut steps {
                let codes = bytemuck::cast(step.quads);
                *step = match rounding.group {
                    STEP => Step::with_terms(codes, step.scale, STEP, rounding.term),
                    _ => Step::with_terms(codes, step.scale, STEP / 2, rounding.term),
                };
            }
        },
    );
    steps
}
