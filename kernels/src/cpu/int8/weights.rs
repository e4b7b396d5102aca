//! What the integer kernel asks of a format.

use super::{Pair, Step};
use crate::cpu::float::Vector;
use crate::format::Tile;

/// Where the kernel gets its weights, two tiles at a time.
pub trait Weights: Sync {
    /// The outputs and inputs.
    fn extent(&self) -> [usize; 2];

    /// The tiles from `first` on, which may be built in `scratch`. Past the end any tile will do.
    fn pair<'a>(&'a self, first: usize, scratch: &'a mut Vec<Vector>) -> [Tile<'a>; 2];

    /// One row's outputs for the same tiles, if it is faster without them. Only for narrow levels.
    fn times_row(&self, _first: usize, _input: &[Step]) -> Option<Pair> {
        None
    }

    /// How many bytes beyond a tile's codes and headers those of the next pair lie.
    fn ahead(&self) -> (usize, usize) {
        (0, 0)
    }

    /// As [`IntegerKernel::order`](super::IntegerKernel::order).
    fn order(&self) -> Option<&[u32]> {
        None
    }
}
