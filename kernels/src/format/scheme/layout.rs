//! How a tensor in a `QuantScheme` lies in memory, and the views of it that need no copy.
//!
//! The buffer holds the codes, the scales in their own type, and an f32 global scale, each from a
//! whole word on. Codes come in runs of sixteen bytes: byte `j` of a run has its codes `j`,
//! `j + 16` and so on, from the low bits up, so that sixteen neighbours are one load and a shift.

use core::ops::Range;

use burn_std::quantization::{BlockSize, QuantStore, quantized_data_len};

use super::QuantScheme;
use super::spec::{SchemeSpec, check};
use crate::Result;
use crate::format::{FamilyLayout, Format, LANES};

/// The codes are padded to a multiple of this, which is whole runs at every width.
pub const CODES_PADDED_TO: usize = 4 * LANES;

/// Lines this long start on a whole vector, which then costs under 5%.
const ALIGNED_FROM: usize = 20 * LANES;

/// One axis of a view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Axis {
    pub len: usize,
    /// The positions that share a scale.
    pub block: usize,
    pub code_stride: usize,
    /// Zero if one block spans the axis.
    pub scale_stride: usize,
}

impl Axis {
    pub const UNIT: Self = Self { len: 1, block: 1, code_stride: 0, scale_stride: 0 };

    pub fn blocks(&self) -> usize {
        self.len.div_ceil(self.block)
    }

    /// The end of the block that `position` is in.
    #[inline]
    pub fn block_end(&self, position: usize) -> usize {
        self.len.min((position / self.block + 1) * self.block)
    }
}

/// The indices of a value's code and scale.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct Place {
    pub code: usize,
    pub scale: usize,
}

impl Place {
    #[inline]
    pub fn along(self, axis: &Axis, position: usize) -> Self {
        Self {
            code: self.code + position * axis.code_stride,
            scale: self.scale + position / axis.block * axis.scale_stride,
        }
    }

    /// Moves by a row-major index over `axes`.
    #[inline]
    pub fn across(mut self, axes: &[Axis], mut index: usize) -> Self {
        for axis in axes.iter().rev() {
            (self, index) = (self.along(axis, index % axis.len), index / axis.len);
        }
        self
    }
}

/// A view of a buffer in a `QuantScheme`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct SchemeLayout {
    /// The scheme as it applies to the view's axes.
    pub scheme: QuantScheme,
    pub axes: Vec<Axis>,
    pub origin: Place,
    /// The codes in the buffer, with their padding.
    pub codes: usize,
    /// The scales in the buffer.
    pub scales: usize,
    windowed: bool,
}

impl FamilyLayout for SchemeLayout {
    fn memory_bytes(&self) -> usize {
        4 * self.words()
    }

    fn file_bytes(&self) -> usize {
        quantized_data_len(&self.scheme, &self.dims().into())
    }

    fn can_start_at(&self, row: usize) -> bool {
        self.axes[0].blocks() == 1 || row.is_multiple_of(self.axes[0].block)
    }
}

impl SchemeLayout {
    /// A new row-major buffer.
    pub fn new(scheme: &QuantScheme, dims: &[usize]) -> Result<Self> {
        check(scheme, Some(dims.len()))?;
        let widened = |block: Vec<u8>| Vec::from_iter(block.into_iter().map(usize::from));
        let blocks = scheme.block_size().map(|block| widened(block.to_dim_vec(dims.len())));
        Ok(Self::with_blocks(scheme, dims, blocks.as_deref()))
    }

    /// As [`SchemeLayout::new`], with blocks that need not be the scheme's.
    pub fn with_blocks(scheme: &QuantScheme, dims: &[usize], blocks: Option<&[usize]>) -> Self {
        let (mut axes, mut codes, mut scales) = (vec![Axis::UNIT; dims.len()], 1, 1);
        for (index, &len) in dims.iter().enumerate().rev() {
            let block = blocks.map_or(len.max(1), |blocks| blocks[index]);
            let count = if blocks.is_some() { len.div_ceil(block) } else { 1 };
            axes[index] = Axis {
                len,
                block,
                code_stride: codes,
                scale_stride: if count > 1 { scales } else { 0 },
            };
            let aligned = index + 1 == dims.len() && len >= ALIGNED_FROM;
            codes *= if aligned { len.next_multiple_of(LANES) } else { len };
            scales *= count;
        }
        let codes = codes.next_multiple_of(CODES_PADDED_TO);
        Self { scheme: *scheme, axes, origin: Place::default(), codes, scales, windowed: false }
    }

    pub fn spec(&self) -> SchemeSpec {
        SchemeSpec::of(&self.scheme)
    }

