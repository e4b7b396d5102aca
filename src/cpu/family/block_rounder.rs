//! Encodes a block format column by column. A block's scales are searched when its turn comes.

use core::marker::PhantomData;

use super::rounder::{Rounder, TileRounder};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::format::block::MAX_BLOCK;
use crate::format::block::search::{self, Columns, Fits};
use crate::format::{Block, BlockCodec, BlockLayout, LANES, Lanes, with_block_codec};

/// The least that a column counts beside the most important of its group. The search subtracts
/// sums in f32, which would lose the others.
const LEAST_IMPORTANCE: f32 = 1e-3;

/// The search is large, so it is compiled once for each format and instruction set.
#[inline(never)]
pub fn choose_scales<C: BlockCodec>(
    isa: AnyIsa,
    columns: Columns<'_>,
    blocks: &mut [Block; LANES],
) -> Fits {
    with_isa!(isa, isa => isa.run(
        #[inline(always)]
        || search::choose_scales(&C::SPEC, columns, blocks),
    ))
}

pub struct BlockRounder<'a> {
    pub isa: AnyIsa,
    pub layout: &'a BlockLayout,
}

impl Rounder for BlockRounder<'_> {
    fn tile<'a>(&'a self, rows: &'a [usize]) -> Box<dyn TileRounder + 'a> {
        let (isa, rows, blocks) = (self.isa, rows.len(), self.layout.blocks());
        let blocks = (0..blocks).map(|_| None).collect();
        with_block_codec!(self.layout.format, C => {
            Box::new(BlockTile::<C> { isa, rows, blocks, format: PhantomData })
        })
    }

    fn to_file(&self, rows: Vec<u8>) -> Vec<u8> {
        rows
    }
}

/// One block of each row.
type Scaled = (Fits, [Block; LANES]);

struct BlockTile<C> {
    isa: AnyIsa,
    rows: usize,
    /// Those along a row that have their scales.
    blocks: Vec<Option<Box<Scaled>>>,
    format: PhantomData<C>,
}

impl<C: BlockCodec> TileRounder for BlockTile<C> {
    fn choose_scales(&mut self, first: usize, values: &[Lanes], importance: &[f32]) {
        let (mut relative, mut blocks) = ([0.0; MAX_BLOCK], [Block::EMPTY; LANES]);
        let groups = relative.chunks_mut(C::SPEC.group).zip(importance.chunks(C::SPEC.group));
        for (relative, importance) in groups {
            let most = importance.iter().copied().fold(f32::MIN_POSITIVE, f32::max);
            for (relative, importance) in relative.iter_mut().zip(importance) {
                *relative = (importance / most).max(LEAST_IMPORTANCE);
            }
        }
        let columns = Columns { values, importance: &relative };
        let fits = choose_scales::<C>(self.isa, columns, &mut blocks);
        self.blocks[first / C::SPEC.block] = Some(Box::new((fits, blocks)));
    }

    fn round(&mut self, column: usize, targets: Lanes) -> Lanes {
        let (index, within) = (column / C::SPEC.block, column % C::SPEC.block);
        let (fits, blocks) = &mut **self.blocks[index].as_mut().expect("scales come first");
        let (codes, values) = fits[within / C::SPEC.group].round(&C::SPEC, targets);
        blocks.iter_mut().zip(codes).for_each(|(block, code)| block.codes[within] = code);
        values
    }

    fn finish(self: Box<Self>) -> Vec<Vec<u8>> {
        let row = |lane: usize| {
            let packed = self.blocks.iter().flatten().map(|both| C::pack(&both.1[lane]));
            bytemuck::cast_slice(&Vec::from_iter(packed)).to_vec()
        };
        (0..self.rows).map(row).collect()
    }
}
