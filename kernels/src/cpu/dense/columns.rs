//! The float product of rows that lie anywhere with a matrix that has been laid out for it.
//!
//! ```text
//! for each part of the depth, and each column or four of vectors:
//!     for each band of rows:
//!         totals[row] += row[k] * column[k], over k, in registers
//! ```
//!
//! Each output is one chain of additions in the order of the depth, however the work is cut up.
#![allow(clippy::needless_range_loop)]

use core::ops::Range;

use bytemuck::Zeroable;

use super::strided::Matrix;
use super::{Prefix, write_lanes};
use crate::cpu::float::Vector;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::format::LANES;

/// The rows of a band. Their totals, a column's vector and a value fill AVX2's sixteen registers.
pub const BAND: usize = 6;
/// The part of a column that stays in the level 1 cache.
const DEPTH: usize = 256;

/// Some neighbouring values of a row, from `at` places beyond its start.
#[derive(Clone, Copy)]
pub struct Run {
    pub at: usize,
    pub len: usize,
}

impl Run {
    /// The same values in as few runs as [`Columns::multiply`] allows.
    pub fn join(runs: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut joined = Vec::<Self>::new();
        for run in runs {
            match joined.last_mut() {
                Some(last) if last.at + last.len == run.at => last.len += run.len,
                _ => joined.push(run),
            }
        }
        let parts = |Self { at, len }| {
            (0..len)
                .step_by(DEPTH)
                .map(move |first| Self { at: at + first, len: DEPTH.min(len - first) })
        };
        joined.into_iter().flat_map(parts).collect()
    }
}

/// Values, where each row starts in them, and the runs that make a row.
type Rows<'a> = (&'a [f32], &'a [usize], &'a [Run]);

/// Rows that get their products through a [`Prefix`], of which it has their vectors.
pub struct Target<'a, 'b> {
    pub rows: &'a mut [&'b mut [f32]],
    pub vectors: &'a [[Vector; 2]],
    pub bounds: [f32; 2],
}

/// The right operand of a product, as columns that are one vector wide.
#[derive(Default)]
pub struct Columns {
    pub vectors: Vec<Vector>,
    pub depth: usize,
}

impl Columns {
    pub fn zeros(depth: usize, cols: usize) -> Self {
        Self { vectors: bytemuck::zeroed_vec(depth * cols.div_ceil(LANES)), depth }
    }

    pub fn fill(&mut self, isa: AnyIsa, matrix: Matrix<'_, f32>) {
        let ([depth, cols], [down, across]) = (matrix.dims, matrix.strides);
        self.depth = depth;
        self.vectors.resize(depth * cols.div_ceil(LANES), Vector::zeroed());
        for (first, column) in (0..cols).step_by(LANES).zip(self.vectors.chunks_exact_mut(depth)) {
            let (values, width) = (&matrix.values[first * across..], LANES.min(cols - first));
            if across == 1 && width == LANES {
                for (k, out) in column.iter_mut().enumerate() {
                    out.0.copy_from_slice(&values[k * down..][..LANES]);
                }
                continue;
            }
            if down == 1 && depth.is_multiple_of(4) {
                with_isa!(isa, isa => turn(isa, (values, across, width), column));
                continue;
            }
            for lane in 0..width {
                let values = &values[lane * across..];
                if down == 1 {
                    column.iter_mut().zip(values).for_each(|(out, &value)| out.0[lane] = value);
                } else {
                    (0..).zip(&mut *column).for_each(|(k, out)| out.0[lane] = values[k * down]);
                }
            }
        }
    }

    /// The products with some columns, row after row. A row is the `runs` from its start in `values` on.
    pub fn multiply<'a>(
        &self,
        isa: AnyIsa,
        rows: Rows<'_>,
        columns: Range<usize>,
        sums: &'a mut Vec<Vector>,
    ) -> &'a mut [Vector] {
        self.multiply_into(isa, rows, columns.clone(), sums, None);
        &mut sums[..rows.1.len() * columns.len()]
    }

    /// The same, where the products go to any `target`.
    pub fn multiply_into(
        &self,
        isa: AnyIsa,
        (values, starts, runs): Rows<'_>,
        columns: Range<usize>,
        sums: &mut Vec<Vector>,
        mut target: Option<Target<'_, '_>>,
    ) {
        let len = starts.len().next_multiple_of(BAND) * columns.len();
        sums.resize(sums.len().max(len), Vector::zeroed());
        let (mut rest, mut done) = (runs, 0);
        while !rest.is_empty() {
            let mut depth = 0;
            let fits = |run: &&Run| {
                depth += run.len;
                depth <= DEPTH
            };
            let runs = rest
                .split_off(..rest.iter().take_while(fits).count())
                .expect("they are among them");
            let target = target.take_if(|_| rest.is_empty());
            let mut pass =
                Pass { columns: self, values, starts, runs, done, range: columns.clone(), target };
            with_isa!(isa, isa => pass.all(isa, &mut sums[..len]));
            done += runs.iter().map(|run| run.len).sum::<usize>();
        }
    }
}

