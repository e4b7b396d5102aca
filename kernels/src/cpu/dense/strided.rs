//! Tensors that are read where they lie.

use crate::format::{LANES, lanes};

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
pub struct Matrix<'a, T> {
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

/// A view as rows of the same length as the values that it meets.
pub(super) struct Operand<'a, T> {
    values: &'a [T],
    /// The length and the stride of the axes that make the rows, the innermost first.
    rows: Vec<(usize, usize)>,
    stride: usize,
}

impl<'a, T> Strided<'a, T> {
    /// Its axes from the innermost on, where neighbours that one stride can walk are one.
    pub(super) fn runs(&self) -> Vec<(usize, usize)> {
        let mut runs = Vec::<(usize, usize)>::new();
        for (&len, &stride) in
            self.dims.iter().zip(&self.strides).rev().filter(|(len, _)| **len > 1)
        {
            match runs.last_mut() {
                Some((inner, step)) if *inner * *step == stride => *inner *= len,
                _ => runs.push((len, stride)),
            }
        }
        runs
    }

    /// The most values at the end of its shape that one stride walks.
    pub(super) fn longest_row(&self) -> usize {
        self.runs().first().map_or(1, |&(len, _)| len)
    }

    /// `cols` divides its longest row.
    pub(super) fn in_rows(&self, cols: usize) -> Operand<'a, T> {
        let (mut rows, mut stride) = (self.runs(), 0);
        if let Some(first) = rows.first_mut() {
            assert!(first.0.is_multiple_of(cols), "a row of {cols} does not fit {:?}", self.dims);
            (stride, *first) = (first.1, (first.0 / cols, first.1 * cols));
        }
        rows.retain(|&(len, _)| len > 1);
        Operand { values: self.values, rows, stride }
    }
}

impl Strided<'_, u8> {
    /// Whether all memory from its first value to its last is zero.
    pub fn is_all_zeros(&self) -> bool {
        let last: usize =
            self.dims.iter().zip(&self.strides).map(|(len, stride)| (len - 1) * stride).sum();
        self.values[..=last].iter().all(|&one| one == 0)
    }
}

impl<'a, T: Copy> Operand<'a, T> {
    pub fn stride(&self) -> usize {
        self.stride
    }

    /// Whether all its rows are the same.
    pub fn has_one_row(&self) -> bool {
        self.rows.iter().all(|&(_, stride)| stride == 0)
    }

    /// Its values from this place on.
    #[inline(always)]
    pub fn at(&self, mut row: usize, col: usize) -> &'a [T] {
        let mut start = col * self.stride;
        if let Some((&(_, last), inner)) = self.rows.split_last() {
            for &(len, stride) in inner {
                (start, row) = (start + row % len * stride, row / len);
            }
            start += row * last;
        }
        &self.values[start..]
    }

    /// Replaces each of `out` by `op` of it and its own value, from this place on.
    #[inline(always)]
    pub fn combine(&self, [row, col]: [usize; 2], out: &mut [f32], op: impl Fn(f32, T) -> f32) {
        let values = self.at(row, col);
        match self.stride {
            0 => {
                let value = values[0];
                edit_each(out, |out| op(out, value));
            }
            1 => zip_each(out, values, op),
            stride => {
                for (out, values) in out.iter_mut().zip(values.chunks(stride)) {
                    *out = op(*out, values[0]);
                }
            }
        }
    }
}

/// Each turn of such a loop is a vector already. LLVM would else gather one lane from each of eight turns.
#[inline(always)]
pub(super) fn keep_turns_apart() {
    core::hint::black_box(());
}

/// Rows are often short, and the compiler's own loops would leave all of one to their slow ends.
#[inline(always)]
pub(super) fn edit_each(values: &mut [f32], edit: impl Fn(f32) -> f32) {
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    for x in whole {
        *x = lanes!(i => edit(x[i]));
        keep_turns_apart();
    }
    for x in rest {
        *x = edit(*x);
    }
}

#[inline(always)]
pub(super) fn zip_each<T: Copy>(values: &mut [f32], others: &[T], op: impl Fn(f32, T) -> f32) {
    let (others, last) = others[..values.len()].as_chunks::<LANES>();
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    for (x, y) in whole.iter_mut().zip(others) {
        *x = lanes!(i => op(x[i], y[i]));
        keep_turns_apart();
    }
    for (x, &y) in rest.iter_mut().zip(last) {
        *x = op(*x, y);
    }
}
