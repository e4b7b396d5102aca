//! An operand of a layout op, with the positions that the op takes and where they go.

use core::ops::Range;
use std::sync::Arc;

use burn::backend::tensor::IntTensor;
use burn::backend::{IntDType, TensorMetadata};
use burn_quant_kernels::format::SchemeLayout;
use burn_quant_kernels::format::scheme::{Axis, Picks, Transfer};

use super::{PackedBackend, PackedTensor};

#[derive(Clone)]
pub struct Source<B: PackedBackend> {
    pub tensor: PackedTensor<B>,
    pub picks: Vec<Picks>,
    /// Where it starts in the result, along each axis.
    pub at: Vec<usize>,
    /// The positions for picks that are listed.
    pub list: Option<IntTensor<B>>,
    /// The same on the host, if they have been read.
    pub known_list: Option<Arc<[usize]>>,
    /// Whether its scales mean the same in the result, which they do under the same global scale.
    pub keeps_scales: bool,
}

impl<B: PackedBackend> Source<B> {
    /// All of a tensor, in order.
    pub fn of(tensor: &PackedTensor<B>) -> Self {
        let picks = Vec::from_iter(tensor.layout().dims().into_iter().map(Picks::in_order));
        let at = vec![0; picks.len()];
        Self { tensor: tensor.clone(), picks, at, list: None, known_list: None, keeps_scales: true }
    }

    pub fn dims(&self) -> Vec<usize> {
        self.picks.iter().map(|picks| picks.len).collect()
    }

    fn picks_keep(&self, axis: usize, block: usize) -> bool {
        let list = self.known_list.as_deref();
        self.picks[axis].keep_blocks(&self.tensor.layout().axes[axis], block, list)
    }

    /// Whether each block of `to` that it reaches has all its values from one of its own blocks.
    pub fn keeps_blocks(&self, to: &SchemeLayout) -> bool {
        let keeps = |(axis, &Axis { len, block, .. }): (usize, &Axis)| {
            let is_edge = |position: usize| position.is_multiple_of(block) || position == len;
            let (start, end) = (self.at[axis], self.at[axis] + self.picks[axis].len);
            is_edge(start) && is_edge(end) && self.picks_keep(axis, block)
        };
        self.keeps_scales && to.axes.iter().enumerate().all(keeps)
    }

    /// What it puts in a region of the result, counted from that region's start.
    pub fn within(&self, region: &[Range<usize>]) -> Option<Self> {
        let overlap = |((range, &at), picks): ((&Range<usize>, &usize), &Picks)| {
            let (start, end) = (range.start.max(at), range.end.min(at + picks.len));
            (start < end).then(|| (picks.part(start - at..end - at), start - range.start))
        };
        let parts = region.iter().zip(&self.at).zip(&self.picks).map(overlap);
        let (picks, at) = parts.collect::<Option<_>>()?;
        Some(Self { picks, at, ..self.clone() })
    }

    /// Its picks on their own, with every value kept. Blocks that would break are cut into
    /// single values, so the result's scheme does not describe it, and it can only be decoded.
    pub fn picked(&self) -> PackedTensor<B> {
        let (from, dims) = (self.tensor.layout(), self.dims());
        let block = |(index, axis): (usize, &Axis)| match axis.blocks() {
            1 => dims[index],
            _ if self.picks_keep(index, axis.block) => axis.block,
            _ => 1,
        };
        let blocks = Vec::from_iter(from.axes.iter().enumerate().map(block));
        let alone = Self { at: vec![0; dims.len()], ..self.clone() };
        Self::join([alone], SchemeLayout::with_blocks(&from.scheme, &dims, Some(&blocks)))
    }

    /// Copies the codes and scales of one or more sources that together fill `to`.
    pub fn join(sources: impl IntoIterator<Item = Self>, to: SchemeLayout) -> PackedTensor<B> {
        let mut out = None;
        for Self { tensor, picks, at, list, .. } in sources {
            // Flex's `int_zeros` allocates twice.
            let zeros =
                || B::int_full([to.words()].into(), 0.into(), &tensor.device(), IntDType::U32);
            let list = list.unwrap_or_else(|| tensor.words());
            let transfer = Transfer { from: tensor.layout().clone(), picks, to: to.clone(), at };
            out =
                Some(B::packed_transfer(out.unwrap_or_else(zeros), tensor.words(), list, transfer));
        }
        PackedTensor::new(out.expect("there is a source"), to)
    }
}
