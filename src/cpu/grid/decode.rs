//! Reads any view of a grid, one value at a time.

use rayon::prelude::*;

use super::TASK;
use crate::format::grid::{Axis, Place, locate_code};
use crate::format::scheme::Coding;
use crate::format::{Grid, Parts};

pub struct Reader<'a> {
    grid: &'a Grid,
    pub(super) coding: Coding,
    pub(super) codes: &'a [u8],
    pub(super) scales: &'a [u8],
    pub global: f32,
}

impl<'a> Reader<'a> {
    pub fn new(grid: &'a Grid, bytes: &'a [u8]) -> Self {
        let (codes, scales) = bytes[..grid.global_at()].split_at(grid.scales_at());
        let global = bytemuck::pod_read_unaligned(&bytes[grid.global_at()..][..4]);
        Self { grid, coding: grid.coding(), codes, scales, global }
    }

    #[inline]
    pub(super) fn code(&self, index: usize) -> u8 {
        let (byte, shift) = locate_code(index, self.coding.bits());
        self.coding.narrow((self.codes[byte] >> shift) as i8)
    }

    #[inline]
    fn stored_scale(&self, index: usize) -> f32 {
        let mut scale = [0.0];
        self.coding.read_scales(&self.scales[index * self.coding.scale_bytes()..], &mut scale);
        scale[0]
    }

    /// The whole scales from index `first` on.
    #[inline(always)]
    pub(super) fn scale_run(&self, first: usize, out: &mut [f32]) {
        self.coding.read_scales(&self.scales[first * self.coding.scale_bytes()..], out);
        if self.coding.two_level {
            out.iter_mut().for_each(|scale| *scale *= self.global);
        }
    }

    /// The whole scale of each position of `axis` from `first` on.
    #[inline(always)]
    pub(super) fn line_scales(&self, start: Place, axis: &Axis, first: usize, out: &mut [f32]) {
        match (axis.block, axis.scale_stride) {
            (1, 1) => self.scale_run(start.scale + first, out),
            _ => self.line(start, axis, first, out, |scale, _| scale),
        }
    }

    /// Writes `item(scale, code)` for the positions of `axis` from `first` on.
    #[inline]
    pub(super) fn line<T>(
        &self,
        start: Place,
        axis: &Axis,
        first: usize,
        mut out: &mut [T],
        item: impl Fn(f32, u8) -> T,
    ) {
        let mut position = first;
        while !out.is_empty() {
            let place = start.along(axis, position);
            let (block, rest) =
                out.split_at_mut(out.len().min(axis.block_end(position) - position));
            let scale = self.global * self.stored_scale(place.scale);
            for (index, out) in block.iter_mut().enumerate() {
                *out = item(scale, self.code(place.code + index * axis.code_stride));
            }
            (position, out) = (position + block.len(), rest);
        }
    }

    /// Writes `item(scale, code)` for the whole view, or for the given positions of its first axis.
    fn fill<T: Send>(
        &self,
        rows: Option<&[usize]>,
        out: &mut [T],
        item: impl Fn(f32, u8) -> T + Sync,
    ) {
        let axes = &self.grid.axes[usize::from(rows.is_some())..];
        let (last, leading) = axes.split_last().unwrap_or((&Axis::UNIT, &[]));
        let lines_per_row: usize = leading.iter().map(|axis| axis.len).product();
        out.par_chunks_mut(TASK).enumerate().for_each(|(task, mut out)| {
            let (mut line, mut first) = (task * TASK / last.len, task * TASK % last.len);
            while !out.is_empty() {
                let origin = self.grid.origin;
                let row = rows.map_or(origin, |rows| {
                    origin.along(&self.grid.axes[0], rows[line / lines_per_row])
                });
                let (part, rest) = out.split_at_mut(out.len().min(last.len - first));
                self.line(row.across(leading, line), last, first, part, &item);
                (line, first, out) = (line + 1, 0, rest);
            }
        });
    }

    pub fn values(&self, rows: Option<&[usize]>, out: &mut [f32]) {
        let levels = self.coding.levels();
        self.fill(rows, out, |scale, code| scale * levels[usize::from(code)]);
    }

    /// The whole scale of each value.
    pub fn value_scales(&self, rows: Option<&[usize]>, out: &mut [f32]) {
        self.fill(rows, out, |scale, _| scale);
    }

    pub fn parts(&self) -> Parts {
        let mut codes = vec![0; self.grid.dims().iter().product()];
        self.fill(None, &mut codes, |_, code| self.coding.widen(code));

        let per_block = |axis: &Axis| Axis { len: axis.blocks(), block: 1, ..*axis };
        let blocks: Vec<_> = self
            .grid
            .axes
            .iter()
            .map(per_block)
            .filter(|_| self.grid.scheme.block_size().is_some())
            .collect();
        let count = blocks.iter().map(|axis| axis.len).product();
        let scales = (0..count)
            .map(|index| self.stored_scale(self.grid.origin.across(&blocks, index).scale))
            .collect();
        Parts { codes, scales, global: self.global }
    }
}
