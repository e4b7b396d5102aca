//! The scales of a few vectors of one line, in the form that costs the least to apply.

use core::ops::Range;

use super::Reader;
use crate::cpu::isa::Isa;
use crate::format::scheme::{Axis, Place};
use crate::format::{LANES, Lanes};

/// The most vectors at once.
pub const BATCH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    /// One scale for each two vectors: the usual block of 32.
    Pairs,
    /// One for each vector.
    Vectors,
    /// One for each lane.
    Lanes,
}

impl Sharing {
    /// Whether no span along this axis has [`Sharing::Lanes`].
    pub fn holds_for_vectors(lanes: &Axis) -> bool {
        lanes.blocks() == 1 || (lanes.scale_stride == 1 && lanes.block.is_multiple_of(LANES))
    }
}

pub struct LineScales<'a> {
    reader: &'a Reader<'a>,
    lanes: &'a Axis,
    span: Range<usize>,
    first_block: usize,
    blocks: usize,
    pub sharing: Sharing,
    shared: [f32; BATCH],
    per_lane: Vec<Lanes>,
}

impl<'a> LineScales<'a> {
    /// `span` starts at a whole vector.
    #[inline(always)]
    pub fn new(reader: &'a Reader<'a>, lanes: &'a Axis, span: Range<usize>) -> Self {
        let first_block = span.start / lanes.block;
        let blocks = (span.end - 1) / lanes.block + 1 - first_block;
        let sharing = match lanes.block {
            32 if lanes.scale_stride == 1 && span.start.is_multiple_of(32) => Sharing::Pairs,
            _ if blocks == 1 || Sharing::holds_for_vectors(lanes) => Sharing::Vectors,
            _ => Sharing::Lanes,
        };
        let per_lane = vec![
            [0.0; LANES];
            if sharing == Sharing::Lanes { span.len().div_ceil(LANES) } else { 0 }
        ];
        Self { reader, lanes, span, first_block, blocks, sharing, shared: [0.0; BATCH], per_lane }
    }

    /// Reads the scales of the line at `start`, and prefetches those `ahead` scales further on.
    #[inline(always)]
    pub fn read<I: Isa>(&mut self, isa: I, start: Place, ahead: usize) {
        let (reader, lanes) = (self.reader, self.lanes);
        let first = start.scale + self.first_block * lanes.scale_stride;
        let size = reader.scale_bytes;
        isa.prefetch_all(&reader.scales[first * size..][..self.blocks * size], ahead * size);
        match self.sharing {
            Sharing::Lanes => reader.line_scales(
                start,
                lanes,
                self.span.start,
                &mut self.per_lane.as_flattened_mut()[..self.span.len()],
            ),
            _ => reader.scale_run(first, &mut self.shared[..self.blocks]),
        }
        if self.sharing == Sharing::Vectors && lanes.block != LANES {
            // Spread from the back, so that no block's scale is overwritten before it is used.
            let mut end = self.span.len().div_ceil(LANES);
            for block in (0..self.blocks).rev() {
                let first = ((self.first_block + block) * lanes.block)
                    .saturating_sub(self.span.start)
                    / LANES;
                let scale = self.shared[block];
                self.shared[first..end].fill(scale);
                end = first;
            }
        }
    }

    /// The scales of a vector. `sharing` is `self.sharing`, which a caller may know as a constant.
    #[inline(always)]
    pub fn of<I: Isa>(&self, isa: I, sharing: Sharing, vector: usize) -> I::Float {
        match sharing {
            Sharing::Pairs | Sharing::Vectors => self.of_vector(isa, sharing, vector),
            Sharing::Lanes => isa.load(&self.per_lane[vector]),
        }
    }

    /// The same without a branch, unless lanes have scales of their own.
    #[inline(always)]
    pub fn of_vector<I: Isa>(&self, isa: I, sharing: Sharing, vector: usize) -> I::Float {
        isa.splat(self.shared[(vector >> u8::from(sharing == Sharing::Pairs)) % BATCH])
    }
}
