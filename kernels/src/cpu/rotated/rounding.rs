//! Rotates pixels and rounds them to bytes.
//!
//! A pixel becomes a *record* of steps. Those of one *segment* of its channels share a scale.
//!
//! A set with no dot product of its own adds a step up in two *halves* of 16 bits: the first two of
//! every four products, and the others. Such a sum is at most the length of its sixteen levels times
//! that of its activations, so the scale keeps the second short enough for the longest of the first.

use core::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::RotatedMatrix;
use super::rotation::rotate;
use crate::cpu::buffers::Buffer;
use crate::cpu::convolution::Convolution;
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::cpu::unpack::QUADS;
use crate::format::rotated::blocks;
use crate::format::{LANES, Lanes, STEP};

/// 32 activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Step {
    pub scale: f32,
    /// What takes out the levels' offset: for each half, or else for the whole segment that it starts.
    pub term: u32,
    pub quads: [u32; QUADS],
}

/// The segments that are rounded side by side. From values to bytes is one long chain, and many overlap.
const ABREAST: usize = LANES;
/// The channels that a segment starts at a multiple of.
const PAIR: usize = 8;
/// An outlier spreads over its block alone, and the error grows with the share of its segment that this leaves out.
const LONGEST_SEGMENT: usize = 256;
const BLOCKS_IN_SEGMENT: usize = 8;

/// The channels that share a scale.
pub struct Segment {
    pub channels: Range<usize>,
    /// Where it starts in a record.
    pub at: usize,
}

pub struct Records {
    pub segments: Vec<Segment>,
    /// The steps in a record.
    pub len: usize,
    /// A record for each group of each pixel of the padded images.
    steps: Buffer,
}

fn segments(channels: usize, longest: usize) -> Vec<Segment> {
    let mut segments = Vec::<Segment>::new();
    for block in blocks(channels) {
        let most = longest.min(BLOCKS_IN_SEGMENT * block.len());
        match segments.last_mut() {
            Some(last)
                if block.end - last.channels.start <= most || !block.start.is_multiple_of(PAIR) =>
            {
                last.channels.end = block.end;
            }
            _ => segments.push(Segment { channels: block, at: 0 }),
        }
    }
    segments
}

/// The greatest length of the levels in a half.
fn longest_half<I: Isa>(isa: I, matrix: &RotatedMatrix<'_>, segments: &[Segment]) -> f32 {
    let (channels, mut longest) = (matrix.rotation.factors.len(), [0; 2 * LANES]);
    let mut panel = Vec::new();
    for index in 0..matrix.layout.rows.div_ceil(LANES) {
        let lines = matrix.tile(isa, index, &mut panel).0;
        let lanes = LANES.min(matrix.layout.rows - index * LANES);
        for (tap, Segment { channels: own, .. }) in
            (0..matrix.rotation.taps).flat_map(|tap| segments.iter().map(move |one| (tap, one)))
        {
            for step in
                lines[(tap * channels + own.start) / 4..][..own.len().div_ceil(4)].chunks(STEP / 4)
            {
                let mut squares = [0; 2 * LANES];
                for line in step {
                    for (sum, two) in
                        squares.iter_mut().zip(bytemuck::cast_ref::<_, [[u8; 2]; 2 * LANES]>(line))
                    {
                        *sum += two.map(|code| (i32::from(code) - 128).pow(2)).iter().sum::<i32>();
                    }
                }
                longest
                    .iter_mut()
                    .zip(&squares[..2 * lanes])
                    .for_each(|(most, &own)| *most = own.max(*most));
            }
        }
    }
    (longest.into_iter().fold(1, i32::max) as f32).sqrt()
}

/// What limits the activations where sums have 16 bits. The first call measures it, and may raise it to `least`.
pub fn known_longest_half<D: Dots>(dots: D, matrix: &RotatedMatrix<'_>, least: f32) -> f32 {
    if !D::NARROW_SUMS {
        return least;
    }
    let segments = || segments(matrix.rotation.factors.len(), LONGEST_SEGMENT / 2);
    *matrix
        .rotation
        .longest_half
        .get_or_init(|| longest_half(dots.isa(), matrix, &segments()).max(least))
}

impl Records {
    pub fn new<D: Dots>(
        dots: D,
        matrix: &RotatedMatrix<'_>,
        &Convolution { input, windows, groups, .. }: &Convolution<'_>,
    ) -> Self {
        let (factors, channels) = (&matrix.rotation.factors, matrix.rotation.factors.len());
        // Sums of 16 bits leave the activations fewer levels, which shorter segments make up for.
        let longest = if D::NARROW_SUMS { LONGEST_SEGMENT / 2 } else { LONGEST_SEGMENT };
        let (mut segments, mut len) = (segments(channels, longest), 0);
        // Rounding makes a half at most two longer.
        let room = match D::NARROW_SUMS {
            true => 32_700.0 / known_longest_half(dots, matrix, 0.0) - 2.0,
            false => f32::INFINITY,
        };
        for segment in &mut segments {
            segment.at = len;
            len += segment.channels.len().div_ceil(STEP);
        }
        let pixel = groups * len;
        let mut steps = Buffer::new(pixel * windows.padded_pixels() * size_of::<Step>() / 4);
        let all = bytemuck::cast_slice_mut::<_, Step>(&mut steps);
        let size = [ABREAST * 8usize.div_ceil(pixel), pixel];
        let scratch = || bytemuck::zeroed_vec(ABREAST * LONGEST_SEGMENT / LANES);
        for_each_patch(
            all,
            pixel,
            size,
            threads_for(16 * input.len()),
            scratch,
            |rotated: &mut Vec<Vector>, mut patch| {
                let (sources, mut pixels) =
                    (windows.sources(patch.rows()), Vec::with_capacity(size[0]));
                for (source, records) in sources.zip(patch.rows_mut()) {
                    match source {
                        Some(source) => {
                            pixels.push((&input[source * groups * channels..], records))
                        }
                        None => records.fill(Step::zeroed()),
                    }
                }
                dots.isa().run(
                    #[inline(always)]
                    || {
                        for pixels in pixels.chunks_mut(ABREAST) {
                            for group in 0..groups {
                                for Segment { channels: own, at } in &segments {
                                    let places = [group * channels + own.start, group * len + at];
                                    round(
                                        dots,
                                        (&factors[own.clone()], room),
                                        bytemuck::cast_slice_mut(rotated),
                                        places,
                                        pixels,
                                    );
                                }
                            }
                        }
                    },
                );
            },
        );
        Self { segments, len, steps }
    }

