//! Convolutions in which each output channel has one input channel to itself.
//!
//! ```text
//! for each pixel of a line, each pass of up to nine taps, and each vector of channels:
//!     total += each tap's pixel * its weights
//! ```
#![allow(clippy::needless_range_loop)]

use core::ops::Range;

use crate::cpu::cut;
use crate::cpu::dense::{Block, Prefix, Program, Steps, write_lanes};
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::{LANES, Lanes};

/// The values in a patch.
const PATCH: usize = 4 * 1024;
/// The vectors of a pixel whose weights stay in the level 1 cache, beside the pixels that pass.
const CACHED: usize = 12;
/// An offset that stays beyond any image when others are added to it.
const NOWHERE: usize = usize::MAX / 8;

/// Where the taps of each output along one axis lie.
pub struct Taps {
    kernel: usize,
    /// `kernel` of them for each output.
    offsets: Vec<usize>,
}

impl Taps {
    /// `offset` takes an output and a tap. It gives none for padding.
    pub fn new(
        [count, kernel]: [usize; 2],
        offset: impl Fn(usize, usize) -> Option<usize>,
    ) -> Self {
        let mut offsets = Vec::with_capacity(count * kernel);
        for output in 0..count {
            offsets.extend((0..kernel).map(|tap| offset(output, tap).unwrap_or(NOWHERE)));
        }
        Self { kernel, offsets }
    }

    fn count(&self) -> usize {
        self.offsets.len() / self.kernel
    }

    fn of(&self, output: usize) -> &[usize] {
        &self.offsets[output * self.kernel..][..self.kernel]
    }
}

pub struct DepthwiseFilters {
    channels: usize,
    /// For each pass, each vector of channels and each tap of the pass.
    weights: Vec<Vector>,
}

/// The first tap and the length of each pass. The pointers to nine pixels just fit the registers.
fn passes(taps: usize) -> impl Iterator<Item = (usize, usize)> {
    let pass = move |first: usize| {
        Some((first, [9, 4, 3, 1].into_iter().find(|len| first + len <= taps)?))
    };
    core::iter::successors(pass(0), move |(first, len)| pass(first + len))
}

impl DepthwiseFilters {
    /// From `[channels, taps]`.
    pub fn new(values: &[f32], [channels, taps]: [usize; 2]) -> Self {
        let vectors = channels.div_ceil(LANES);
        let mut weights: Vec<Vector> = bytemuck::zeroed_vec(vectors * taps);
        for (first, len) in passes(taps) {
            let outs = weights[first * vectors..].chunks_exact_mut(len);
            for (out, filters) in outs.zip(values.chunks(LANES * taps)) {
                for (lane, filter) in filters.chunks_exact(taps).take(LANES).enumerate() {
                    out.iter_mut()
                        .zip(&filter[first..])
                        .for_each(|(out, &value)| out.0[lane] = value);
                }
            }
        }
        Self { channels, weights }
    }

    /// `axes` has the batch first, as an axis with one tap.
    pub fn convolve(
        &self,
        isa: AnyIsa,
        (input, axes): (&[f32], &[Taps]),
        steps: &Steps<'_>,
        out: &mut [f32],
    ) {
        let (last, outer) = axes.split_last().expect("an image has an axis");
        let (channels, padded) = (self.channels, self.channels.next_multiple_of(LANES));
        let (taps, count) = (self.weights.len() * LANES / padded, last.count());
        let (prefix, program) = Program::with_prefix(steps, channels);
        let tail_at = input.len().saturating_sub(padded);
        let mut tail = input[tail_at..].to_vec();
        tail.resize(2 * padded, 0.0);
        let image = Image { input, tail: &tail, tail_at, padded };

        let threads = threads_for(4 * taps * out.len());
        let scratch = || (Vec::new(), bytemuck::zeroed_vec(padded / LANES));
        let size = [PATCH.div_ceil(channels).next_multiple_of(count.min(64)), channels];
        for_each_patch(out, channels, size, threads, scratch, |(sources, sums), mut patch| {
            let mut block = Block::of(&mut patch);
            sources.clear();
            let (mut first, end) = (block.corner[0], block.corner[0] + block.rows.len());
            while first < end {
                let (line, len) =
                    (outer_taps(outer, first / count), (end - first).min(count - first % count));
                let start = sources.len();
                sources.resize(start + len * taps, 0);
                for (pixel, outs) in (first % count..).zip(sources[start..].chunks_exact_mut(taps))
                {
                    match (&line[..], last.of(pixel)) {
                        (&[a, b, c], &[x, y, z]) => outs.copy_from_slice(
                            [a, b, c].map(|at| [at + x, at + y, at + z]).as_flattened(),
                        ),
                        (line, inner) => {
                            let all = line
                                .iter()
                                .flat_map(|outer| inner.iter().map(move |inner| outer + inner));
                            outs.iter_mut().zip(all).for_each(|(out, at)| *out = at);
                        }
                    }
                }
                first += len;
            }
            with_isa!(isa, isa => self.fill(isa, (&image, sources), (&prefix, sums), &mut block.rows));
            program.apply(isa, &mut block);
        });
    }

