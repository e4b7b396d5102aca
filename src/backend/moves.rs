//! Layout ops, for any backend.
//!
//! An op takes the first of three ways that can express it:
//!
//! 1. A view of the same buffer.
//! 2. A copy of codes and scales, where every new block comes from one old block.
//! 3. Regrouping, which decodes the values with their scales and packs them again, in pieces. A new
//!    block that turns out to have one scale keeps its codes, so this gives the same result as a copy.

use core::ops::Range;

use burn::backend::quantization::QuantScheme;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{FloatDType, Shape, Slice, TensorMetadata};
use burn_quant_kernels::format::SchemeLayout;
use burn_quant_kernels::format::scheme::{Axis, Picks, swap_order};

use super::pieces::{Piece, Region, Scaling, grain, is_large, layout_of, regions};
use super::source::Source;
use super::{PackedBackend, PackedTensor};
use crate::error::or_panic;
use crate::ops::{Part, read_positions};

impl<B: PackedBackend> PackedTensor<B> {
    /// Fills `layout` with sources that follow each other along `axis`.
    pub(super) fn arrange(
        sources: &[Source<B>],
        axis: usize,
        layout: SchemeLayout,
        scaling: impl FnOnce() -> Scaling<B>,
    ) -> Self {
        let (dims, device) = (layout.dims(), sources[0].tensor.device());
        let within = |region: &Region| {
            Vec::from_iter(sources.iter().filter_map(|source| source.within(region)))
        };
        let all = within(&dims.iter().map(|&len| 0..len).collect());
        if all.is_empty() {
            let nothing = |_| B::float_zeros(dims.clone().into(), &device, FloatDType::F32);
            return scaling().pack(layout, nothing);
        }
        let Some(broken) = all.iter().find(|source| !source.keeps_blocks(&layout)) else {
            return Source::join(all, layout);
        };
        // The blocks before the first that breaks can still be copied.
        let seams = [0, broken.picks[axis].len].map(|len| (axis, broken.at[axis] + len));
        let regions = regions(&dims, &grain(&layout), if all.len() > 1 { &seams } else { &[] });
        scaling().pack_regions(layout, &regions, |region, own| {
            let parts = within(region);
            if parts.iter().all(|part| part.keeps_blocks(own)) {
                return Piece::Packed(Source::join(parts, own.clone()));
            }
            let picked = Vec::from_iter(parts.iter().map(Source::picked));
            Piece::Floats(move |part| match &picked[..] {
                [only] => only.decode(part),
                all => B::float_cat(all.iter().map(|one| one.decode(part)).collect(), axis),
            })
        })
    }

    fn take(source: Source<B>, scheme: &QuantScheme) -> Self {
        let (layout, tensor) = (layout_of(scheme, &source.dims()), source.tensor.clone());
        Self::arrange(&[source], 0, layout, || Scaling::Kept(tensor.global()))
    }

    /// The same scheme, with the positions that `change` sets.
    fn with_picks(&self, change: impl FnOnce(&mut [Picks])) -> Self {
        let mut source = Source::of(self);
        change(&mut source.picks);
        Self::take(source, &self.scheme())
    }

    pub(super) fn permute(&self, order: &[usize]) -> Self {
        if let Some(layout) = self.layout().permuted(order) {
            return self.view(layout);
        }
        let mut view = self.layout().clone();
        view.axes = order.iter().map(|&axis| view.axes[axis]).collect();
        Self::take(Source::of(&self.view(view)), &self.layout().permuted_scheme(order).0)
    }

    pub(super) fn swap_dims(&self, a: usize, b: usize) -> Self {
        self.permute(&swap_order(self.rank(), a, b))
    }

    pub(super) fn slice(&self, slices: &[Slice]) -> Self {
        self.with_picks(|picks| {
            for (picks, slice) in picks.iter_mut().zip(slices) {
                let (range, step) = (slice.to_range(picks.len), slice.step);
                let first = if step < 0 { range.end.saturating_sub(1) } else { range.start };
                *picks =
                    Picks { len: range.len().div_ceil(step.unsigned_abs()), first, step, ..*picks };
            }
        })
    }

    pub(super) fn flip(&self, axes: &[usize]) -> Self {
        self.with_picks(|picks| {
            for &axis in axes {
                (picks[axis].first, picks[axis].step) = (picks[axis].len.saturating_sub(1), -1);
            }
        })
    }

    pub(super) fn repeat_dim(&self, dim: usize, times: usize) -> Self {
        self.with_picks(|picks| picks[dim].len *= times)
    }

    pub(super) fn expand(&self, dims: &[usize]) -> Self {
        let mut view = self.layout().clone();
        view.axes.splice(..0, vec![Axis::UNIT; dims.len() - self.rank()]);
        self.view(view).with_picks(|picks| {
            picks.iter_mut().zip(dims).for_each(|(picks, &len)| picks.len = len);
        })
    }

