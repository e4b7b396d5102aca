//! Ops that make each channel of a pixel from the same channel of a few others.
//!
//! That covers pooling, interpolation and the sums of a transposed convolution.
//!
//! ```text
//! for each output pixel, and each one to four vectors of its channels:
//!     for each tap along the outer axes, and each along the last:
//!         totals = totals mixed with that pixel's channels
//! ```
#![allow(clippy::needless_range_loop)]

use crate::cpu::dense::{Block, Program, Steps};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::LANES;

/// The values in a patch.
const PATCH: usize = 4 * 1024;

/// One place along an axis that an output is made from. Over the axes the offsets add, and the weights multiply.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    /// The offset of its pixel in an image.
    pub source: usize,
    pub weight: f32,
}

impl Tap {
    #[inline(always)]
    fn then(&self, inner: &Self) -> Self {
        Self { source: self.source + inner.source, weight: self.weight * inner.weight }
    }
}

/// The taps of each output along one axis.
pub type Reach = Vec<Vec<Tap>>;

#[derive(Clone, Copy)]
pub enum Mixing {
    /// The sum, with each tap's own weight.
    Weighted,
    /// The largest value, or a NaN if there is one.
    Largest,
}

/// Fills pixels of so many `channels`, given the reach along the batch and then along each other axis.
pub fn mix(
    isa: AnyIsa,
    (input, channels): (&[f32], usize),
    (reaches, mixing): (&[Reach], Mixing),
    steps: &Steps<'_>,
    out: &mut [f32],
) {
    let (last, outer) = reaches.split_last().expect("an image has an axis");
    let taps: usize = reaches.iter().map(|reach| reach[reach.len() / 2].len().max(1)).product();
    let (program, threads) = (Program::new(steps, channels), threads_for(4 * taps * out.len()));
    let rows = PATCH.div_ceil(channels).next_multiple_of(last.len().min(32));
    for_each_patch(
        out,
        channels,
        [rows, channels],
        threads,
        || (),
        |(), mut patch| {
            let mut block = Block::of(&mut patch);
            let (mut first, mut rest) = (block.corner[0], &mut block.rows[..]);
            while !rest.is_empty() {
                let (outer, inner) =
                    (outer_taps(outer, first / last.len()), &last[first % last.len()..]);
                let pixels =
                    rest.split_off_mut(..inner.len().min(rest.len())).expect("they are among them");
                first += pixels.len();
                let line = Line { input, outer: &outer, inner };
                with_isa!(isa, isa => line.fill(isa, mixing, pixels));
            }
            program.apply(isa, &mut block);
        },
    );
}

/// The taps along all axes but the last, for the line with this index.
fn outer_taps(reaches: &[Reach], mut line: usize) -> Vec<Tap> {
    let mut taps = vec![Tap { source: 0, weight: 1.0 }];
    for reach in reaches.iter().rev() {
        let own = reach[line % reach.len()].iter();
        taps = own.flat_map(|outer| taps.iter().map(move |inner| outer.then(inner))).collect();
        line /= reach.len();
    }
    taps
}

/// Outputs that differ only along the last axis.
struct Line<'a> {
    input: &'a [f32],
    outer: &'a [Tap],
    inner: &'a [Vec<Tap>],
}

/// The first `N` vectors, or for a pixel with fewer channels than one, those and zeros.
#[inline(always)]
fn vectors<I: Isa, const N: usize>(isa: I, values: &[f32], few: Option<usize>) -> [I::Float; N] {
    let mut out = [isa.splat(0.0); N];
    if let Some(len) = few.filter(|_| values.len() < LANES) {
        let mut padded = [0.0; LANES];
        padded[..len].copy_from_slice(&values[..len]);
        return [isa.load(&padded); N];
    }
    let whole = values[..N * LANES].as_chunks().0;
    for n in 0..N {
        out[n] = isa.load(&whole[n]);
    }
    out
}

/// How a tap joins the totals of `N` vectors.
trait Mixer: Copy {
    const START: f32 = 0.0;

    fn add<I: Isa, const N: usize>(
        self,
        isa: I,
        tap: Tap,
        x: [I::Float; N],
        totals: &mut [I::Float; N],
    );
}

#[derive(Clone, Copy)]
struct Weighted;

impl Mixer for Weighted {
    #[inline(always)]
    fn add<I: Isa, const N: usize>(
        self,
        isa: I,
        tap: Tap,
        x: [I::Float; N],
        totals: &mut [I::Float; N],
    ) {
        for n in 0..N {
            totals[n] = isa.mul_add(x[n], isa.splat(tap.weight), totals[n]);
        }
    }
}

#[derive(Clone, Copy)]
struct Largest;

impl Mixer for Largest {
    const START: f32 = f32::NEG_INFINITY;

    #[inline(always)]
    fn add<I: Isa, const N: usize>(
        self,
        isa: I,
        _: Tap,
        x: [I::Float; N],
        totals: &mut [I::Float; N],
    ) {
        for n in 0..N {
            // A total that is NaN stays so.
            totals[n] = isa.if_less(
                totals[n],
                isa.splat(f32::INFINITY),
                isa.max(totals[n], x[n]),
                totals[n],
            );
        }
    }
}

impl Line<'_> {
    fn fill<I: Isa>(&self, isa: I, mixing: Mixing, pixels: &mut [&mut [f32]]) {
        match mixing {
            Mixing::Weighted => self.fill_by(isa, Weighted, pixels),
            Mixing::Largest => self.fill_by(isa, Largest, pixels),
        }
    }

    fn fill_by<I: Isa>(&self, isa: I, mixer: impl Mixer, pixels: &mut [&mut [f32]]) {
        isa.run(
            #[inline(always)]
            || {
                for (inner, out) in self.inner.iter().zip(pixels) {
                    let (len, mut done) = (out.len(), 0);
                    if len < LANES {
                        let [total] = self.totals(isa, mixer, inner, 0, Some(len));
                        out.copy_from_slice(&isa.store(total)[..len]);
                        continue;
                    }
                    while done + 4 * LANES <= len {
                        done = self.write::<I, 4>(isa, mixer, inner, done, out);
                    }
                    if done + 2 * LANES <= len {
                        done = self.write::<I, 2>(isa, mixer, inner, done, out);
                    }
                    // The last vector may overlap the one before it.
                    while done < len {
                        done = self.write::<I, 1>(isa, mixer, inner, done.min(len - LANES), out);
                    }
                }
            },
        );
    }

    /// Writes `N` vectors of a pixel from the channel `first` on, and gives the next.
    #[inline(always)]
    fn write<I: Isa, const N: usize>(
        &self,
        isa: I,
        mixer: impl Mixer,
        inner: &[Tap],
        first: usize,
        out: &mut [f32],
    ) -> usize {
        let totals = self.totals::<I, _, N>(isa, mixer, inner, first, None);
        let out = out[first..][..N * LANES].as_chunks_mut().0;
        for n in 0..N {
            out[n] = isa.store(totals[n]);
        }
        first + N * LANES
    }

    #[inline(always)]
    fn totals<I: Isa, M: Mixer, const N: usize>(
        &self,
        isa: I,
        mixer: M,
        inner: &[Tap],
        first: usize,
        few: Option<usize>,
    ) -> [I::Float; N] {
        let mut totals = [isa.splat(M::START); N];
        for outer in self.outer {
            let outer = Tap { source: outer.source + first, ..*outer };
            for inner in inner {
                let tap = outer.then(inner);
                mixer.add(isa, tap, vectors(isa, &self.input[tap.source..], few), &mut totals);
            }
        }
        totals
    }
}
