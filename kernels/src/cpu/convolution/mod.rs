//! Convolutions and pooling on images of any number of axes, whose channels lie last.
//!
//! A *pixel* is the channels of one place. A *tap* is one place of a window.

mod depthwise;
mod floats;
mod mixing;
mod windows;

pub use depthwise::{DepthwiseFilters, Taps};
pub use floats::FloatFilters;
pub use mixing::{Mixing, Reach, Tap, mix};
pub use windows::{Axis, Windows};

use super::dense::Steps;

/// What a convolution's kernel needs beside its filters.
pub struct Convolution<'a> {
    pub input: &'a [f32],
    pub windows: &'a Windows,
    pub groups: usize,
    pub steps: &'a Steps<'a>,
}
