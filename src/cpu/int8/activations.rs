//! Quantizes activations to eight bits for the integer kernel.

use std::sync::Arc;

use bytemuck::Zeroable;

use super::outliers::Outlier;
use crate::cpu::{bands, isa::Isa, patches::threads_for, unpack::QUADS};
use crate::format::STEP;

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
    /// The same as two i16 that may wrap: for the first two of every four values, and for the others.
    PairOffsets(u8),
    /// `-scale * sum` as an f32, which multiplies the weight's minimum.
    Minimum,
}

/// What a format needs beside the rounded activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rounding {
    pub group: usize,
    pub term: Term,
    /// Whether the scale leaves the room that [`Coarse`](crate::cpu::isa::coarse::Coarse) needs.
    pub coarse: bool,
    /// Whether a row may keep an [`Outlier`].
    pub outliers: bool,
}

impl Rounding {
    /// Whether the two differ only in their terms.
    pub fn has_codes_of(&self, other: &Self) -> bool {
        (self.coarse, self.outliers) == (other.coarse, other.outliers)
    }
}

/// An input as the kernel takes it.
pub struct Rounded {
    pub rounding: Rounding,
    /// A matrix of bands.
    pub steps: Vec<Step>,
    /// One for each row, if the rounding has them.
    pub outliers: Arc<[Outlier]>,
}

impl Step {
    #[inline(always)]
    fn new<I: Isa>(isa: I, values: &[f32; STEP], rounding: Rounding) -> Self {
        let (peak, level) = match rounding.coarse {
            // Four values that add up to 126 round to at most 128.
            true => (isa.quartet_peak(values), 126.0 / 4.0),
            false => (isa.peak(values), 127.0),
        };
        let (scale, inverse) = match peak {
            ..SMALLEST => (0.0, 0.0),
            ..=f32::MAX => (peak / level, level / peak),
            _ => return Self { scale: f32::NAN, ..Self::zeroed() },
        };
        Self::with_terms(isa, isa.round_to_bytes(values, inverse), scale, rounding)
    }

    #[inline(always)]
    fn with_terms<I: Isa>(isa: I, codes: [i8; STEP], scale: f32, rounding: Rounding) -> Self {
        let [mut first, second] = isa.pair_sums(&codes);
        if rounding.group == STEP {
            first = [first[0] + second[0], first[1] + second[1]];
        }
        let terms = [rounding.term.of(first, scale), rounding.term.of(second, scale)];
        Self { quads: bytemuck::cast(codes), scale, terms }
    }
}

impl Term {
    #[inline(always)]
    fn of(self, [low, high]: [i16; 2], scale: f32) -> u32 {
        match self {
            Self::Offset(offset) => (-i32::from(offset) * i32::from(low + high)) as u32,
            Self::PairOffsets(offset) => {
                let factor = -i16::from(offset);
                bytemuck::cast([low.wrapping_mul(factor), high.wrapping_mul(factor)])
            }
            Self::Minimum => (-scale * f32::from(low + high)).to_bits(),
        }
    }
}

/// Quantizes rows of `cols` values into a matrix of bands, padding the last step with zeros.
pub fn quantize<I: Isa>(
    isa: I,
    input: &[f32],
    cols: usize,
    tallest: usize,
    rounding: Rounding,
) -> Rounded {
    let (rows, steps) = (input.len() / cols, cols.div_ceil(STEP));
    let kept = if rounding.outliers { rows } else { 0 };
    let outliers: Arc<[_]> = (0..kept).map(|_| Outlier::default()).collect();
    let steps = bands::build(rows, steps, tallest, threads_for(4 * input.len()), |band, out| {
        let rows = input[band.first * cols..].chunks_exact(cols).take(band.rows);
        for (index, row) in rows.enumerate() {
            let (out, outlier) = (&mut out[index..], outliers.get(band.first + index));
            isa.run(
                #[inline(always)]
                || quantize_row(isa, row, rounding, out, band.height, outlier),
            );
        }
    });
    Rounded { rounding, steps, outliers }
}

/// The row's steps lie `stride` apart.
#[inline(always)]
fn quantize_row<I: Isa>(
    isa: I,
    row: &[f32],
    rounding: Rounding,
    out: &mut [Step],
    stride: usize,
    outlier: Option<&Outlier>,
) {
    let (whole, rest) = row.as_chunks();
    for (index, values) in whole.iter().enumerate() {
        out[index * stride] = Step::new(isa, values, rounding);
    }
    let mut last = [0.0; STEP];
    if !rest.is_empty() {
        last[..rest.len()].copy_from_slice(rest);
        out[whole.len() * stride] = Step::new(isa, &last, rounding);
    }
    if let Some(outlier) = outlier
        && let Some(index) = Outlier::step_among(out.iter().step_by(stride).map(|step| step.scale))
    {
        let mut values = *whole.get(index).unwrap_or(&last);
        let peak = isa.peak(&values);
        outlier.take(index, &mut values, peak);
        out[index * stride] = Step::new(isa, &values, rounding);
    }
}

/// The same activations, for a format that needs other terms and the same codes.
pub fn with_other_terms<I: Isa>(isa: I, rounded: &Rounded, rounding: Rounding) -> Rounded {
    let mut steps = rounded.steps.clone();
    isa.run(
        #[inline(always)]
        || {
            for step in &mut steps {
                *step = Step::with_terms(isa, bytemuck::cast(step.quads), step.scale, rounding);
            }
        },
    );
    Rounded { rounding, steps, outliers: rounded.outliers.clone() }
}
