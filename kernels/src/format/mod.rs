//! What bytes mean: each format's reference decoding, and how it lies in memory.
//!
//! Each family of formats has a folder, and implements [`FamilyFormat`] and [`FamilyLayout`].

pub mod absmax;
pub mod block;
pub mod codebook;
mod family;
pub mod grouped;
mod layout;
mod matrix;
mod memo;
mod parse;
mod plain;
mod product;
mod range;
pub mod rotated;
pub mod scheme;
mod sent;
pub mod trellis;

pub mod codecs {
    pub use super::block::codecs::*;
    pub use super::codebook::codecs::*;
    pub use super::plain::{BF16, F16, F32};
}

pub use absmax::AbsmaxLayout;
pub use block::{
    BareCodes, Block, BlockCodec, BlockLayout, DOUBLED_E2M1, Described, LANES, Lanes, Levels, Line,
    STEP, Scale, Spec, Subs, Table, Tile, TileMut, Widened, lanes,
};
pub use codebook::CodebookLayout;
pub use family::{FamilyFormat, FamilyLayout};
pub use grouped::GroupedLayout;
pub use layout::{Layout, with_family};
pub use matrix::MatrixLayout;
pub use memo::Memo;
pub use parse::bare_name;
pub use plain::{PlainCodec, PlainLayout};
pub use product::{Compute, Product, ROUNDING_ERROR, ROUNDING_TOLERANCE};
pub use rotated::RotatedLayout;
pub use scheme::SchemeLayout;
pub use sent::SentLayout;
pub use trellis::TrellisLayout;

pub use crate::catalog::{
    Absmax, BlockFormat, CodebookFormat, Family, Format, Grouped, PlainFormat, Trellis,
    with_block_codec, with_codebook_codec, with_plain_codec,
};
