//! Rotates pixels and rounds them to bytes.
//!
//! A pixel becomes a *record* of pairs of words. Each segment of its channels has a pair with its
//! scale and the term that takes out the levels' offset, and then a pair for each eight bytes.

use core::ops::Range;

use super::rotation::rotate;
use crate::cpu::buffers::Buffer;
use crate::cpu::convolution::Convolution;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::rotated::blocks;
use crate::format::{LANES, STEP};

pub type Pair = [u32; 2];

/// The channels in a pair.
pub const PAIR: usize = 8;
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
    /// The pairs in a record.
    pub len: usize,
    /// A record for each group of each pixel of the padded images.
    pairs: Buffer,
}

impl Records {
    pub fn new<D: Dots>(
        dots: D,
        factors: &[f32],
        &Convolution { input, windows, groups, .. }: &Convolution<'_>,
    ) -> Self {
        let (mut segments, channels) = (Vec::<Segment>::new(), factors.len());
        for block in blocks(channels) {
            let most = LONGEST_SEGMENT.min(BLOCKS_IN_SEGMENT * block.len());
            match segments.last_mut() {
                Some(last)
                    if block.end - last.channels.start <= most
                        || !block.start.is_multiple_of(PAIR) =>
                {
                    last.channels.end = block.end;
                }
                _ => segments.push(Segment { channels: block, at: 0 }),
            }
        }
        let mut len = 0;
        for segment in &mut segments {
            segment.at = len;
            len += 1 + segment.channels.len().next_multiple_of(STEP) / PAIR;
        }
        let mut pairs = Buffer::new(2 * len * groups * windows.padded_pixels());
        let (all, pixel) = (bytemuck::cast_slice_mut::<_, Pair>(&mut pairs), groups * len);
        let (count, threads) = (all.len(), threads_for(16 * input.len()));
        let scratch = || [0.0; LONGEST_SEGMENT];
        for_each_patch(
            all,
            count,
            [1, 512usize.next_multiple_of(pixel)],
            threads,
            scratch,
            |rotated, mut patch| {
                let sources = windows.sources(patch.cols().start / pixel..patch.cols().end / pixel);
                dots.isa().run(
                    #[inline(always)]
                    || {
                        for (records, source) in
                            patch.row_mut(0).chunks_exact_mut(pixel).zip(sources)
                        {
                            let Some(source) = source else {
                                records.fill([0; 2]);
                                continue;
                            };
                            for group in 0..groups {
                                let values =
                                    &input[(source * groups + group) * channels..][..channels];
                                for Segment { channels, at } in &segments {
                                    let (values, factors) =
                                        (&values[channels.clone()], &factors[channels.clone()]);
                                    round(
                                        dots,
                                        (values, factors),
                                        rotated,
                                        &mut records[group * len + at..],
                                    );
                                }
                            }
                        }
                    },
                );
            },
        );
        Self { segments, len, pairs }
    }

    pub fn pairs(&self) -> &[Pair] {
        bytemuck::cast_slice(&self.pairs)
    }
}

/// Without a dot product of its own, a set adds four products in 16 bits. Its scale leaves room for that.
#[inline(always)]
fn round<D: Dots>(
    dots: D,
    (values, factors): (&[f32], &[f32]),
    rotated: &mut [f32; LONGEST_SEGMENT],
    out: &mut [Pair],
) {
    let (isa, steps) = (dots.isa(), values.len().div_ceil(STEP));
    if !values.len().is_multiple_of(STEP) {
        rotated.as_chunks_mut::<STEP>().0[steps - 1] = [0.0; STEP];
    }
    rotate(isa, values, factors, rotated);
    let (mut peak, mut sum) = (isa.splat(0.0), isa.splat(0.0));
    for vector in &rotated.as_chunks::<LANES>().0[..values.len().div_ceil(LANES)] {
        let size = match D::NARROW_SUMS {
            true => isa.quartet_sizes(isa.load(vector)),
            false => {
                isa.reinterpret(isa.and(isa.bits(isa.load(vector)), isa.splat_int(u32::MAX >> 1)))
            }
        };
        // The sum carries any NaN.
        (peak, sum) = (isa.max(peak, size), isa.mul_add(size, isa.splat(0.0), sum));
    }
    let peak = isa.peak(&bytemuck::cast([isa.store(peak), isa.store(sum)]));
    // Four values that add up to 126 round to at most 128.
    let level = if D::NARROW_SUMS { 2.0 * 126.0 } else { 127.0 };
    let (scale, inverse) = match peak {
        ..1e-35 => (0.0, 0.0),
        ..=f32::MAX => (peak * (1.0 / level), level / peak),
        _ => {
            rotated.fill(0.0);
            (f32::NAN, 0.0)
        }
    };
    let (header, rest) = out.split_first_mut().expect("a segment has a header");
    let mut total = 0;
    for (values, out) in
        rotated.as_chunks::<STEP>().0[..steps].iter().zip(rest.as_chunks_mut::<4>().0)
    {
        let bytes = isa.round_to_bytes(values, inverse);
        if D::NARROW_SUMS || D::WIDE_BIAS > 0 {
            let [[a, b], [c, d]] = isa.pair_sums(&bytes);
            total += i32::from(a + b + c + d);
        }
        *out = bytemuck::cast(bytes);
    }
    *header = [scale.to_bits(), (-128 * total) as u32];
}
