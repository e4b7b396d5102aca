//! Where the windows of a convolution lie, as tables that a kernel follows in place of copying them.

use core::ops::Range;

use crate::cpu::threads::{for_each_patch, threads_for};

/// How windows slide along one axis of an image.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    pub len: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// The padding before the first value.
    pub before: usize,
    /// The windows. Whatever they reach beyond the last value is padding.
    pub count: usize,
}

impl Axis {
    /// The value that a tap of a window lies on, unless that is padding.
    pub fn source(&self, window: usize, tap: usize) -> Option<usize> {
        (window * self.stride + tap * self.dilation)
            .checked_sub(self.before)
            .filter(|&at| at < self.len)
    }

    /// The window that has this tap on a value, if any does.
    pub fn window(&self, value: usize, tap: usize) -> Option<usize> {
        let start = (value + self.before).checked_sub(tap * self.dilation)?;
        Some(start / self.stride)
            .filter(|&window| window * self.stride == start && window < self.count)
    }
}

/// Windows over a batch of images. A *padded* image has every pixel that they reach.
pub struct Windows {
    batch: usize,
    /// The pixels of an image.
    plane: usize,
    /// For each pixel of a padded image, its index in the image, or a larger number.
    sources: Vec<usize>,
    /// Where each window starts in a padded image.
    starts: Vec<usize>,
    /// Where each tap lies beyond a window's start.
    pub taps: Vec<usize>,
}

impl Windows {
    /// Without axes, each image is one pixel and its own window, as a row is for a linear layer.
    pub fn new(batch: usize, axes: &[Axis]) -> Self {
        let mut all = Self { batch, plane: 1, sources: vec![0], starts: vec![0], taps: vec![0] };
        for axis in axes {
            // Windows of one tap need none of the values between them.
            let (step, stride) = if axis.kernel == 1 { (axis.stride, 1) } else { (1, axis.stride) };
            let len = (axis.count - 1) * stride + (axis.kernel - 1) * axis.dilation + 1;
            let nested = |outer: &[usize], count: usize, step: usize| {
                let along =
                    |&start: &usize| (0..count).map(move |index| start * len + index * step);
                outer.iter().flat_map(along).collect()
            };
            let own = Vec::from_iter(
                (0..len).map(|at| (at * step).checked_sub(axis.before).filter(|&at| at < axis.len)),
            );
            let mut sources = Vec::with_capacity(all.sources.len() * len);
            for outer in &all.sources {
                let first = outer.saturating_mul(axis.len);
                sources.extend(
                    own.iter().map(|own| own.map_or(usize::MAX, |own| first.saturating_add(own))),
                );
            }
            all = Self {
                batch,
                plane: all.plane * axis.len,
                sources,
                starts: nested(&all.starts, axis.count, stride),
                taps: nested(&all.taps, axis.kernel, axis.dilation),
            };
        }
        all
    }

    /// The windows of all images.
    pub fn count(&self) -> usize {
        self.batch * self.starts.len()
    }

    /// The pixels of all images.
    pub fn pixels(&self) -> usize {
        self.batch * self.plane
    }

    /// The pixels of all padded images.
    pub fn padded_pixels(&self) -> usize {
        self.batch * self.sources.len()
    }

    /// Whether the padded images are the images.
    pub fn needs_no_padding(&self) -> bool {
        self.sources.iter().copied().eq(0..self.plane)
    }

    /// For some pixels of the padded images, the pixel of the images that each is.
    #[inline]
    pub fn sources(&self, pixels: Range<usize>) -> impl Iterator<Item = Option<usize>> {
        walk(&self.sources, pixels)
            .map(|(image, own)| (own < self.plane).then(|| image * self.plane + own))
    }

    /// Where some windows start, if a pixel of the padded images takes `size`.
    pub fn starts(&self, windows: Range<usize>, size: usize) -> Vec<usize> {
        let (count, plane) = (self.starts.len(), self.sources.len());
        if count == 1 {
            return windows.map(|image| image * plane * size).collect();
        }
        let mut starts = Vec::with_capacity(windows.len());
        while starts.len() < windows.len() {
            let next = windows.start + starts.len();
            let (first, own) = (next / count * plane, &self.starts[next % count..]);
            starts.extend(own.iter().take(windows.end - next).map(|own| (first + own) * size));
        }
        starts
    }

    /// Copies some windows. Each group of each has a row, with a channel's taps side by side as in Burn's filters.
    pub fn gather(&self, input: &[f32], windows: Range<usize>, out: &mut [f32]) {
        let (channels, taps) = (input.len() / self.pixels(), self.taps.len());
        let (starts, threads) = (self.starts(windows, 1), threads_for(16 * out.len()));
        for_each_patch(
            out,
            channels * taps,
            [8, channels * taps],
            threads,
            || (),
            |(), mut patch| {
                for index in patch.rows() {
                    let (row, start) = (patch.row_mut(index), starts[index]);
                    for (tap, at) in self.taps.iter().enumerate() {
                        let places = row.chunks_exact_mut(taps).map(|channel| &mut channel[tap]);
                        match self.sources(start + at..start + at + 1).next().flatten() {
                            Some(pixel) => places
                                .zip(&input[pixel * channels..])
                                .for_each(|(out, &value)| *out = value),
                            None => places.for_each(|out| *out = 0.0),
                        }
                    }
                }
            },
        );
    }
}

/// Some entries of a table that repeats for each image, each with its image.
#[inline]
fn walk(table: &[usize], range: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
    let (mut image, mut index) = (range.start / table.len(), range.start % table.len());
    range.map(move |_| {
        if index == table.len() {
            (image, index) = (image + 1, 0);
        }
        index += 1;
        (image, table[index - 1])
    })
}
