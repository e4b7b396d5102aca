//! GGUF's block formats: each run of 32 to 256 values along a row has codes and its own scales.
//!
//! They are defined by ggml's `ggml-common.h` and `ggml-quants.c` (<https://github.com/ggml-org/ggml>).
//! MXFP4 follows the OCP Microscaling Formats specification, version 1.0.

mod bits;
mod classic;
mod fp4;
mod i_quants;
mod k_quants;
mod layout;
pub mod search;
mod spec;

pub mod codecs {
    pub use super::classic::*;
    pub use super::fp4::{MXFP4, NVFP4};
    pub use super::i_quants::*;
    pub use super::k_quants::*;
}

pub use fp4::DOUBLED_E2M1;
pub use layout::lanes;
pub use layout::{BlockLayout, LANES, Lanes, Line, Tile, TileMut};
pub use spec::{
    BareCodes, Block, BlockCodec, Described, Levels, MAX_BLOCK, STEP, Scale, Spec, Subs, Table,
    Widened, per_32,
};

use super::{BlockFormat, FamilyFormat, with_block_codec};
use crate::Result;

impl BlockFormat {
    pub fn spec(self) -> Spec {
        with_block_codec!(self, C => C::SPEC)
    }

    /// The size of a block in a file.
    pub fn block_bytes(self) -> usize {
        with_block_codec!(self, C => size_of::<C>())
    }
}

impl FamilyFormat for BlockFormat {
    type Layout = BlockLayout;

    fn layout(self, shape: &[usize]) -> Result<BlockLayout> {
        Ok(BlockLayout::new(self, shape))
    }

    fn bits_per_weight(self) -> f64 {
        8.0 * self.block_bytes() as f64 / self.spec().block as f64
    }

    fn limit(self) -> Option<(f32, &'static str)> {
        Some(self.spec().limit())
    }

    fn row_block(self) -> Option<usize> {
        Some(self.spec().block)
    }
}