    #[inline(never)]
    fn fill<I: Isa>(
        &self,
        isa: I,
        (image, sources): (&Image<'_>, &[usize]),
        (prefix, sums): (&Prefix, &mut [Vector]),
        pixels: &mut [&mut [f32]],
    ) {
        let (taps, vectors) = (sources.len() / pixels.len(), sums.len());
        let (passes, bounds) = (Vec::from_iter(passes(taps)), prefix.bounds);
        isa.run(
            #[inline(always)]
            || {
                // The usual filter takes one pass, and so needs no sums in memory.
                if taps == 9 && self.channels.is_multiple_of(LANES) {
                    for part in cut(0..vectors, vectors.div_ceil(vectors.div_ceil(CACHED))) {
                        let (weights, prefixes) = (
                            &self.weights.as_chunks().0[part.clone()],
                            &prefix.vectors[part.clone()],
                        );
                        for (out, sources) in pixels.iter_mut().zip(sources.as_chunks::<9>().0) {
                            let (out, inputs) = (
                                &mut out.as_chunks_mut().0[part.clone()],
                                image.pixels::<9>(sources, part.clone()),
                            );
                            for v in 0..weights.len() {
                                let total = add_taps(isa, isa.splat(0.0), &inputs, v, &weights[v]);
                                out[v] = Prefix::apply(isa, &prefixes[v], bounds, total);
                            }
                        }
                    }
                    return;
                }
                for (out, sources) in pixels.iter_mut().zip(sources.chunks_exact(taps)) {
                    for &(first, len) in &passes {
                        let pass = (&sources[first..], &self.weights[first * vectors..], first > 0);
                        match len {
                            9 => add_pass::<I, 9>(isa, image, pass, sums),
                            4 => add_pass::<I, 4>(isa, image, pass, sums),
                            3 => add_pass::<I, 3>(isa, image, pass, sums),
                            _ => add_pass::<I, 1>(isa, image, pass, sums),
                        }
                    }
                    for ((out, sum), own) in out.chunks_mut(LANES).zip(&*sums).zip(&prefix.vectors)
                    {
                        write_lanes(out, Prefix::apply(isa, own, bounds, isa.load(&sum.0)));
                    }
                }
            },
        );
    }
}

/// The offsets of the taps along all axes but the last, for the line with this index.
fn outer_taps(axes: &[Taps], mut line: usize) -> Vec<usize> {
    let mut taps = vec![0];
    for axis in axes.iter().rev() {
        let own = axis.of(line % axis.count());
        match *own {
            [only] => taps.iter_mut().for_each(|tap| *tap += only),
            _ => {
                taps = own
                    .iter()
                    .flat_map(|outer| taps.iter().map(move |inner| outer + inner))
                    .collect()
            }
        }
        line /= axis.count();
    }
    taps
}

/// Gives each pixel as whole vectors, which may reach into the next.
struct Image<'a> {
    input: &'a [f32],
    /// The input from `tail_at` on, and then zeros.
    tail: &'a [f32],
    tail_at: usize,
    padded: usize,
}

impl<'a> Image<'a> {
    #[inline(always)]
    fn pixels<const N: usize>(&self, sources: &[usize], vectors: Range<usize>) -> [&'a [Lanes]; N] {
        let (mut pixels, sources) = ([&[][..]; N], &sources[..N]);
        for n in 0..N {
            let values = match sources[n] < self.tail_at {
                true => &self.input[sources[n]..],
                false => &self.tail[(sources[n] - self.tail_at).min(self.padded)..],
            };
            pixels[n] = &values.as_chunks().0[vectors.clone()];
        }
        pixels
    }
}

#[inline(always)]
fn add_taps<I: Isa, const N: usize>(
    isa: I,
    mut total: I::Float,
    inputs: &[&[Lanes]; N],
    vector: usize,
    weights: &[Vector; N],
) -> I::Float {
    for n in 0..N {
        total = isa.mul_add(isa.load(&inputs[n][vector]), isa.load(&weights[n].0), total);
    }
    total
}

#[inline(always)]
fn add_pass<I: Isa, const N: usize>(
    isa: I,
    image: &Image<'_>,
    (sources, weights, has_begun): (&[usize], &[Vector], bool),
    sums: &mut [Vector],
) {
    let (inputs, weights) =
        (image.pixels::<N>(sources, 0..sums.len()), &weights.as_chunks().0[..sums.len()]);
    for v in 0..sums.len() {
        let before = if has_begun { isa.load(&sums[v].0) } else { isa.splat(0.0) };
        sums[v].0 = isa.store(add_taps(isa, before, &inputs, v, &weights[v]));
    }
}
