//! What bytes mean: the formats, their reference decoding, and how they lie in memory.

pub(crate) mod absmax;
mod bits;
mod classic;
pub(crate) mod coded;
mod float8;
mod fp4;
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
pub(crate) mod scaled;
pub(crate) mod scheme;
pub(crate) mod search;
mod spec;
mod tiles;

pub(crate) mod codecs {
    pub use super::{
        classic::*,
        coded::codecs::*,
        fp4::{MXFP4, NVFP4},
        i_quants::*,
        k_quants::*,
        plain::{BF16, F16, F32},
    };
}

pub use absmax::Absmax;
pub(crate) use coded::Coded;
pub(crate) use fp4::DOUBLED_E2M1;
pub use grid::Grid;
pub use layout::Layout;
pub use list::Format;
pub(crate) use list::{
    CodedFormat, Family, PlainFormat, TiledFormat, with_coded_codec, with_plain_codec,
    with_tiled_codec,
};
pub(crate) use parts::Parts;
pub(crate) use plain::{Plain, PlainCodec};
pub use product::{Compute, Product};
pub(crate) use scaled::Scaled;
pub(crate) use spec::{Block, BlockCodec, Described, Levels, STEP, Scale, Spec, Subs, Table};
pub(crate) use tiles::{LANES, Lanes, Line, Tile, TileMut, Tiles, lanes};
