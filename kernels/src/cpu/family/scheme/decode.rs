//! Decodes any view of a buffer.

use super::TASK;
use super::codes::Codes;
use crate::cpu::threads::map_jobs;
use crate::format::SchemeLayout;
use crate::format::scheme::{Axis, Place, SchemeSpec};

/// The values whose codes and scales are read at a time.
const STRETCH: usize = 256;

pub struct Reader<'a> {
    layout: &'a SchemeLayout,
    pub(super) spec: SchemeSpec,
    pub(super) codes: &'a [u8],
    pub(super) scales: &'a [u8],
    pub(super) scale_bytes: usize,
    pub global: f32,
}

impl<'a> Reader<'a> {
    pub fn new(layout: &'a SchemeLayout, bytes: &'a [u8]) -> Self {
        let (codes, scales) = bytes[..layout.global_at()].split_at(layout.scales_at());
        let global = bytemuck::pod_read_unaligned(&bytes[layout.global_at()..][..4]);
        let spec = layout.spec();
        Self { layout, spec, codes, scales, scale_bytes: spec.scale_bytes(), global }
    }

    #[inline]
    fn stored_scale(&self, index: usize) -> f32 {
        let mut scale = [0.0];
        self.spec.read_scales(&self.scales[index * self.scale_bytes..], &mut scale);
        scale[0]
    }

    /// The whole scales from index `first` on.
    #[inline(always)]
    pub(super) fn scale_run(&self, first: usize, out: &mut [f32]) {
        self.spec.read_scales(&self.scales[first * self.scale_bytes..], out);
        if self.spec.two_level {
            out.iter_mut().for_each(|scale| *scale *= self.global);
        }
    }

    /// The whole scale of each position of `axis` from `first` on.
    #[inline(always)]
    pub(super) fn line_scales(&self, start: Place, axis: &Axis, first: usize, mut out: &mut [f32]) {
        if (axis.block, axis.scale_stride) == (1, 1) {
            return self.scale_run(start.scale + first, out);
        }
        let (mut index, mut left) =
            (start.along(axis, first).scale, axis.block - first % axis.block);
        while let Some(block @ [_, ..]) = out.split_off_mut(..left.min(out.len())) {
            block.fill(self.global * self.stored_scale(index));
            (index, left) = (index + axis.scale_stride, axis.block);
        }
    }

    /// The values of `axis` from position `first` on.
    #[inline]
    pub(super) fn line(&self, start: Place, axis: &Axis, first: usize, out: &mut [f32]) {
        let (levels, mut stretch) = (self.spec.levels(), [0; STRETCH]);
        let packed = Codes { packed: self.codes, bits: self.spec.bits() };
        for (first, out) in (first..).step_by(STRETCH).zip(out.chunks_mut(STRETCH)) {
            let (codes, code) = (&mut stretch[..out.len()], start.code + first * axis.code_stride);
            match axis.code_stride {
                1 => packed.read(code, codes),
                stride => {
                    (0..).zip(&mut *codes).for_each(|(k, out)| *out = packed.get(code + k * stride))
                }
            }
            self.line_scales(start, axis, first, out);
            out.iter_mut().zip(codes).for_each(|(out, code)| *out *= levels[usize::from(*code)]);
        }
    }

    /// Calls `read` on each line of the whole view, or of the given positions of its first axis.
    fn fill(
        &self,
        rows: Option<&[usize]>,
        out: &mut [f32],
        read: impl Fn(&Self, Place, &Axis, usize, &mut [f32]) + Sync,
    ) {
        let axes = &self.layout.axes[usize::from(rows.is_some())..];
        let (last, leading) = axes.split_last().unwrap_or((&Axis::UNIT, &[]));
        let lines_per_row: usize = leading.iter().map(|axis| axis.len).product();
        map_jobs(out.chunks_mut(TASK), |task, mut out| {
            let (mut line, mut first) = (task * TASK / last.len, task * TASK % last.len);
            while !out.is_empty() {
                let origin = self.layout.origin;
                let row = rows.map_or(origin, |rows| {
                    origin.along(&self.layout.axes[0], rows[line / lines_per_row])
                });
                let (part, rest) = out.split_at_mut(out.len().min(last.len - first));
                read(self, row.across(leading, line), last, first, part);
                (line, first, out) = (line + 1, 0, rest);
            }
        });
    }

    pub fn values(&self, rows: Option<&[usize]>, out: &mut [f32]) {
        self.fill(rows, out, Self::line);
    }

    /// The whole scale of each value.
    pub fn value_scales(&self, rows: Option<&[usize]>, out: &mut [f32]) {
        self.fill(rows, out, Self::line_scales);
    }
}