/// Gives each lane one of so many rows, four values at a time. The last row stands in for those beyond it.
fn turn<I: Isa>(isa: I, (values, stride, count): (&[f32], usize, usize), column: &mut [Vector]) {
    let (fours, mut rows) = (column.as_chunks_mut::<4>().0, [&[][..]; LANES]);
    for lane in 0..LANES {
        let row = &values[lane.min(count - 1) * stride..][..4 * fours.len()];
        rows[lane] = bytemuck::cast_slice::<_, [u8; 16]>(row);
    }
    isa.run(
        #[inline(always)]
        || {
            for (index, out) in fours.iter_mut().enumerate() {
                let mut own = [&rows[0][index]; LANES];
                for lane in 1..LANES {
                    own[lane] = &rows[lane][index];
                }
                let turned = isa.load_columns(own);
                for k in 0..4 {
                    out[k].0 = isa.store(isa.reinterpret(turned[k]));
                }
            }
        },
    );
}

/// A part of the depth, after `done` values of it.
struct Pass<'a, 'b> {
    columns: &'a Columns,
    values: &'a [f32],
    starts: &'a [usize],
    runs: &'a [Run],
    done: usize,
    range: Range<usize>,
    target: Option<Target<'a, 'b>>,
}

impl Pass<'_, '_> {
    fn all<I: Isa>(&mut self, isa: I, sums: &mut [Vector]) {
        let mut first = 0;
        while first < self.range.len() {
            first += match self.range.len() - first {
                4.. if const { I::VECTORS >= 32 } => self.some::<I, 4>(isa, first, sums),
                2.. if const { I::VECTORS >= 32 } => self.some::<I, 2>(isa, first, sums),
                _ => self.some::<I, 1>(isa, first, sums),
            };
        }
    }

    /// Takes `WIDTH` columns, and says so.
    fn some<I: Isa, const WIDTH: usize>(
        &mut self,
        isa: I,
        first: usize,
        sums: &mut [Vector],
    ) -> usize {
        let (depth, width) = (self.columns.depth, self.range.len());
        let vectors = &self.columns.vectors[(self.range.start + first) * depth..];
        let (values, runs, before) = (self.values, self.runs, self.done);
        let bands = self.starts.chunks(BAND).zip(sums.chunks_exact_mut(BAND * width));
        let mut target = self.target.as_mut().map(|target| {
            (target.rows.chunks_mut(BAND), &target.vectors[first..][..WIDTH], target.bounds)
        });
        isa.run(
            #[inline(always)]
            move || {
                for (starts, sums) in bands {
                    let mut totals = [[isa.splat(0.0); WIDTH]; BAND];
                    if before > 0 {
                        for row in 0..BAND {
                            for w in 0..WIDTH {
                                totals[row][w] = isa.load(&sums[row * width + first + w].0);
                            }
                        }
                    }
                    let mut done = before;
                    for &Run { at, len } in runs {
                        let (mut rows, mut columns) =
                            ([&values[..len]; BAND], [&vectors[..len]; WIDTH]);
                        for row in 0..BAND {
                            // The last row stands in for those beyond it.
                            rows[row] = &values[starts[row.min(starts.len() - 1)] + at..][..len];
                        }
                        for w in 0..WIDTH {
                            columns[w] = &vectors[w * depth + done..][..len];
                        }
                        for k in 0..len {
                            let mut right = [isa.splat(0.0); WIDTH];
                            for w in 0..WIDTH {
                                right[w] = isa.load(&columns[w][k].0);
                            }
                            for row in 0..BAND {
                                let left = isa.splat(rows[row][k]);
                                for w in 0..WIDTH {
                                    totals[row][w] = isa.mul_add(left, right[w], totals[row][w]);
                                }
                            }
                        }
                        done += len;
                    }
                    for row in 0..BAND {
                        for w in 0..WIDTH {
                            sums[row * width + first + w].0 = isa.store(totals[row][w]);
                        }
                    }
                    let Some((outs, prefixes, bounds)) = &mut target else { continue };
                    // Totals that lived on across the writes would be spilled in the loop above.
                    let (sums, prefixes) = (core::hint::black_box(&*sums), &prefixes[..WIDTH]);
                    for (row, out) in
                        outs.next().expect("each row has an output").iter_mut().enumerate()
                    {
                        for w in 0..WIDTH {
                            let total = isa.load(&sums[row * width + first + w].0);
                            write_lanes(
                                &mut out[(first + w) * LANES..],
                                Prefix::apply(isa, &prefixes[w], *bounds, total),
                            );
                        }
                    }
                }
            },
        );
        WIDTH
    }
}
