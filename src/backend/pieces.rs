//! Packs a tensor from floats, one bounded piece at a time.
//!
//! ```text
//! for each region of whole blocks:
//!     get its values, and the scale that each had
//!     pack them, and copy the codes and scales into the result
//! if all blocks share a scale and the pieces chose different ones:
//!     do it again under the largest
//! ```

use core::cell::Cell;
use core::ops::Range;
use core::slice;

use burn::backend::quantization::QuantScheme;
use burn::backend::tensor::FloatTensor;
use burn::backend::{FloatDType, Shape, TensorMetadata, try_read_sync};
use burn_quant_kernels::format::SchemeLayout;

use super::source::Source;
use super::{PackedBackend, PackedTensor};
use crate::error::or_panic;
use crate::ops::Part;

/// The values in a piece: enough for 32 cores, and 12 MiB as floats with their scales.
const PIECE: usize = 1 << 20;

thread_local! {
    /// Tests choose a smaller one.
    pub static PIECE_SIZE: Cell<usize> = const { Cell::new(PIECE) };
}

/// The values, as floats.
pub const VALUES: Part = Part::Values(FloatDType::F32);

/// A range of each axis.
pub type Region = Vec<Range<usize>>;

/// Whether a tensor takes several pieces. Only such a one is worth waiting for the device, to learn
/// if its blocks stay whole.
pub fn is_large(dims: &[usize]) -> bool {
    dims.iter().product::<usize>() > PIECE_SIZE.get()
}

/// The positions of each axis that must stay in one piece.
pub fn grain(layout: &SchemeLayout) -> Vec<usize> {
    let has_blocks = layout.scheme.block_size().is_some();
    layout.axes.iter().map(|axis| if has_blocks { axis.block } else { 1 }).collect()
}

/// Cuts a shape into pieces at multiples of `grain`, and also at `seams`: an axis and a position each.
pub fn regions(dims: &[usize], grain: &[usize], seams: &[(usize, usize)]) -> Vec<Region> {
    if !is_large(dims) {
        return vec![dims.iter().map(|&len| 0..len).collect()];
    }
    let mut lens = Vec::from_iter(dims.iter().zip(grain).map(|(&len, &grain)| len.min(grain)));
    for axis in (0..dims.len()).rev() {
        lens[axis] =
            dims[axis].min(lens[axis] * (PIECE_SIZE.get() / lens.iter().product::<usize>()).max(1));
    }
    (0..dims.len()).fold(vec![Vec::new()], |regions, axis| {
        let seams = seams.iter().filter(|seam| seam.0 == axis);
        let seams = seams.map(|(_, position)| position / grain[axis] * grain[axis]);
        let cuts = (0..dims[axis]).step_by(lens[axis]).chain(seams).chain([dims[axis]]);
        let mut cuts = Vec::from_iter(cuts);
        cuts.sort_unstable();
        cuts.dedup();
        let longer = |region: Region| {
            cuts.windows(2)
                .map(move |cut| [&region[..], slice::from_ref(&(cut[0]..cut[1]))].concat())
        };
        regions.into_iter().flat_map(longer).collect()
    })
}

/// How blocks get their scales.
pub enum Scaling<B: PackedBackend> {
    /// Under this global scale, a block whose values all had one scale keeps it.
    Kept(FloatTensor<B>),
    /// Each gets the smallest that clips nothing, and so does the global scale.
    Tight,
    /// As `Tight`, under this shared scale.
    Under(FloatTensor<B>),
}

/// What a region is made of.
pub enum Piece<B: PackedBackend, F> {
    Packed(PackedTensor<B>),
    /// A function that gives the values or their scales.
    Floats(F),
}

impl<B: PackedBackend> Scaling<B> {
    /// Encodes the floats that a function gives.
    pub fn pack(
        &self,
        layout: SchemeLayout,
        floats: impl Fn(Part) -> FloatTensor<B>,
    ) -> PackedTensor<B> {
        match self {
            Self::Kept(global) => {
                let (values, scales) = (floats(VALUES), floats(Part::Scales));
                let words = B::packed_encode_moved(values, layout.clone(), scales, global.clone());
                PackedTensor::new(words, layout)
            }
            Self::Tight => {
                or_panic(PackedTensor::encode(floats(VALUES), &layout.scheme, true), "a layout op")
            }
            Self::Under(shared) => pack_under::<B>(shared, floats(VALUES), layout),
        }
    }

