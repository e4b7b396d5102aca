//! Products and convolutions with `rotated8` and the trellis formats, as integer sums along whole rows.
//!
//! ```text
//! scale, rotate and round each pixel of the padded images, once          (rounding.rs)
//! for each patch of the output, on any thread:
//!     for each tile, unpacked if need be, and each band of windows:  (kernel.rs)
//!         for each tap, and each segment of its pixel:
//!             totals += the segment's scale * (its bytes · the tile's levels)
//!     apply the steps that follow to the patch
//! ```
//!
//! A linear layer's rows are images of one pixel.

mod encode;
mod factors;
mod kernel;
mod one_row;
mod rotation;
mod rounding;

use std::sync::Arc;

pub use encode::encode;
pub use factors::Importance;
pub use rotation::Rotation;

use super::convolution::{Convolution, Windows};
use super::dense::Steps;
use super::float::Vector;
use super::isa::{AnyIsa, Isa, with_dots};
use super::trellis::unpack;
use super::unpack::QUADS;
use crate::format::rotated::LevelsLayout;
use crate::format::{LANES, Lanes, Line, Memo, RotatedLayout, STEP};

/// A matrix in memory that is not empty.
pub struct RotatedMatrix<'a> {
    layout: RotatedLayout,
    bytes: &'a [u8],
    pub rotation: Arc<Rotation>,
}

impl<'a> RotatedMatrix<'a> {
    /// The outputs of a group must be a multiple of this, unless there is only one.
    pub const GROUP_UNIT: usize = 32;

    pub fn new(layout: &RotatedLayout, bytes: &'a [u8], memo: Option<&Memo>) -> Self {
        let read = || Rotation::of(layout, bytes);
        Self {
            layout: *layout,
            bytes: layout.split(bytes).0,
            rotation: memo
                .map_or_else(|| Arc::new(read()), |memo| memo.get(&(*layout).into(), false, read)),
        }
    }

    /// A tile's levels plus 128, and its scales. Trellis codes are unpacked into `panel`. Past the end it is the last tile.
    fn tile<'b, I: Isa>(
        &'b self,
        isa: I,
        index: usize,
        panel: &'b mut Vec<Vector>,
    ) -> (&'b [Line], Lanes) {
        let index = index.min((self.layout.rows - 1) / LANES);
        match self.layout.levels() {
            LevelsLayout::Bytes(levels) => {
                let tile = levels.tile(self.bytes, index);
                (tile.lines, bytemuck::pod_read_unaligned(tile.headers))
            }
            LevelsLayout::Trellis(levels) => {
                let ((tile, format), steps) =
                    (levels.tile(self.bytes, index), levels.cols.div_ceil(STEP));
                panel.resize(steps * QUADS, bytemuck::Zeroable::zeroed());
                unpack::steps(isa, format, tile.lines, 0..steps, bytemuck::cast_slice_mut(panel));
                (bytemuck::cast_slice(panel), unpack::scales(&tile))
            }
        }
    }

    /// As [`rounding::known_longest_half`].
    pub(super) fn longest_half(&self, isa: AnyIsa, least: f32) -> f32 {
        with_dots!(isa, dots => rounding::known_longest_half(dots, self, least))
    }

    /// The windows have as many taps as the matrix.
    pub fn convolve(&self, isa: AnyIsa, convolution: &Convolution<'_>, out: &mut [f32]) {
        with_dots!(isa, dots => kernel::convolve(isa, dots, self, convolution, out));
    }

    /// The product with some rows.
    pub fn linear(&self, isa: AnyIsa, input: &[f32], steps: &Steps<'_>, out: &mut [f32]) {
        let (rows, taps) = (input.len() / self.layout.cols, self.rotation.taps);
        if taps == 1 {
            let windows = &Windows::new(rows, &[]);
            return self.convolve(isa, &Convolution { input, windows, groups: 1, steps }, out);
        }
        let axis = super::convolution::Axis {
            len: taps,
            kernel: taps,
            stride: 1,
            dilation: 1,
            before: 0,
            count: 1,
        };
        let (input, windows) = (&self.rotation.by_tap(input)[..], &Windows::new(rows, &[axis]));
        self.convolve(isa, &Convolution { input, windows, groups: 1, steps }, out);
    }
}
