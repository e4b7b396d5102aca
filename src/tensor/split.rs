//! Cuts a packed matrix among the members of a device, and joins it again. Every value stays as it is.

use core::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use burn::backend::ops::QTensorOps;
use burn::backend::{Backend, Dispatch, DispatchTensor, Slice};
use burn::tensor::{Device, Int, Tensor};
use burn_quant_kernels::cpu::{AnyIsa, Measures};
use burn_quant_kernels::format::rotated::LevelsLayout;
use burn_quant_kernels::format::{LANES, Layout};

use super::rows::{join, join_separate_rows, on_host};
use super::{QTensor, with_autodiff_of};
use crate::buffer::Buffer;
use crate::error::or_panic;
use crate::ops::{Blocks, PackedMatrix, Split, as_bytes, filled_words, member_failed};
use crate::{Format, Packed, PackedTensor, Result};

/// Counts the cuts, so that what is left over goes to each member in turn.
static TURN: AtomicUsize = AtomicUsize::new(0);

/// The runs of rows that have one format when they stand alone.
fn runs(layout: &Layout) -> Vec<(Range<usize>, Format)> {
    let len = layout.matrix()[0];
    match layout {
        Layout::Rotated(own) => match own.levels() {
            LevelsLayout::Trellis(levels) if levels.format.is_graded() => {
                let rows =
                    |tiles: Range<usize>| len.min(tiles.start * LANES)..len.min(tiles.end * LANES);
                levels.grades().map(|(tiles, format)| (rows(tiles), format.into())).collect()
            }
            _ => vec![(0..len, layout.format())],
        },
        Layout::Absmax(own) => vec![(0..len, own.format.with_f32_scales().into())],
        _ => vec![(0..len, layout.format())],
    }
}

/// The rows of each of `count` shares, which start a tile and a block. Some may be empty.
fn shares(layout: &Layout, count: usize) -> impl Iterator<Item = Range<usize>> {
    let len = layout.matrix()[0];
    let starts = |&row: &usize| layout.rows(row..len).is_some();
    let unit = (LANES..len).step_by(LANES).find(starts).unwrap_or(len.max(1));
    let edge = move |share: usize| len.min(len.div_ceil(unit) * share / count * unit);
    (0..count).map(move |share| edge(share)..edge(share + 1))
}

/// The layout of the largest share of a matrix.
pub fn largest_share(layout: &Layout, count: usize) -> Result<Layout> {
    let [len, cols] = layout.matrix();
    match layout.dims().len() {
        2 => Layout::new(
            layout.format(),
            &[len.div_ceil(count).next_multiple_of(LANES).min(len), cols],
        ),
        _ => Ok(layout.clone()),
    }
}

/// Some rows in a buffer of their own, in the `format` of their run.
fn cut(whole: &QTensor, rows: Range<usize>, format: Format) -> Result<QTensor> {
    let dims = [rows.len(), whole.dims[1]];
    match whole.layout() {
        Layout::Rotated(_) => join_separate_rows(&[(whole, rows)], Layout::new(format, &dims)?),
        // It stays the same way round in memory, and so keeps its kernel.
        Layout::Scheme(own) if own.axes[0].code_stride < own.axes[1].code_stride => {
            let turned = PackedTensor { buffer: whole.transpose()?.buffer() };
            let columns = Packed::<Dispatch>::q_slice(turned, &[Slice::full(), rows.into()]);
            QTensor::new(columns.buffer, [dims[1], dims[0]]).transpose()
        }
        _ => join(&[(whole, rows)]),
    }
}

