//! Finds trellis codes, and turns them back into bytes for the rotated kernel.

mod again;
mod encode;
mod search;
pub(super) mod unpack;

pub use again::round_again;
pub use encode::Encoder;
pub use search::{Chain, Part, STRETCH};