    pub fn dims(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.len).collect()
    }

    pub fn format(&self) -> Format {
        self.scheme.into()
    }

    pub fn matrix(&self) -> [usize; 2] {
        let (leading, last) = self.lines();
        [leading.iter().map(|axis| axis.len).product(), last.len]
    }

    /// The codes from one line of a new buffer to the next.
    pub fn pitch(&self) -> usize {
        let (leading, last) = self.lines();
        leading.last().map_or(last.len, |axis| axis.code_stride)
    }

    /// The leading axes and the last one.
    pub fn lines(&self) -> (&[Axis], Axis) {
        self.axes
            .split_last()
            .map_or((&[], Axis { code_stride: 1, ..Axis::UNIT }), |(last, leading)| {
                (leading, *last)
            })
    }

    pub fn scales_at(&self) -> usize {
        self.codes / 8 * self.spec().bits()
    }

    pub fn global_at(&self) -> usize {
        self.scales_at() + (self.scales * self.spec().scale_bytes()).next_multiple_of(4)
    }

    /// The global scale is there in every scheme, as 1 if it has one level.
    pub fn words(&self) -> usize {
        self.global_at() / 4 + 1
    }

    /// The view with its axes in another order, unless a scheme cannot name its block.
    pub fn permuted(&self, order: &[usize]) -> Option<Self> {
        let axes = order.iter().map(|&index| self.axes[index]).collect();
        let (scheme, whole) = self.permuted_scheme(order);
        whole.then(|| Self { scheme, axes, ..self.clone() })
    }

    /// The scheme after a permutation, and whether all of the block's axes still fit it.
    pub fn permuted_scheme(&self, order: &[usize]) -> (QuantScheme, bool) {
        let mut scheme = self.scheme;
        if let QuantStore::PackedU32(packed) | QuantStore::PackedNative(packed) = &mut scheme.store
        {
            *packed =
                order.iter().rev().position(|&axis| axis + *packed + 1 == order.len()).unwrap_or(0);
        }
        let block: Vec<_> = order.iter().map(|&index| self.axes[index].block).collect();
        with_block(scheme, &block)
    }

    pub fn swapped(&self, a: usize, b: usize) -> Option<Self> {
        self.permuted(&swap_order(self.axes.len(), a, b))
    }

    /// The view in another shape, if the codes can stay where they are.
    pub fn reshaped(&self, dims: &[usize]) -> Option<Self> {
        let scheme = self.reshaped_scheme(dims.len());
        // Often the same scheme over the new shape describes the same buffer.
        let fresh = Self::new(&scheme, dims).ok()?;
        if self.runs().is_some_and(|runs| fresh.runs() == Some(runs)) {
            return Some(Self {
                origin: self.origin,
                codes: self.codes,
                scales: self.scales,
                windowed: self.windowed,
                ..fresh
            });
        }

        // Otherwise only axes of length one can come and go.
        let mut kept = self.axes.iter().filter(|axis| axis.len != 1);
        let axis = |&len: &usize| {
            if len == 1 {
                Some(Axis::UNIT)
            } else {
                kept.next().filter(|axis| axis.len == len).copied()
            }
        };
        let axes: Vec<_> = dims.iter().map(axis).collect::<Option<_>>()?;
        let same_block =
            |(new, old): (&Axis, &Axis)| new.block.min(new.len) == old.block.min(old.len);
        let (scheme, whole) = match fresh.axes.iter().zip(&axes).all(same_block) {
            true => (scheme, true),
            false => with_block(scheme, &axes.iter().map(|axis| axis.block).collect::<Vec<_>>()),
        };
        let blocks = Self::new(&scheme, dims).ok()?.axes;
        let axes = axes
            .iter()
            .zip(blocks)
            .map(|(axis, named)| Axis { block: named.block, ..*axis })
            .collect();
        (whole && kept.next().is_none()).then(|| Self { scheme, axes, ..self.clone() })
    }

    /// The scheme in another rank: its block loses the axes that are gone.
    pub fn reshaped_scheme(&self, rank: usize) -> QuantScheme {
        let mut scheme = self.scheme;
        scheme.reshape_packing_dim(rank);
        match scheme.block_scale() {
            Some(block) => scheme.per_block(block.size.to_dim_vec(rank), block.dtype),
            None => scheme,
        }
    }

    /// How the code index and the scale index advance through the values in row-major order, as
    /// counts and strides with all neighbours merged that can be. Equal runs mean equal views.
    /// A view with a short last block has none.
    fn runs(&self) -> Option<[Vec<(usize, usize)>; 2]> {
        let mut runs = [Vec::new(), Vec::new()];
        let mut push = |which: usize, len: usize, stride: usize| match runs[which].last_mut() {
            _ if len == 1 => {}
            Some((inner, step)) if *inner * *step == stride => *inner *= len,
            _ => runs[which].push((len, stride)),
        };
        for axis in self.axes.iter().rev() {
            let block = axis.block.min(axis.len).max(1);
            if !axis.len.is_multiple_of(block) {
                return None;
            }
            push(0, axis.len, axis.code_stride);
            push(1, block, 0);
            push(1, axis.len.div_ceil(block), axis.scale_stride);
        }
        Some(runs)
    }

    /// Part of an axis, which starts a block or lies within one.
    pub fn window(&self, axis: usize, range: Range<usize>) -> Self {
        let mut view = self.clone();
        view.origin = self.origin.along(&self.axes[axis], range.start);
        view.axes[axis].len = range.len();
        view.windowed |= range.len() < self.axes[axis].len;
        view
    }

    pub fn row_window(&self, rows: Range<usize>) -> Self {
        self.window(0, rows)
    }

    pub fn is_window(&self) -> bool {
        self.windowed
    }
}

pub fn swap_order(rank: usize, a: usize, b: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..rank).collect();
    order.swap(a, b);
    order
}

/// A block scheme with the last axes of `block` that it can hold, and whether those are all that count.
fn with_block(scheme: QuantScheme, block: &[usize]) -> (QuantScheme, bool) {
    let Some(level) = scheme.block_scale() else {
        return (scheme, true);
    };
    let (dropped, kept) = block.split_at(block.len().saturating_sub(BlockSize::MAX_DIMS));
    let kept: Vec<_> = kept.iter().map(|&len| len as u8).collect();
    (scheme.per_block(kept, level.dtype), dropped.iter().all(|&len| len == 1))
}

/// The byte that holds code `index`, and the code's shift in it.
#[inline(always)]
pub fn locate_code(index: usize, bits: usize) -> (usize, usize) {
    let bit = index / LANES * bits;
    (bit / 8 * LANES + index % LANES, bit % 8)
}
