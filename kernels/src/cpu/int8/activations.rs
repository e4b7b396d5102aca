//! Quantizes activations to eight bits for the integer kernel.
//!
//! ```text
//! for each step of each row:
//!     scale = its largest magnitude / 127
//!     bytes = round(values / scale)
//!     terms = what the weight's format needs of the bytes' sum
//! ```

use bytemuck::Zeroable;

use super::Step;
use super::outliers::Outliers;
use super::stacks::{self, Stack};
use crate::cpu::{bands, isa::Isa, order::arrange, threads::threads_for};
use crate::format::{LANES, STEP};

/// Steps whose values are all below this become zero, since their inverse scale could overflow.
const SMALLEST: f32 = 1e-35;

/// Around this float, the next is one away. So a sum that starts from its bits is a float all along.
pub const FLOAT_BASE: f32 = (3 << 22) as f32;

/// What a format needs from the sum of a group's activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Term {
    /// `-offset * sum` as an i32, which takes the offset out of a product with unsigned codes.
    Offset(u8),
    /// The same plus the bits of [`FLOAT_BASE`].
    FloatOffset(u8),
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
    /// The rows of the kernel's tallest band.
    pub tallest: usize,
    /// Whether a matrix unit wants [`Stack`]s too.
    pub stacked: bool,
}

/// An input as the kernel takes it.
pub struct Rounded {
    pub rounding: Rounding,
    /// A matrix of bands.
    pub steps: Vec<Step>,
    /// The values that the steps leave out.
    pub outliers: Outliers,
    /// The same steps for a matrix unit, once [`Rounded::stack`] has made them.
    pub stacks: Vec<Stack>,
}

impl Rounded {
    pub fn new(rounding: Rounding, steps: Vec<Step>) -> Self {
        Self { rounding, steps, outliers: Outliers::default(), stacks: Vec::new() }
    }

    /// Makes any stacks that the rounding wants, given the rows and the steps in each.
    pub fn stack(&mut self, shape: [usize; 2], threads: usize) {
        if self.rounding.stacked && stacks::count(shape[0]) > 0 {
            self.stacks = stacks::of(&self.steps, shape, self.rounding.tallest, threads);
        }
    }
}

impl Step {
    #[inline(always)]
    pub(super) fn of<I: Isa>(isa: I, values: &[f32; STEP], rounding: Rounding) -> Self {
        let mut step = Self::zeroed();
        step.round(isa, values, Self::scales(isa.peak(values)));
        step.set_terms(isa, rounding);
        step
    }

    /// The scale for a peak, and its inverse.
    #[inline(always)]
    fn scales(peak: f32) -> [f32; 2] {
        match peak {
            ..SMALLEST => [0.0; 2],
            ..=f32::MAX => [peak / 127.0, 127.0 / peak],
            _ => [f32::NAN, 0.0],
        }
    }

    /// Sets all but the terms.
    #[inline(always)]
    fn round<I: Isa>(&mut self, isa: I, values: &[f32; STEP], [scale, inverse]: [f32; 2]) {
        let values = if scale.is_nan() { &[0.0; STEP] } else { values };
        (self.quads, self.scale) = (bytemuck::cast(isa.round_to_bytes(values, inverse)), scale);
    }

    #[inline(always)]
    fn set_terms<I: Isa>(&mut self, isa: I, rounding: Rounding) {
        let [mut first, second] = isa.pair_sums(bytemuck::cast_ref(&self.quads));
        if rounding.group == STEP {
            first = [first[0] + second[0], first[1] + second[1]];
        } else {
            self.terms[1] = rounding.term.of(second, self.scale);
        }
        self.terms[0] = rounding.term.of(first, self.scale);
    }
}

impl Term {
    #[inline(always)]
    fn of(self, [low, high]: [i16; 2], scale: f32) -> u32 {
        let of_offset = |offset: u8| (-i32::from(offset) * i32::from(low + high)) as u32;
        match self {
            Self::Offset(offset) => of_offset(offset),
            Self::FloatOffset(offset) => FLOAT_BASE.to_bits().wrapping_add(of_offset(offset)),
            Self::PairOffsets(offset) => {
                let factor = -i16::from(offset);
                bytemuck::cast([low.wrapping_mul(factor), high.wrapping_mul(factor)])
            }
            Self::Minimum => (-scale * f32::from(low + high)).to_bits(),
        }
    }
}

/// Quantizes rows of `cols` values, in a weight's `order`, into a matrix of bands, padding the last step with zeros.
pub fn quantize<I: Isa>(
    isa: I,
    input: &[f32],
    (cols, order): (usize, Option<&[u32]>),
    tallest: usize,
    rounding: Rounding,
) -> Rounded {
    let (rows, steps) = (input.len() / cols, cols.div_ceil(STEP));
    let steps = bands::build(rows, steps, tallest, threads_for(4 * input.len()), |band, out| {
        let rows = input[band.first * cols..].chunks_exact(cols).take(band.rows);
        let mut arranged = vec![0.0; order.map_or(0, <[u32]>::len)];
        isa.run(
            #[inline(always)]
            || {
                for (index, mut row) in rows.enumerate() {
                    if let Some(order) = order {
                        arrange(order, row, &mut arranged);
                        row = &arranged;
                    }
                    round_row(isa, row, &mut out[index..], band.height);
                }
                for step in out {
                    step.set_terms(isa, rounding);
                }
            },
        );
    });
    Rounded::new(rounding, steps)
}

/// The row's steps lie `stride` apart.
///
/// From a step's values to its terms is one long chain. Taken a link at a time, many steps overlap.
#[inline(always)]
fn round_row<I: Isa>(isa: I, row: &[f32], out: &mut [Step], stride: usize) {
    let ((whole, rest), mut last) = (row.as_chunks(), [0.0; STEP]);
    for (run, steps) in whole.chunks(LANES).enumerate() {
        let mut peaks = [0.0; LANES];
        for (peak, values) in peaks.iter_mut().zip(steps) {
            *peak = isa.peak(values);
        }
        for (index, (values, peak)) in steps.iter().zip(peaks).enumerate() {
            out[(run * LANES + index) * stride].round(isa, values, Step::scales(peak));
        }
    }
    if !rest.is_empty() {
        last[..rest.len()].copy_from_slice(rest);
        let scales = Step::scales(isa.peak(&last));
        out[whole.len() * stride].round(isa, &last, scales);
    }
}

/// The same activations, for a format that needs other terms and the same codes.
pub fn with_other_terms<I: Isa>(isa: I, rounded: &Rounded, rounding: Rounding) -> Rounded {
    let mut steps = rounded.steps.clone();
    isa.run(
        #[inline(always)]
        || {
            for step in &mut steps {
                step.set_terms(isa, rounding);
            }
        },
    );
    Rounded::new(rounding, steps)
}
