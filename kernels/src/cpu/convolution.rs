//! Convolutions as products with a packed matrix.
//!
//! ```text
//! for each run of output positions, on any thread:
//!     gather each position's window of the input into a row
//!     multiply the rows by the filters
//!     write each output channel's run
//! ```
//!
//! A transposed convolution is the same backwards: it multiplies each input position's channels, and
//! adds the row that results to that position's window of the output.

use super::threads::{for_each_patch, threads_for};

/// The positions in a run, which keeps its rows in the level 2 cache.
const RUN: usize = 96;

/// Windows that slide over an image with any number of axes, its padding included.
pub struct Windows {
    /// Where each window starts in a channel.
    starts: Vec<usize>,
    /// Where each of a window's values lies beyond its start.
    taps: Vec<usize>,
    /// The values in a channel.
    plane: usize,
}

impl Windows {
    /// `counts` windows of `kernel` values along each axis of `image`.
    pub fn new(
        image: &[usize],
        counts: &[usize],
        stride: &[usize],
        kernel: &[usize],
        dilation: &[usize],
    ) -> Self {
        let places = |counts: &[usize], steps: &[usize]| {
            let axes = image.iter().zip(counts).zip(steps);
            axes.fold(vec![0], |outer, ((len, &count), step)| {
                let along = |start: usize| (0..count).map(move |index| start * len + index * step);
                outer.into_iter().flat_map(along).collect()
            })
        };
        let plane = image.iter().product();
        Self { starts: places(counts, stride), taps: places(kernel, dilation), plane }
    }

    /// Where the values of a window over several channels lie beyond its start.
    fn taps_over(&self, channels: usize) -> Vec<usize> {
        let channel = |index| self.taps.iter().map(move |tap| index * self.plane + tap);
        (0..channels).flat_map(channel).collect()
    }

    /// Every window of images with so many channels, each as a row.
    pub fn rows(&self, images: &[f32], channels: usize) -> Vec<f32> {
        let (taps, mut rows) = (self.taps_over(channels), Vec::new());
        for image in images.chunks(channels * self.plane) {
            for start in &self.starts {
                rows.extend(taps.iter().map(|tap| image[start + tap]));
            }
        }
        rows
    }
}

/// A product: the index of a group of channels, and its input rows. The rows that it gives may
/// start with other outputs.
pub type Multiply<'a> = &'a (dyn Fn(usize, &[f32]) -> Vec<f32> + Sync);

/// Turns `[batch, groups, inputs, image]` into `[batch, groups, outputs, windows]`.
pub fn convolve(
    input: &[f32],
    [groups, inputs, outputs]: [usize; 3],
    windows: &Windows,
    multiply: Multiply<'_>,
    out: &mut [f32],
) {
    let (taps, positions) = (windows.taps_over(inputs), windows.starts.len());
    let run = positions.div_ceil(positions.div_ceil(RUN)).next_multiple_of(8);
    let runs = out.len() / (outputs * positions) * positions.div_ceil(run);
    // With few runs the threads do better to share each product.
    let threads = Some(threads_for(out.len().saturating_mul(taps.len())))
        .filter(|threads| runs >= 2 * threads)
        .unwrap_or(1);
    let scratch = || vec![0.0; run * taps.len()];
    for_each_patch(out, positions, [outputs, run], threads, scratch, |rows, mut patch| {
        let (image, starts) = (patch.rows().start / outputs, &windows.starts[patch.cols()]);
        let rows = &mut rows[..starts.len() * taps.len()];
        for (row, start) in rows.chunks_exact_mut(taps.len()).zip(starts) {
            let window = &input[image * inputs * windows.plane + start..];
            row.iter_mut().zip(&taps).for_each(|(value, &tap)| *value = window[tap]);
        }
        let sums = multiply(image % groups, rows);
        let width = sums.len() / starts.len();
        for (output, row) in (width - outputs..).zip(patch.rows()) {
            let column = sums.chunks_exact(width).map(|sums| sums[output]);
            patch.row_mut(row).iter_mut().zip(column).for_each(|(out, sum)| *out = sum);
        }
    });
}

/// Adds what `[batch, inputs, windows]` turns into to `[batch, outputs, image]`.
pub fn convolve_transposed(
    input: &[f32],
    [inputs, outputs]: [usize; 2],
    windows: &Windows,
    multiply: Multiply<'_>,
    out: &mut [f32],
) {
    let Windows { starts, taps, plane } = windows;
    let (positions, width) = (starts.len(), outputs * taps.len());
    let run = positions.min(4 * RUN);
    let mut rows = vec![0.0; run * inputs];
    for (image, out) in input.chunks(inputs * positions).zip(out.chunks_mut(outputs * plane)) {
        for (first, starts) in (0..).step_by(run).zip(starts.chunks(run)) {
            let rows = &mut rows[..starts.len() * inputs];
            for (position, row) in (first..).zip(rows.chunks_exact_mut(inputs)) {
                let column = image.chunks_exact(positions).map(|channel| channel[position]);
                row.iter_mut().zip(column).for_each(|(out, value)| *out = value);
            }
            let sums = multiply(0, rows);
            let threads = threads_for(16 * sums.len());
            for_each_patch(
                out,
                *plane,
                [1, *plane],
                threads,
                || (),
                |(), mut patch| {
                    let output = patch.rows().start;
                    let out = patch.row_mut(output);
                    for (start, sums) in starts.iter().zip(sums.chunks_exact(width)) {
                        for (tap, sum) in taps.iter().zip(&sums[output * taps.len()..]) {
                            out[start + tap] += sum;
                        }
                    }
                },
            );
        }
    }
}