    pub(super) fn select(&self, dim: usize, indices: IntTensor<B>) -> Self {
        let (mut source, axis) = (Source::of(self), self.layout().axes[dim]);
        source.picks[dim] =
            Picks { listed: true, ..Picks::in_order(indices.shape().num_elements()) };
        let matters = axis.block > 1 && axis.blocks() > 1 && is_large(&source.dims());
        let known = or_panic(read_positions::<B>(&indices, axis.len), "select");
        let known_list = known.filter(|_| matters).map(Into::into);
        Self::take(Source { list: Some(indices), known_list, ..source }, &self.scheme())
    }

    pub(super) fn reshape(&self, shape: Shape) -> Self {
        let own = self.shape();
        assert_eq!(own.num_elements(), shape.num_elements(), "cannot reshape {own} to {shape}");
        if let Some(layout) = self.layout().reshaped(&shape) {
            return self.view(layout);
        }
        let layout = layout_of(&self.layout().reshaped_scheme(shape.num_dims()), &shape);
        // A piece must be one run of the flattened tensor, so no axis after a blocked one is cut.
        let mut grain = grain(&layout);
        let whole = grain.iter().position(|&len| len > 1).map_or(grain.len(), |axis| axis + 1);
        grain[whole..].copy_from_slice(&shape[whole..]);
        Scaling::Kept(self.global()).pack_regions(
            layout,
            &regions(&shape, &grain, &[]),
            |region, own| {
                let axes = region.iter().zip(shape.iter());
                let (start, shape) = (
                    axes.fold(0, |at, (range, len)| at * len + range.start),
                    Shape::from(own.dims()),
                );
                Piece::Floats(move |part| {
                    B::float_reshape(
                        self.run(start..start + shape.num_elements(), part),
                        shape.clone(),
                    )
                })
            },
        )
    }

    /// Decodes a run of the flattened tensor, from the smallest window that holds it.
    fn run(&self, run: Range<usize>, part: Part) -> FloatTensor<B> {
        let (mut region, mut start, mut inner) = (Vec::new(), 0, self.shape().num_elements());
        if run.len() == inner {
            return self.decode(part);
        }
        for axis in &self.layout().axes {
            inner /= axis.len;
            let (first, last) = ((run.start - start) / inner, (run.end - 1 - start) / inner);
            let is_within_a_block = last < axis.block_end(first);
            let from = if is_within_a_block { first } else { first / axis.block * axis.block };
            region.push(from..last + 1);
            start += from * inner;
            if first < last {
                break;
            }
        }
        let floats = self.window(&region).decode(part);
        let flat = B::float_reshape(floats.clone(), Shape::new([floats.shape().num_elements()]));
        B::float_slice(flat, &[Slice::from(run.start - start..run.end - start)])
    }

    pub(super) fn gather(&self, dim: usize, indices: &IntTensor<B>) -> Self {
        let (layout, len) = (layout_of(&self.scheme(), &indices.shape()), self.shape()[dim]);
        // A piece decodes all of the axis that it gathers along.
        let (mut dims, mut grain) = (layout.dims(), grain(&layout));
        let taken = dims[dim];
        dims[dim] = taken.max(len);
        grain[dim] = dims[dim];
        let mut regions = regions(&dims, &grain, &[]);
        regions.iter_mut().for_each(|region| region[dim] = 0..taken);
        if taken == 0 {
            regions = vec![layout.dims().into_iter().map(|len| 0..len).collect()];
        }
        Scaling::Kept(self.global()).pack_regions(layout, &regions, |region, _| {
            let slices = Vec::from_iter(region.iter().cloned().map(Slice::from));
            let (indices, mut source) = (B::int_slice(indices.clone(), &slices), region.clone());
            source[dim] = 0..len;
            let source = self.window(&source);
            Piece::Floats(move |part| B::float_gather(dim, source.decode(part), indices.clone()))
        })
    }

    pub(super) fn abs(&self) -> Self {
        let (lowest, highest) = self.scheme().value.range();
        // The lowest level of a full range has no positive twin, so even the global scale may grow.
        let scaling =
            if lowest == -highest { Scaling::Kept(self.global()) } else { Scaling::Tight };
        let layout = layout_of(&self.scheme(), &self.shape());
        let regions = regions(&layout.dims(), &grain(&layout), &[]);
        scaling.pack_regions(layout, &regions, |region, _| {
            let source = self.window(region);
            Piece::Floats(move |part| B::float_abs(source.decode(part)))
        })
    }

    /// The one value, as a vector, that `find` picks out of all of them flattened.
    pub(super) fn pick(&self, find: impl FnOnce(FloatTensor<B>) -> IntTensor<B>) -> Self {
        let flatten = |floats| B::float_reshape(floats, Shape::new([self.shape().num_elements()]));
        let index = find(flatten(self.values()));
        let picked = |part: Part| B::float_gather(0, flatten(self.decode(part)), index.clone());
        Scaling::Kept(self.global())
            .pack(layout_of(&self.layout().reshaped_scheme(1), &[1]), picked)
    }
}
