//! Encodes a block format column by column. A block's scales are searched when its turn comes.

use core::marker::PhantomData;

use super::rounder::{Rounder, TileRounder};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::known::{HasSpec, Known, with_spec};
use crate::format::block::MAX_BLOCK;
use crate::format::block::search::{self, Columns, Fits};
use crate::format::{
    Block, BlockCodec, BlockLayout, LANES, Lanes, Tile, TileMut, with_block_codec,
};

/// The least that a column counts beside the most important of its group. The search subtracts
/// sums in f32, which would lose the others.
const LEAST_IMPORTANCE: f32 = 1e-3;

#[inline(never)]
pub fn choose_scales<C: BlockCodec>(
    isa: AnyIsa,
    columns: Columns<'_>,
    blocks: &mut [Block; LANES],
) -> Fits {
    fn on<I: Isa, C: BlockCodec>(
        isa: I,
        columns: Columns<'_>,
        blocks: &mut [Block; LANES],
    ) -> Fits {
        with_spec!(I, Known::<C>::SPEC, spec => run_search(isa, spec, columns, blocks))
    }
    with_isa!(isa, isa => on::<_, C>(isa, columns, blocks))
}

/// It is large, so sets that differ only in their dot products share it.
#[inline(never)]
fn run_search(
    isa: impl Isa,
    spec: impl HasSpec,
    columns: Columns<'_>,
    blocks: &mut [Block; LANES],
) -> Fits {
    isa.run(
        #[inline(always)]
        || search::choose_scales(&spec, columns, blocks),
    )
}

pub struct BlockRounder<'a> {
    pub isa: AnyIsa,
    pub layout: &'a BlockLayout,
}

impl Rounder for BlockRounder<'_> {
    fn tile<'a>(&'a self, rows: &'a [usize]) -> Box<dyn TileRounder + 'a> {
        let (isa, layout, rows) = (self.isa, self.layout, rows.len());
        let blocks = (0..layout.blocks()).map(|_| None).collect();
        with_block_codec!(layout.format, C => {
            Box::new(BlockTile::<C> { isa, layout, rows, blocks, format: PhantomData })
        })
    }

    fn fill(&self, rows: Vec<u8>, buffer: &mut [u8]) {
        let (spec, mut rows) =
            (self.layout.format.spec(), rows.chunks(rows.len() / self.layout.rows));
        for mut tile in self.layout.tiles_mut(buffer) {
            for (lane, row) in rows.by_ref().take(LANES).enumerate() {
                tile.write_lane(&spec, lane, row);
            }
        }
    }
}

/// One block of each row.
type Scaled = (Fits, [Block; LANES]);

struct BlockTile<'a, C> {
    isa: AnyIsa,
    layout: &'a BlockLayout,
    rows: usize,
    /// Those along a row that have their scales.
    blocks: Vec<Option<Box<Scaled>>>,
    format: PhantomData<C>,
}

impl<C: BlockCodec> TileRounder for BlockTile<'_, C> {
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
        rows_of(self.layout, &self.blocks, self.rows)
    }
}

/// The first `rows` rows of a tile, each as [`Tile::read_lane`] gives it.
fn rows_of(layout: &BlockLayout, blocks: &[Option<Box<Scaled>>], rows: usize) -> Vec<Vec<u8>> {
    let (spec, sizes) = (layout.format.spec(), layout.tile_bytes());
    let mut bytes = vec![0; sizes.0 + sizes.1];
    let mut tile = TileMut::all(&mut bytes, LANES, sizes).next().expect("there is one tile");
    for (index, both) in blocks.iter().flatten().enumerate() {
        for (lane, block) in both.1.iter().enumerate() {
            tile.write(&spec, lane, index, block);
        }
    }
    let tile = Tile::new(&bytes[..sizes.0], &bytes[sizes.0..]);
    let row = |lane: usize| {
        let mut row = Vec::with_capacity(bytes.len() / LANES);
        tile.read_lane(&spec, lane, &mut row);
        row
    };
    (0..rows).map(row).collect()
}
