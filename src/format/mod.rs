//! What bytes mean: the formats, their reference decoding, and how they lie in memory.
//!
//! Each family of formats has a folder. [`family`] lists them, and says what each must provide.

pub(crate) mod absmax;
pub(crate) mod block;
mod buffer;
pub(crate) mod codebook;
mod family;
pub(crate) mod grouped;
mod layout;
mod list;
mod matrix;
mod name;
mod plain;
mod product;
mod range;
pub(crate) mod scheme;

pub(crate) mod codecs {
    pub use super::block::codecs::*;
    pub use super::codebook::codecs::*;
    pub use super::plain::{BF16, F16, F32};
}

pub use absmax::{Absmax, AbsmaxLayout};
pub(crate) use block::{
    BareCodes, Block, BlockCodec, BlockLayout, DOUBLED_E2M1, Described, LANES, Lanes, Levels, Line,
    STEP, Scale, Spec, Subs, Table, Tile, TileMut, Widened, lanes,
};
pub use buffer::Buffer;
pub(crate) use codebook::CodebookLayout;
pub use family::Layout;
pub(crate) use family::{Family, FamilyFormat, FamilyLayout, with_family};
pub use grouped::{Grouped, GroupedLayout};
pub use list::Format;
pub(crate) use list::{
    BlockFormat, CodebookFormat, PlainFormat, with_block_codec, with_codebook_codec,
    with_plain_codec,
};
pub(crate) use matrix::MatrixLayout;
pub(crate) use plain::{PlainCodec, PlainLayout};
pub use product::{Compute, Product};
pub use scheme::SchemeLayout;
