//! Finds trellis codes, and turns them back into bytes for the rotated kernel.

mod encode;
mod search;
pub(super) mod unpack;

pub use encode::Encoder;
pub use search::{Chain, Part, STRETCH};