/// A part on its member. Its products round their inputs as those of a matrix with these `measures` do.
fn place(
    part: QTensor,
    member: &Device,
    measures: Option<&Measures>,
) -> Result<Buffer<DispatchTensor>> {
    let packed = part.moved_to(member)?.packed;
    if let Some((matrix, measures)) = packed.on_host().zip(measures) {
        matrix.take_measures(AnyIsa::selected(), measures);
    }
    let buffer = packed.whole().expect("a member does not split it").clone();
    #[cfg(feature = "remote")]
    if let Ok(words) = Tensor::<1, Int>::from_dispatch(buffer.words().clone())
        .try_into_primitive::<burn::backend::Remote>()
    {
        crate::ops::remote::held(words, buffer.layout(), buffer.memo(), measures);
    }
    // Otherwise a whole model could wait in the host's memory to be sent.
    let member = member.as_dispatch();
    Dispatch::sync(member).map_err(|cause| member_failed(member, &cause)).map(|()| buffer)
}

impl<const D: usize> QTensor<D> {
    /// Leaves the anchor on the host. What is empty, or has more axes than a matrix, stays whole.
    pub(super) fn split_among(self, members: &[Device]) -> Result<Self> {
        let dims @ [_, cols] = self.layout().matrix();
        if self.layout().dims().len() != 2 || dims.contains(&0) {
            return Ok(self);
        }
        let words = self.host_words();
        let whole = on_host(words.clone(), self.layout().clone());
        let measures =
            whole.packed.on_host().expect("it is on the host").measures(AnyIsa::selected());

        let mut parts = Vec::new();
        for (run, format) in runs(self.layout()) {
            let shares = shares(&Layout::new(format, &[run.len(), cols])?, members.len())
                .collect::<Vec<_>>();
            let turns = members.iter().cycle().skip(TURN.fetch_add(1, Relaxed) % members.len());
            for (share, member) in
                shares.into_iter().zip(turns).filter(|(share, _)| !share.is_empty())
            {
                let part = cut(&whole, run.start + share.start..run.start + share.end, format);
                parts.push(place(part?, member, measures.as_ref())?);
            }
        }
        let scales = match self.layout() {
            Layout::Absmax(own) if own.format != own.format.with_f32_scales() => {
                &as_bytes(&words)[own.tables_at()..]
            }
            _ => &[],
        };
        let anchor =
            with_autodiff_of(Tensor::<1, Int>::zeros([1], &Device::flex()), &self.device());
        let split = Split {
            anchor: anchor.into_dispatch(),
            layout: Layout::new(self.format(), &dims)?,
            parts: parts.into(),
            scales: scales.into(),
        };
        Ok(Self { packed: PackedMatrix { blocks: Blocks::Split(split), ..self.packed }, ..self })
    }

    #[cfg(feature = "testing")]
    pub(crate) fn parts(&self) -> &[Buffer<DispatchTensor>] {
        match &self.packed.blocks {
            Blocks::Whole(buffer) => core::slice::from_ref(buffer),
            Blocks::Split(split) => &split.parts,
        }
    }

    /// In one buffer, which is on the host if it was split.
    pub(super) fn gathered(&self) -> Self {
        let Some(split) = self.packed.split() else { return self.clone() };
        let whole = or_panic(gather(split), "joining a weight's parts");
        let whole = whole.map_words(|words| with_autodiff_of(words, &self.device()));
        Self::new(PackedMatrix { scale: self.scale(), ..whole.packed }, self.dims)
    }
}

fn gather(split: &Split) -> Result<QTensor> {
    let fetch = |part: &Buffer<DispatchTensor>| {
        let part = QTensor::new(part.clone(), part.layout().matrix());
        on_host(part.host_words(), part.layout().clone())
    };
    let parts = Vec::from_iter(split.parts.iter().map(fetch));
    let rows = Vec::from_iter(parts.iter().map(|part| (part, 0..part.dims[0])));
    let joined = match &split.layout {
        Layout::Rotated(_) => join_separate_rows(&rows, split.layout.clone())?,
        _ => join(&rows)?,
    };
    if split.scales.is_empty() {
        return Ok(joined);
    }
    let words = filled_words(split.layout.words(), |buffer| {
        let (codes, scales) = buffer.split_at_mut(buffer.len() - split.scales.len());
        codes.copy_from_slice(&as_bytes(&joined.host_words())[..codes.len()]);
        scales.copy_from_slice(&split.scales);
    });
    Ok(on_host(words, split.layout.clone()))
}