    /// Packs what `piece` gives for each region, which it gets with a layout of that size.
    pub fn pack_regions<F: Fn(Part) -> FloatTensor<B>>(
        &self,
        layout: SchemeLayout,
        regions: &[Region],
        piece: impl Fn(&Region, &SchemeLayout) -> Piece<B, F>,
    ) -> PackedTensor<B> {
        let scheme = layout.scheme;
        let piece = |region: &Region| {
            let own = layout_of(&scheme, &Vec::from_iter(region.iter().map(Range::len)));
            (piece(region, &own), own)
        };
        let pack = |region: &Region| match piece(region) {
            (Piece::Packed(packed), _) => packed,
            (Piece::Floats(floats), own) => self.pack(own, floats),
        };
        if let [only] = regions {
            return pack(only);
        }
        let shares = match self {
            Self::Kept(_) => scheme.block_size().is_none(),
            Self::Tight => scheme.block_size().is_none() || layout.spec().two_level,
            Self::Under(_) => false,
        };
        let mut chosen = Vec::new();
        let first_try = join(&layout, regions, |region| {
            let packed = pack(region);
            chosen.extend(shares.then(|| packed.shared_scale()));
            packed
        });
        if !shares || read_bits::<B>(&chosen).is_some_and(|bits| all_equal(&bits)) {
            return first_try;
        }
        drop(first_try);
        let chosen = B::float_cat(chosen, 0);
        let largest = B::float_add(B::float_max(chosen.clone()), nan_or_zero::<B>(chosen));
        join(&layout, regions, |region| match piece(region) {
            (Piece::Packed(packed), own) => pack_under::<B>(&largest, packed.values(), own),
            (Piece::Floats(floats), own) => pack_under::<B>(&largest, floats(VALUES), own),
        })
    }
}

/// NaN if a value is not finite, which a maximum may pass over.
fn nan_or_zero<B: PackedBackend>(values: FloatTensor<B>) -> FloatTensor<B> {
    B::float_sum(B::float_mul_scalar(values, 0.0.into()))
}

/// The layout of a result, which panics where there is none.
pub fn layout_of(scheme: &QuantScheme, dims: &[usize]) -> SchemeLayout {
    or_panic(SchemeLayout::new(scheme, dims), "a layout op")
}

fn join<B: PackedBackend>(
    layout: &SchemeLayout,
    regions: &[Region],
    mut pack: impl FnMut(&Region) -> PackedTensor<B>,
) -> PackedTensor<B> {
    let source = |region: &Region| {
        let at = region.iter().map(|range| range.start).collect();
        Source { at, ..Source::of(&pack(region)) }
    };
    Source::join(regions.iter().map(source), layout.clone())
}

fn pack_under<B: PackedBackend>(
    shared: &FloatTensor<B>,
    values: FloatTensor<B>,
    layout: SchemeLayout,
) -> PackedTensor<B> {
    let (device, shared) = (values.device(), shared.clone());
    let words = if layout.spec().two_level {
        // No block keeps a scale of zero, so each gets a tight one.
        let scales = B::float_zeros(values.shape(), &device, FloatDType::F32);
        B::packed_encode_moved(values, layout.clone(), scales, shared)
    } else {
        let global = B::float_ones(Shape::new([1]), &device, FloatDType::F32);
        B::packed_encode_given(values, layout.clone(), shared, global)
    };
    PackedTensor::new(words, layout)
}

impl<B: PackedBackend> PackedTensor<B> {
    /// A view of a region that starts a block, or lies within one, along each axis.
    pub(super) fn window(&self, region: &[Range<usize>]) -> Self {
        let narrowed =
            |view: SchemeLayout, (axis, range): (_, &Range<_>)| view.window(axis, range.clone());
        self.view(region.iter().enumerate().fold(self.layout().clone(), narrowed))
    }

    /// A few vectors, whose values call for the same scale as all of the tensor's do. It is not empty.
    pub(super) fn extremes(&self) -> Vec<FloatTensor<B>> {
        let of_region = |region: Region| {
            let values = self.window(&region).values();
            [B::float_min(values.clone()), B::float_max(values.clone()), nan_or_zero::<B>(values)]
        };
        regions(&self.shape(), &grain(self.layout()), &[]).into_iter().flat_map(of_region).collect()
    }

    /// The global scale if there are two levels, and otherwise the scale of the first value.
    pub(super) fn shared_scale(&self) -> FloatTensor<B> {
        let layout = self.layout();
        if layout.spec().two_level {
            return self.global();
        }
        let first = self.window(&vec![0..1; layout.axes.len()]);
        B::float_reshape(first.decode(Part::Scales), Shape::new([1]))
    }
}

/// The bits of some scales, where the host can wait for the device.
pub fn read_bits<B: PackedBackend>(scales: &[FloatTensor<B>]) -> Option<Vec<u32>> {
    let data = try_read_sync(B::float_into_data(B::float_cat(scales.to_vec(), 0)))?.ok()?;
    Some(data.iter().map(f32::to_bits).collect())
}

pub fn all_equal(bits: &[u32]) -> bool {
    bits.iter().all(|other| *other == bits[0])
}
