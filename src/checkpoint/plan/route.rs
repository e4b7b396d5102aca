//! Transforms composed into one map, which says where each value of a source goes.
//!
//! A source is read once and in order, so the bytes that are hashed are the bytes that are used.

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

#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    source: Vec<usize>,
    axes: Vec<RoutedAxis>,
    /// The transforms that change values.
    arithmetic: Vec<Transform>,
}

impl Route {
    pub fn new(entry: &Entry) -> Self {
        let source = if entry.shape.is_empty() { vec![1] } else { entry.shape.clone() };
        let axes = source
            .iter()
            .enumerate()
            .map(|(source, &len)| RoutedAxis { source, len, picks: None })
            .collect();
        Self { source, axes, arithmetic: Vec::new() }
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
        self.keeps_rows()
            && self.axes.is_sorted_by_key(|axis| axis.source)
            && self.axes.iter().all(|axis| axis.picks.is_none())
    }

    /// Adds a transform. Of a split it takes the query, or with `gate` the gate.
    pub fn then(&mut self, transform: &Transform, gate: bool) -> Result<()> {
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
            Transform::SplitQueryGate { heads, .. } => {
                per(rows, heads.checked_mul(2)).map(|size| {
                    self.pick(0, rows / 2, |at| {
                        (at / size * 2 + usize::from(gate)) * size + at % size
                    })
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
        let mut offsets: Vec<_> =
            self.source.iter().map(|&len| vec![(len == 1).then_some(0); len]).collect();
        let mut stride = 1;
        for axis in self.axes.iter().rev() {
            for at in 0..axis.len {
                offsets[axis.source][axis.picks.as_ref().map_or(at, |picks| picks[at])] =
                    Some(at * stride);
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
    /// The index in the result that a row of the source counts from, if it is used.
    pub fn row(&self, mut row: usize) -> Option<usize> {
        self.leading.iter().rev().try_fold(0, |start, offsets| {
            let at = row % offsets.len();
            row /= offsets.len();
            Some(start + offsets[at]?)
        })
    }
}
