//! Transforms composed into one map, which says where each value of a source goes.
//!
//! A source is read once and in order, so the bytes that are hashed are the bytes that are used.

use core::ops::Range;

use burn::tensor::{DType, FloatDType};
use half::{bf16, f16};

use super::{Along, Transform};
use crate::checkpoint::file::Entry;
use crate::transformer::Pairing;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq)]
struct RoutedAxis {
    source: usize,
    len: usize,
    /// The source's position for each of its own, unless they are the same.
    picks: Option<Vec<usize>>,
}

impl RoutedAxis {
    fn source_position(&self, at: usize) -> usize {
        self.picks.as_ref().map_or(at, |picks| picks[at])
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    source: Vec<usize>,
    axes: Vec<RoutedAxis>,
    /// The position that is taken on each axis of the source that the result lacks.
    selected: Vec<usize>,
    /// The transforms that change values.
    arithmetic: Vec<Transform>,
    /// The shape of the filters that the result is a matrix of.
    pub filters: Option<Vec<usize>>,
}

impl Route {
    pub fn new(entry: &Entry) -> Self {
        let source = if entry.shape.is_empty() { vec![1] } else { entry.as_stored().shape.clone() };
        let axis = |(source, &len)| RoutedAxis { source, len, picks: None };
        let (mut axes, rank) = (Vec::from_iter(source.iter().enumerate().map(axis)), source.len());
        if entry.is_turned() {
            axes.swap(rank - 2, rank - 1);
        }
        Self { source, axes, selected: vec![0; rank], arithmetic: Vec::new(), filters: None }
    }

    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.len).collect()
    }

    /// The type that the values have, if they are changed.
    pub fn dtype(&self) -> Option<DType> {
        self.arithmetic.last().map(|last| {
            if let Transform::Cast(dtype) = last { (*dtype).into() } else { DType::F32 }
        })
    }

    /// Whether each row of the source is a row of the result, or no part of it.
    pub fn keeps_rows(&self) -> bool {
        self.axes
            .last()
            .is_some_and(|last| last.source + 1 == self.source.len() && last.picks.is_none())
    }

    pub fn moves_nothing(&self) -> bool {
        self.run_of_rows().is_some()
            && self.shape().iter().product::<usize>() == self.source.iter().product::<usize>()
    }

    /// The rows of the source that are the result, if they follow one another.
    pub fn run_of_rows(&self) -> Option<Range<usize>> {
        let (&cols, rows) =
            (self.source.last()?, self.shape().iter().rev().skip(1).product::<usize>());
        if !self.keeps_rows() || !self.axes.is_sorted_by_key(|axis| axis.source) {
            return None;
        }
        if self.source.contains(&0) {
            return Some(0..rows);
        }
        let first = self.source_index(0) / cols;
        (0..rows)
            .all(|row| self.source_index(row * cols) == (first + row) * cols)
            .then_some(first..first + rows)
    }

    /// The index in the source of the result's value with this index.
    pub fn source_index(&self, mut index: usize) -> usize {
        let mut positions = self.selected.clone();
        for axis in self.axes.iter().rev() {
            positions[axis.source] = axis.source_position(index % axis.len);
            index /= axis.len;
        }
        positions.iter().zip(&self.source).fold(0, |index, (at, len)| index * len + at)
    }

    /// The one scale of the source that is for all of the result.
    pub fn scale(&self, entry: &Entry) -> Option<f32> {
        match entry.scales() {
            [] => Some(1.0),
            &[scale] => Some(scale),
            scales => {
                self.axes.iter().all(|axis| axis.source > 0).then(|| scales[self.selected[0]])
            }
        }
    }

    /// Adds a transform. Of a split it takes the `part` with this index.
    pub fn then(&mut self, transform: &Transform, part: usize) -> Result<()> {
        let (rank, rows) = (self.axes.len(), self.axes[0].len);
        let per = |len: usize, parts: Option<usize>| {
            parts.filter(|&parts| parts > 0 && len.is_multiple_of(parts)).map(|parts| len / parts)
        };
        let fitted = match *transform {
            Transform::Cast(_) | Transform::AddOne | Transform::NegatedExp => {
                self.arithmetic.push(transform.clone());
                Some(())
            }
            Transform::Transpose => (rank >= 2).then(|| self.axes.swap(rank - 2, rank - 1)),
            Transform::Squeeze(axis) => (rank >= 2
                && axis < rank
                && self.axes[axis].len == 1
                && self.source[self.axes[axis].source] == 1)
                .then(|| drop(self.axes.remove(axis))),
            Transform::RegroupHeads { ref along, groups, per_group } => {
                let (axis, range) = match along {
                    Along::Rows => (0, 0..rows),
                    Along::RowRange(range) => (0, range.clone()),
                    Along::Columns => (rank - 1, 0..self.axes[rank - 1].len),
                };
                let len = self.axes[axis].len;
                per(range.len(), groups.checked_mul(per_group))
                    .filter(|_| range.start <= range.end && range.end <= len)
                    .map(|size| {
                        self.pick(axis, len, |at| {
                            if !range.contains(&at) {
                                return at;
                            }
                            let (head, within) =
                                ((at - range.start) / size, (at - range.start) % size);
                            range.start
                                + (head % groups * per_group + head / groups) * size
                                + within
                        });
                    })
            }
            Transform::Rope { heads, to } => per(rows, heads.checked_mul(2)).map(|half| {
                self.pick(0, rows, |at| {
                    let within = at % (2 * half);
                    at - within
                        + match to {
                            Pairing::Halves => within % half * 2 + within / half,
                            Pairing::Neighbours => within % 2 * half + within / 2,
                        }
                });
            }),
            Transform::SplitQueryGate { heads, .. } => per(rows, heads.checked_mul(2))
                .map(|size| self.pick(0, rows / 2, |at| (at / size * 2 + part) * size + at % size)),
            Transform::Select(position) => {
                (rank >= 2 && position < rows && !self.source.contains(&0)).then(|| {
                    let axis = self.axes.remove(0);
                    self.selected[axis.source] = axis.source_position(position);
                })
            }
            Transform::Split { axis, ref parts, turns } => {
                let sum = |parts: &[(String, usize)]| {
                    parts.iter().try_fold(0usize, |sum, (_, len)| {
                        sum.checked_add(*len).filter(|_| *len > 0)
                    })
                };
                let turn = self.axes.get(axis).and_then(|axis| per(axis.len, Some(turns)));
                turn.filter(|&turn| turn > 0 && Some(turn) == sum(parts)).map(|turn| {
                    let (start, len) = (sum(&parts[..part]).unwrap_or(0), parts[part].1);
                    self.pick(axis, turns * len, |at| at / len * turn + start + at % len);
                })
            }
        };
        fitted.ok_or_else(|| {
            Error::InvalidData(format!("{transform} does not fit the shape {:?}", self.shape()))
        })
    }

    fn pick(&mut self, axis: usize, len: usize, from: impl Fn(usize) -> usize) {
        // An empty tensor's other axes can be longer than any memory.
        let count = if self.source.contains(&0) { 0 } else { len };
        let RoutedAxis { picks, len: own_len, .. } = &mut self.axes[axis];
        *picks = Some(
            (0..count).map(from).map(|at| picks.as_ref().map_or(at, |picks| picks[at])).collect(),
        );
        *own_len = len;
    }

    pub fn compute(&self, values: &mut [f32]) {
        for transform in &self.arithmetic {
            let change: fn(f32) -> f32 = match transform {
                Transform::AddOne => |x| x + 1.0,
                Transform::NegatedExp => |x| -x.exp(),
                Transform::Cast(FloatDType::F16) => |x| f16::from_f32(x).to_f32(),
                Transform::Cast(FloatDType::BF16) => |x| bf16::from_f32(x).to_f32(),
                _ => continue,
            };
            values.iter_mut().for_each(|value| *value = change(*value));
        }
    }

    /// The source must not be empty.
    pub fn places(&self) -> Places {
        let mut offsets: Vec<_> = self.source.iter().map(|&len| vec![None; len]).collect();
        for (source, &position) in self.selected.iter().enumerate() {
            offsets[source][position] =
                self.axes.iter().all(|axis| axis.source != source).then_some(0);
        }
        let mut stride = 1;
        for axis in self.axes.iter().rev() {
            for at in 0..axis.len {
                offsets[axis.source][axis.source_position(at)] = Some(at * stride);
            }
            stride *= axis.len;
        }
        let columns = offsets.pop().filter(|_| !self.keeps_rows());
        Places { leading: offsets, columns }
    }
}

/// For each axis of the source, what each position adds to a value's index in the result.
pub struct Places {
    leading: Vec<Vec<Option<usize>>>,
    /// `None` if rows stay whole.
    pub columns: Option<Vec<Option<usize>>>,
}

impl Places {
    /// The rows of the source from the first that is used to the last.
    pub fn rows(&self) -> Range<usize> {
        let [first, last] = self.leading.iter().fold([0, 0], |[first, last], offsets| {
            let ends = [
                offsets.iter().position(Option::is_some),
                offsets.iter().rposition(Option::is_some),
            ];
            [(first, ends[0]), (last, ends[1])]
                .map(|(row, at)| row * offsets.len() + at.unwrap_or(0))
        });
        first..last + 1
    }

    /// The index in the result that a row of the source counts from, if it is used.
    pub fn row(&self, mut row: usize) -> Option<usize> {
        self.leading.iter().rev().try_fold(0, |start, offsets| {
            let at = row % offsets.len();
            row /= offsets.len();
            Some(start + offsets[at]?)
        })
    }
}
