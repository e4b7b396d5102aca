//! What bytes mean: the formats, their reference decoding, and how they lie in memory.

mod classic;
pub(crate) mod grid;
mod i_quants;
mod k_quants;
mod layout;
mod list;
mod name;
mod parts;
mod plain;
mod product;
mod range;
pub(crate) mod scheme;
pub(crate) mod search;
mod spec;
mod tiles;

pub(crate) mod codecs {
    pub use super::{
        classic::*,
        i_quants::*,
        k_quants::*,
        plain::{BF16, F16, F32},
    };
}

pub use grid::Grid;
pub use layout::Layout;
pub use list::Format;
pub(crate) use list::{Family, PlainFormat, TiledFormat, with_plain_codec, with_tiled_codec};
pub(crate) use parts::Parts;
pub(crate) use plain::{Plain, PlainCodec};
pub use product::{Compute, Product};
pub(crate) use spec::{Block, BlockCodec, Described, Levels, STEP, Spec};
pub(crate) use tiles::{LANES, Lanes, Line, Tile, TileMut, Tiles};
