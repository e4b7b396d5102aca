//! Layout ops, for any backend.
//!
//! A move that a view can express costs nothing. Every other one is the float op, applied to the
//! values and to the scale of each value. Wherever a new block turns out to have one scale it keeps
//! its codes, so no op needs a rule of its own for when blocks stay whole.

use burn::backend::quantization::QuantScheme;
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{FloatDType, Shape, Slice, TensorMetadata};

use super::{PackedBackend, PackedTensor};
use crate::error::or_panic;
use crate::format::Grid;
use crate::format::grid::swap_order;
use crate::ops::Part;

impl<B: PackedBackend> PackedTensor<B> {
    fn global(&self) -> FloatTensor<B> {
        B::packed_global(self.words.clone(), self.grid.clone())
    }

    /// Packs what `moved` gives for the values and for their scales.
    fn repack(
        scheme: QuantScheme,
        global: FloatTensor<B>,
        moved: impl Fn(Part) -> FloatTensor<B>,
    ) -> Self {
        let values = moved(Part::Values(FloatDType::F32));
        let grid = or_panic(Grid::new(&scheme, &values.shape()), "a layout op");
        Self {
            words: B::packed_encode_moved(values, grid.clone(), moved(Part::Scales), global),
            grid,
        }
    }

    fn moved_into(
        &self,
        scheme: QuantScheme,
        op: impl Fn(FloatTensor<B>) -> FloatTensor<B>,
    ) -> Self {
        Self::repack(scheme, self.global(), |part| op(self.decode(part)))
    }

    /// Applies an op that keeps the axes' meaning and leaves positive numbers as they are.
    pub(super) fn moved(&self, op: impl Fn(FloatTensor<B>) -> FloatTensor<B>) -> Self {
        self.moved_into(self.grid.scheme, op)
    }

    pub(super) fn permute(&self, order: &[usize]) -> Self {
        match self.grid.permuted(order) {
            Some(grid) => self.view(grid),
            None => self.moved_into(self.grid.permuted_scheme(order).0, |floats| {
                B::float_permute(floats, order)
            }),
        }
    }

    pub(super) fn swap_dims(&self, a: usize, b: usize) -> Self {
        self.permute(&swap_order(self.rank(), a, b))
    }

    pub(super) fn reshape(&self, shape: Shape) -> Self {
        let own = self.shape();
        assert_eq!(own.num_elements(), shape.num_elements(), "cannot reshape {own} to {shape}");
        match self.grid.reshaped(&shape) {
            Some(grid) => self.view(grid),
            None => {
                let scheme = self.grid.reshaped_scheme(shape.num_dims());
                self.moved_into(scheme, |floats| B::float_reshape(floats, shape.clone()))
            }
        }
    }

    /// Decodes only the blocks that the slices touch.
    pub(super) fn slice(&self, slices: &[Slice]) -> Self {
        let (mut grid, mut rest) = (self.grid.clone(), Vec::new());
        for (index, (slice, axis)) in slices.iter().zip(&self.grid.axes).enumerate() {
            let range = slice.to_range(axis.len);
            let range = range.start.min(range.end)..range.end;
            let in_one_block = range.end <= axis.block_end(range.start);
            let start =
                if in_one_block { range.start } else { range.start / axis.block * axis.block };
            grid = grid.window(index, start..range.end);
            rest.push(Slice::with_step((range.start - start) as isize, None, slice.step));
        }
        self.view(grid).moved(|floats| B::float_slice(floats, &rest))
    }

    /// Decodes only the positions that `indices` names.
    pub(super) fn select(&self, dim: usize, indices: IntTensor<B>) -> Self {
        let mut grid = self.grid.clone();
        grid.axes.swap(0, dim);
        let layout = self.view(grid).layout();
        Self::repack(self.grid.scheme, self.global(), |part| {
            B::float_swap_dims(
                B::packed_rows(self.words.clone(), layout.clone(), indices.clone(), part),
                0,
                dim,
            )
        })
    }

    pub(super) fn gather(&self, dim: usize, indices: &IntTensor<B>) -> Self {
        self.moved(|floats| B::float_gather(dim, floats, indices.clone()))
    }

    /// The one value, as a vector, that `find` picks out of all of them flattened.
    pub(super) fn pick(&self, find: impl FnOnce(FloatTensor<B>) -> IntTensor<B>) -> Self {
        let flatten = |floats| B::float_reshape(floats, Shape::new([self.shape().num_elements()]));
        let index = find(flatten(self.values()));
        self.moved_into(self.grid.reshaped_scheme(1), |floats| {
            B::float_gather(0, flatten(floats), index.clone())
        })
    }

    /// The result takes the first tensor's scheme.
    pub(super) fn cat(tensors: &[Self], dim: usize) -> Self {
        let first = tensors.first().expect("cat needs a tensor");
        let joined =
            |part| B::float_cat(tensors.iter().map(|tensor| tensor.decode(part)).collect(), dim);
        if tensors.iter().any(|tensor| tensor.grid.coding() != first.grid.coding()) {
            return or_panic(
                Self::encode(joined(Part::Values(FloatDType::F32)), &first.grid.scheme, true),
                "cat",
            );
        }
        // Under the largest global scale, every block's scale fits its type.
        let global = B::float_max(B::float_cat(tensors.iter().map(Self::global).collect(), 0));
        Self::repack(first.grid.scheme, global, joined)
    }
}
