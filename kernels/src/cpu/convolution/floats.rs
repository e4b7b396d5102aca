//! Convolutions in float. A window is a few runs of a padded image, which the product reads in place.

use super::{Convolution, Windows};
use crate::cpu::buffers::Buffer;
use crate::cpu::dense::{BAND, Block, Columns, Program, Run, Target};
use crate::cpu::isa::AnyIsa;
use crate::cpu::threads::{for_each_item, for_each_patch, threads_for};
use crate::format::LANES;

/// The windows and the outputs of a patch.
const PATCH: [usize; 2] = [8 * BAND, 4 * LANES];

/// The weights of filters that are multiplied all at once.
const SMALL: usize = 4 * 1024;

/// Filters, laid out for the product.
pub struct FloatFilters {
    /// Small groups are joined until their outputs fill whole vectors. A filter has zeros for the others' channels.
    parts: Vec<Columns>,
    /// Those of each part but the last.
    outputs: usize,
    channels: usize,
}

impl FloatFilters {
    /// From `[outputs, a group's channels, taps]`.
    pub fn new(values: &[f32], [outputs, channels, taps]: [usize; 3], groups: usize) -> Self {
        let own = outputs / groups;
        let joined = (LANES >> own.trailing_zeros().min(LANES.ilog2())).min(groups);
        let part = |filters: &[f32]| {
            let count = filters.len() / (channels * taps);
            let span = count / own * channels;
            let mut columns = Columns::zeros(span * taps, count);
            let mut all = Vec::from_iter(
                (0..).step_by(LANES).zip(columns.vectors.chunks_exact_mut(span * taps)),
            );
            for_each_item(
                &mut all,
                threads_for(8 * filters.len()),
                || (),
                |(), (first, column)| {
                    // A few channels at a time, so that the lines that they go to stay in the cache.
                    for start in (0..channels).step_by(LANES) {
                        let filters =
                            filters[*first * channels * taps..].chunks_exact(channels * taps);
                        for (lane, filter) in filters.take(LANES).enumerate() {
                            let own = (*first + lane) / own * channels + start;
                            for (channel, values) in
                                (own..).zip(filter[start * taps..].chunks_exact(taps).take(LANES))
                            {
                                for (tap, &value) in values.iter().enumerate() {
                                    column[tap * span + channel].0[lane] = value;
                                }
                            }
                        }
                    }
                },
            );
            columns
        };
        let parts = values.chunks(joined * own * channels * taps).map(part).collect();
        Self { parts, outputs: joined * own, channels: joined * channels }
    }

    pub fn convolve(
        &self,
        isa: AnyIsa,
        Convolution { input, windows, steps, .. }: &Convolution<'_>,
        out: &mut [f32],
    ) {
        let (channels, outputs) = (input.len() / windows.pixels(), out.len() / windows.count());
        let padded = (!windows.needs_no_padding()).then(|| padded(input, windows));
        let (input, (prefix, program)) =
            (padded.as_deref().unwrap_or(input), Program::with_prefix(steps, outputs));
        let runs_of = |part: &Columns| {
            let len = part.depth / windows.taps.len();
            Run::join(windows.taps.iter().map(|tap| Run { at: tap * channels, len }))
        };
        let runs = Vec::from_iter(self.parts.iter().map(runs_of));
        // No patch crosses from one part to the next.
        let fits = |width: &usize| self.parts.len() == 1 || self.outputs.is_multiple_of(*width);
        let width = match [PATCH[1], 2 * LANES].into_iter().find(fits) {
            // Whole pixels are one run of memory, and small filters stay in the cache.
            _ if self.parts.len() == 1 && outputs * self.parts[0].depth <= SMALL => outputs,
            width => width.unwrap_or(LANES),
        };
        let threads = threads_for(out.len().saturating_mul(self.parts[0].depth));
        for_each_patch(
            out,
            outputs,
            [PATCH[0].min((PATCH[0] * PATCH[1] / width).max(1).next_multiple_of(BAND)), width],
            threads,
            Vec::new,
            |sums, mut patch| {
                let (part, first) =
                    (patch.cols().start / self.outputs, patch.cols().start % self.outputs / LANES);
                let (starts, vectors) =
                    (windows.starts(patch.rows(), channels), patch.cols().len().div_ceil(LANES));
                let rows = (&input[part * self.channels..], &starts[..], &runs[part][..]);
                let (own, mut block) =
                    (&prefix.vectors[patch.cols().start / LANES..], Block::of(&mut patch));
                let target = Target { rows: &mut block.rows, vectors: own, bounds: prefix.bounds };
                self.parts[part].multiply_into(
                    isa,
                    rows,
                    first..first + vectors,
                    sums,
                    Some(target),
                );
                program.apply(isa, &mut block);
            },
        );
    }
}

fn padded(input: &[f32], windows: &Windows) -> Buffer {
    let channels = input.len() / windows.pixels();
    let mut padded = Buffer::new(windows.padded_pixels() * channels);
    let (len, part) = (padded.len(), (8 * 1024usize).next_multiple_of(channels));
    for_each_patch(
        &mut padded,
        len,
        [1, part],
        threads_for(2 * len),
        || (),
        |(), mut patch| {
            let pixels = patch.cols().start / channels..patch.cols().end / channels;
            let (mut sources, mut rest) = (windows.sources(pixels).peekable(), patch.row_mut(0));
            // A picture has three channels, which are too few for a copy of their own.
            while let Some(first) = sources.next() {
                let mut count = 1;
                while sources.next_if_eq(&first.map(|first| first + count)).is_some() {
                    count += 1;
                }
                let out = rest.split_off_mut(..count * channels).expect("they are in the patch");
                match first {
                    Some(first) => out.copy_from_slice(&input[first * channels..][..out.len()]),
                    None => out.fill(0.0),
                }
            }
        },
    );
    padded
}