    pub fn steps(&self) -> &[Step] {
        bytemuck::cast_slice(&self.steps)
    }
}

#[inline(always)]
fn magnitude<I: Isa>(isa: I, x: I::Float) -> I::Float {
    isa.reinterpret(isa.and(isa.bits(x), isa.splat_int(u32::MAX >> 1)))
}

/// The largest value, or with 16-bit sums the largest of any two that are multiplied together and their sum. Then the greatest square of a half.
#[inline(always)]
fn sizes<D: Dots>(dots: D, steps: &[[f32; STEP]]) -> [f32; 2] {
    let isa = dots.isa();
    let [mut peak, mut square, mut sum] = [isa.splat(0.0); 3];
    for step in steps {
        let [low, high] = [isa.load(&step.as_chunks().0[0]), isa.load(&step.as_chunks().0[1])];
        // The sum carries any NaN.
        sum = isa.mul_add(isa.add(low, high), isa.splat(0.0), sum);
        peak = isa.max(peak, isa.max(magnitude(isa, low), magnitude(isa, high)));
        if D::NARROW_SUMS {
            let [first, second] =
                [isa.add(low, isa.swapped(low, 1)), isa.add(high, isa.swapped(high, 1))];
            peak = isa.max(peak, isa.max(magnitude(isa, first), magnitude(isa, second)));
            let squares = isa.mul_add(low, low, isa.mul(high, high));
            let squares = isa.add(squares, isa.swapped(squares, 8));
            let squares = isa.add(squares, isa.swapped(squares, 4));
            square = isa.max(square, isa.add(squares, isa.swapped(squares, 1)));
        }
    }
    let square = isa.store(square);
    [isa.peak(&bytemuck::cast([isa.store(peak), isa.store(sum)])), square[0].max(square[2])]
}

/// Each segment's scale and its inverse. `room` is the greatest length that a half may be rounded from.
#[inline(always)]
fn scales(peaks: &Lanes, squares: &Lanes, room: f32) -> [Lanes; 2] {
    let (mut scales, mut inverses) = ([0.0; LANES], [0.0; LANES]);
    for lane in 0..LANES {
        let (peak, length) = (peaks[lane], squares[lane].sqrt());
        // Squares overflow and vanish sooner than their values.
        let needed = if (peak > 1e-15) & (peak < 1e15) {
            length * room.recip()
        } else {
            peak * (4.0 / room)
        };
        let scale = (peak * (1.0 / 127.0)).max(needed);
        let scale = if peak < 1e-35 { 0.0 } else { scale };
        scales[lane] = if peak <= f32::MAX { scale } else { f32::NAN };
        inverses[lane] = if scales[lane] > 0.0 { scale.recip() } else { 0.0 };
    }
    [scales, inverses]
}

/// Rounds the segment that starts at the channel `first` of some pixels, into their steps from `at` on.
#[inline(always)]
fn round<D: Dots>(
    dots: D,
    (factors, room): (&[f32], f32),
    rotated: &mut [[f32; STEP]],
    [first, at]: [usize; 2],
    pixels: &mut [(&[f32], &mut [Step])],
) {
    let (isa, steps) = (dots.isa(), factors.len().div_ceil(STEP));
    let (mut peaks, mut squares) = ([0.0; LANES], [0.0; LANES]);
    for ((values, _), rotated) in pixels.iter().zip(rotated.chunks_exact_mut(steps)) {
        if !factors.len().is_multiple_of(STEP) {
            rotated[steps - 1] = [0.0; STEP];
        }
        rotate(isa, &values[first..][..factors.len()], factors, rotated.as_flattened_mut());
    }
    for (lane, rotated) in (0..pixels.len().min(LANES)).zip(rotated.chunks_exact(steps)) {
        [peaks[lane], squares[lane]] = sizes(dots, rotated);
    }
    let [scales, inverses] = scales(&peaks, &squares, room);
    let each = pixels.iter_mut().zip(rotated.chunks_exact_mut(steps));
    for (((_, out), rotated), (&scale, &inverse)) in each.zip(scales.iter().zip(&inverses)) {
        if scale.is_nan() {
            rotated.fill([0.0; STEP]);
        }
        let (out, mut total) = (&mut out[at..][..steps], 0);
        for (values, out) in rotated.iter().zip(&mut *out) {
            let (bytes, mut term) = (isa.round_to_bytes(values, inverse), 0);
            if D::NARROW_SUMS || D::WIDE_BIAS > 0 {
                let [[a, b], [c, d]] = isa.pair_sums(&bytes);
                total += i32::from(a + b + c + d);
                term = bytemuck::cast([(a + c).wrapping_mul(-128), (b + d).wrapping_mul(-128)]);
            }
            *out = Step { scale, term, quads: bytemuck::cast(bytes) };
        }
        if !D::NARROW_SUMS {
            out[0].term = (-128 * total) as u32;
        }
    }
}
