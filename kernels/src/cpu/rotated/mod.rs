//! Products and convolutions with [`Format::Rotated8`](crate::Format::Rotated8), as integer sums along whole rows.
//!
//! ```text
//! scale, rotate and round each pixel of the padded images, once          (rounding.rs)
//! for each patch of the output, on any thread:
//!     for each tile, and each band of windows:                           (kernel.rs)
//!         for each tap, and each segment of its pixel:
//!             totals += the segment's scale * (its bytes · the tile's levels)
//!     apply the steps that follow to the patch
//! ```
//!
//! A linear layer's rows are images of one pixel.

mod encode;
mod kernel;
mod rotation;
mod rounding;

use std::sync::Arc;

pub use encode::encode;
pub use rotation::Rotation;

use super::convolution::{Convolution, Windows};
use super::dense::Steps;
use super::isa::{AnyIsa, with_dots};
use crate::format::{GroupedLayout, Memo, RotatedLayout};

/// A matrix in memory that is not empty.
pub struct RotatedMatrix<'a> {
    pub(super) levels: GroupedLayout,
    pub(super) bytes: &'a [u8],
    pub rotation: Arc<Rotation>,
}

impl<'a> RotatedMatrix<'a> {
    /// The outputs of a group must be a multiple of this, unless there is only one.
    pub const GROUP_UNIT: usize = 32;

    pub fn new(layout: &RotatedLayout, bytes: &'a [u8], memo: Option<&Memo>) -> Self {
        let read = || Rotation::of(layout, bytes);
        Self {
            levels: layout.levels(),
            bytes: layout.split(bytes).0,
            rotation: memo
                .map_or_else(|| Arc::new(read()), |memo| memo.get(&(*layout).into(), false, read)),
        }
    }

    /// The windows have as many taps as the matrix.
    pub fn convolve(&self, isa: AnyIsa, convolution: &Convolution<'_>, out: &mut [f32]) {
        with_dots!(isa, dots => kernel::convolve(isa, dots, self, convolution, out));
    }

    /// The product with some rows.
    pub fn linear(&self, isa: AnyIsa, input: &[f32], steps: &Steps<'_>, out: &mut [f32]) {
        let (rows, taps) = (input.len() / self.levels.cols, self.rotation.taps);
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
