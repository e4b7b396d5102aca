//! What each family of formats needs on the CPU: conversions, and a way into the two kernels.

pub mod absmax;
pub(super) mod block;
mod block_rounder;
mod codebook;
pub(super) mod grouped;
mod plain;
mod rotated;
mod rounder;
pub mod scheme;
mod trellis;

use core::marker::PhantomData;
use core::ops::Range;

pub use rounder::{Rounder, TileRounder};

use super::float::Source;
use super::int8::IntegerKernel;
use super::isa::{AnyIsa, Dots, Isa};
use super::threads::{for_each_item, for_each_patch, threads_for};
use crate::format::{LANES, Product, TileMut};
use crate::{Error, Format, Result};

/// Gives some rows of the floats to encode.
pub type Floats<'a> = &'a (dyn Fn(Range<usize>) -> Result<Vec<f32>> + Sync);

/// A row's index, and its bytes in a file.
pub type Row<'a> = (usize, &'a [u8]);

/// A row's index, and its index in the buffer that it is copied from.
pub type Move = (usize, usize);

/// Takes a source of the float kernel, and whether its lines are the matrix's columns.
pub type SourceUser<'a, I> = &'a mut dyn FnMut(&dyn Source<I>, bool);

/// What a [`Rounder`] is to encode.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    /// With a row for each output.
    pub values: Floats<'a>,
    /// One for each input.
    pub importance: &'a [f32],
    /// Whether the layout has a row for each input instead.
    pub turned: bool,
}

/// A family's layout implements this. `convert.rs` says what each conversion must do.
pub trait CpuFamily {
    fn encode(&self, _isa: AnyIsa, _values: Floats<'_>, _buffer: &mut [u8]) -> Result<()> {
        unreachable!("callers check that the format has an encoder")
    }

    fn rounder<'a>(&'a self, _isa: AnyIsa, _: Subject<'_>) -> Result<Box<dyn Rounder + 'a>> {
        unreachable!("callers check that the format has codes and an encoder")
    }

    /// A family whose rows share scales replaces this. The others replace `place_rows`.
    fn read_file(&self, rows: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        if file.is_empty() {
            return Ok(());
        }
        self.place_rows(&Vec::from_iter(file.chunks_exact(file.len() / rows).enumerate()), buffer)
    }

    /// The rows come in ascending order.
    fn place_rows(&self, _rows: &[Row<'_>], _buffer: &mut [u8]) -> Result<()> {
        unreachable!("its rows share scales")
    }

    /// The rows come in ascending order.
    fn copy_rows(&self, _from: (&Self, &[u8]), _rows: &[Move], _buffer: &mut [u8]) {
        unreachable!("its rows share scales")
    }

    /// Fills a file of zeros that is not empty.
    fn write_file(&self, buffer: &[u8], file: &mut [u8]);

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]);

    /// Calls `body` with the matrix as a source of the float kernel, its inputs in the stored order.
    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>);

    /// The integer kernel for a product of `rows` rows, if there is one.
    fn integer_kernel<'a, D: Dots>(
        &'a self,
        _dots: D,
        _buffer: &'a [u8],
        _product: Product,
        _rows: usize,
    ) -> Option<Box<dyn IntegerKernel + 'a>> {
        None
    }
}

/// A matrix in memory, with its format as a type.
struct Typed<'a, M, C> {
    layout: &'a M,
    bytes: &'a [u8],
    format: PhantomData<C>,
}

impl<'a, M, C> Typed<'a, M, C> {
    fn new(layout: &'a M, bytes: &'a [u8]) -> Self {
        Self { layout, bytes, format: PhantomData }
    }
}

/// Calls `decode` with the index of each row that is wanted and its place in `out`, on all cores.
fn for_each_row(
    cols: usize,
    rows: Option<&[usize]>,
    out: &mut [f32],
    decode: &(dyn Fn(usize, &mut [f32]) + Sync),
) {
    let threads = threads_for(16 * out.len());
    for_each_patch(
        out,
        cols,
        [LANES, cols],
        threads,
        || (),
        |(), mut patch| {
            for index in patch.rows() {
                decode(rows.map_or(index, |rows| rows[index]), patch.row_mut(index));
            }
        },
    );
}

/// Writes rows into their tile, and gives the first that is not finite.
type TileFiller<'a, T> = &'a (dyn Fn(&[(usize, T)], &mut TileMut<'_>) -> Option<usize> + Sync);

/// Calls `fill` on each of a buffer's `tiles` that has some of `rows`, on all cores.
fn fill_tiles<'a, T: Sync>(
    tiles: impl Iterator<Item = TileMut<'a>>,
    rows: &[(usize, T)],
    cols: usize,
    fill: TileFiller<'_, T>,
) -> Option<usize> {
    let by_tile = rows.chunk_by(|a, b| a.0 / LANES == b.0 / LANES);
    let mut all = tiles.enumerate();
    let mut work: Vec<_> = by_tile
        .filter_map(|rows| {
            all.find(|(index, _)| *index == rows[0].0 / LANES).map(|(_, tile)| (rows, tile, None))
        })
        .collect();
    // A load comes here with one small chunk after another, too often for a hand-off to rayon.
    for_each_item(
        &mut work,
        threads_for(rows.len() * cols),
        || (),
        |(), (rows, tile, bad_row)| {
            *bad_row = fill(rows, tile);
        },
    );
    work.into_iter().find_map(|(.., bad_row)| bad_row)
}

/// For the layouts that are a file's bytes.
fn place_as_they_are(rows: &[Row<'_>], buffer: &mut [u8]) {
    for &(row, bytes) in rows {
        buffer[row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn copy_as_they_are(source: &[u8], len: usize, rows: &[Move], buffer: &mut [u8]) {
    for &(to, from) in rows {
        buffer[to * len..][..len].copy_from_slice(&source[from * len..][..len]);
    }
}

fn refuse_row(format: Format, not_finite: Option<usize>) -> Result<()> {
    not_finite.map_or(Ok(()), |row| Err(Error::NotFiniteData { format, row }))
}
