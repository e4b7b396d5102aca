//! Tensors that are read where they lie.

/// A view of a tensor. An axis that is broadcast has a stride of zero.
#[derive(Clone, Debug)]
pub struct Strided<'a, T> {
    /// From the view's first value on.
    pub values: &'a [T],
    pub dims: Vec<usize>,
    pub strides: Vec<usize>,
}

/// The last two axes of a [`Strided`] view.
#[derive(Clone, Copy)]
pub(super) struct Matrix<'a, T> {
    pub values: &'a [T],
    pub dims: [usize; 2],
    pub strides: [usize; 2],
}

impl<'a, T> Strided<'a, T> {
    /// The view with its first axes broadcast to `dims`, if they can be.
    pub fn broadcast(mut self, dims: &[usize]) -> Option<Self> {
        for ((own, stride), &len) in self.dims.iter_mut().zip(&mut self.strides).zip(dims) {
            match *own {
                1 => (*own, *stride) = (len, 0),
                other if other != len => return None,
                _ => {}
            }
        }
        Some(self)
    }

    /// The view from a row-major `index` over its first `axes` axes on.
    #[inline]
    pub(super) fn at(&self, axes: usize, mut index: usize) -> &'a [T] {
        let mut start = 0;
        for (len, stride) in self.dims[..axes].iter().zip(&self.strides[..axes]).rev() {
            (start, index) = (start + index % len * stride, index / len);
        }
        &self.values[start..]
    }

    pub(super) fn matrices(&self) -> usize {
        self.dims[..self.dims.len() - 2].iter().product()
    }

    pub(super) fn matrix(&self, index: usize) -> Matrix<'a, T> {
        let axes = self.dims.len() - 2;
        Matrix {
            values: self.at(axes, index),
            dims: [self.dims[axes], self.dims[axes + 1]],
            strides: [self.strides[axes], self.strides[axes + 1]],
        }
    }
}

impl<T: Copy> Matrix<'_, T> {
    pub fn transposed(mut self) -> Self {
        self.dims.reverse();
        self.strides.reverse();
        self
    }

    /// Replaces each of `out` by `op` of it and the value in its column of `row`.
    #[inline(always)]
    pub fn combine_row(&self, row: usize, out: &mut [f32], op: impl Fn(f32, T) -> f32) {
        let values = &self.values[row * self.strides[0]..];
        match self.strides[1] {
            0 => {
                let value = values[0];
                for out in out {
                    *out = op(*out, value);
                }
            }
            1 => {
                for (out, &value) in out.iter_mut().zip(values) {
                    *out = op(*out, value);
                }
            }
            stride => {
                for (col, out) in out.iter_mut().enumerate() {
                    *out = op(*out, values[col * stride]);
                }
            }
        }
    }
}
