//! Encodes groups: each takes the range, among some ever narrower ones, that leaves the least error.

use core::array::from_fn;
use core::ops::Range;

use crate::Result;
use crate::cpu::family::rounder::Grid;
use crate::cpu::family::{Floats, Subject};
use crate::cpu::float::cut;
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::map_jobs;
use crate::format::absmax::E4M3;
use crate::format::block::search::{clamp, ratio, round};
use crate::format::grouped::{Codes, GroupedRow, Numbers, Offset};
use crate::format::{Grouped, GroupedLayout, LANES, Lanes, lanes};

/// The ranges that a group of integers tries.
const TRIALS: usize = 20;

#[inline(always)]
fn top(format: Grouped) -> f32 {
    ((1 << format.bits()) - 1) as f32
}

/// The numbers whose codes reach from `low` to `high`, as they are stored.
fn spanning(format: Grouped, low: f32, high: f32) -> Numbers {
    let (zero, top) = (format.usual_zero(), top(format));
    let scale = format.scale.round(match format.codes {
        Codes::E4M3 => high.max(-low) / 448.0,
        Codes::Integers(_, Offset::Middle) => {
            (high / (top - f32::from(zero))).max(-low / f32::from(zero))
        }
        Codes::Integers(..) => (high - low) / top,
    });
    let usual = Numbers { scale, zero, bias: 0.0 };
    match format.offset() {
        Offset::Middle => usual,
        Offset::ZeroPoint => Numbers { zero: ratio(-low, scale).round().min(top) as u8, ..usual },
        Offset::Bias => Numbers { bias: format.scale.round(low), ..usual },
    }
}

/// One group of sixteen rows, given as its columns.
#[inline(always)]
fn search(format: Grouped, columns: &[Lanes], importance: &[f32]) -> [Numbers; LANES] {
    // Without a bias, zero is always among the levels.
    let start = if format.offset() == Offset::Bias { columns[0] } else { [0.0; LANES] };
    let (mut low, mut high) = (start, start);
    for column in columns {
        (low, high) = (lanes!(i => low[i].min(column[i])), lanes!(i => high[i].max(column[i])));
    }
    let (mut best, mut least) = (from_fn(|i| spanning(format, low[i], high[i])), [f32::MAX; LANES]);
    let (top, trials) = (top(format), if format.codes == Codes::E4M3 { 0 } else { TRIALS });
    for trial in 0..trials {
        let share = 1.0 - trial as f32 * (0.3 / top).min(0.03);
        let numbers: [_; LANES] = from_fn(|i| {
            let middle =
                if format.offset() == Offset::Bias { (low[i] + high[i]) / 2.0 } else { 0.0 };
            let [low, high] = [low[i], high[i]].map(|end| middle + share * (end - middle));
            spanning(format, low, high)
        });
        let (scale, bias) = (lanes!(i => numbers[i].scale), lanes!(i => numbers[i].bias));
        let (zero, inverse) =
            (lanes!(i => numbers[i].zero.into()), lanes!(i => ratio(1.0, scale[i])));
        let mut error = [0.0; LANES];
        for (column, weight) in columns.iter().zip(importance) {
            error = lanes!(i => {
                let target = column[i] - bias[i];
                let level = round(clamp(target * inverse[i], -zero[i], top - zero[i]));
                error[i] + weight * (target - level * scale[i]).powi(2)
            });
        }
        for i in 0..LANES {
            if error[i] < least[i] {
                (best[i], least[i]) = (numbers[i], error[i]);
            }
        }
    }
    best
}

/// The numbers of each group, for each of up to sixteen rows.
fn choose(
    isa: AnyIsa,
    layout: &GroupedLayout,
    rows: &[f32],
    importance: &[f32],
) -> Vec<Vec<Numbers>> {
    let mut chosen = vec![Vec::with_capacity(layout.groups()); rows.len() / layout.cols];
    let mut columns = vec![[0.0; LANES]; layout.group()];
    for group in cut(0..layout.cols, layout.group()) {
        for (lane, row) in rows.chunks_exact(layout.cols).enumerate() {
            columns.iter_mut().zip(&row[group.clone()]).for_each(|(out, &value)| out[lane] = value);
        }
        let (columns, importance) = (&columns[..group.len()], &importance[group]);
        let numbers = with_isa!(isa, isa => isa.run(
            #[inline(always)]
            || search(layout.format, columns, importance),
        ));
        chosen.iter_mut().zip(numbers).for_each(|(row, numbers)| row.push(numbers));
    }
    chosen
}

#[inline]
fn nearest(
    format: Grouped,
    Numbers { scale, zero, bias }: Numbers,
    values: &[f32],
    codes: &mut [u8],
) {
    match format.codes {
        Codes::E4M3 if scale == 0.0 => codes.fill(0),
        Codes::E4M3 => E4M3.encode(values, scale, codes),
        Codes::Integers(..) => {
            let (inverse, zero, top) = (ratio(1.0, scale), f32::from(zero), top(format));
            for (code, value) in codes.iter_mut().zip(values) {
                *code = round(clamp((value - bias) * inverse + zero, 0.0, top)) as u8;
            }
        }
    }
}

fn rows_of(layout: &GroupedLayout, tile: usize) -> Range<usize> {
    tile * LANES..layout.rows.min((tile + 1) * LANES)
}

/// What is encoded here keeps its inputs in their own order.
fn write_order(order: &mut [u8]) {
    order.as_chunks_mut().0.iter_mut().zip(0u32..).for_each(|(out, at)| *out = at.to_le_bytes());
}

pub fn encode(
    isa: AnyIsa,
    layout: &GroupedLayout,
    values: Floats<'_>,
    buffer: &mut [u8],
) -> Result<()> {
    write_order(&mut buffer[layout.order_at()..]);
    let (even, group) = (vec![1.0; layout.cols], layout.group());
    let encode = |index, mut tile| {
        let (values, mut row) = (values(rows_of(layout, index))?, GroupedRow::new(layout));
        let rows = choose(isa, layout, &values, &even).into_iter().zip(values.chunks(layout.cols));
        for (lane, (numbers, values)) in rows.enumerate() {
            let groups = values.chunks(group).zip(row.codes.chunks_mut(group));
            for ((values, codes), &numbers) in groups.zip(&numbers) {
                nearest(layout.format, numbers, values, codes);
            }
            row.numbers = numbers;
            layout.write_row(&mut tile, lane, &row);
        }
        Ok(())
    };
    map_jobs(layout.tiles_mut(buffer), encode).into_iter().collect()
}

/// Replaces the codes of a buffer, and keeps its scales.
pub fn round_again(layout: &GroupedLayout, values: Floats<'_>, buffer: &mut [u8]) -> Result<()> {
    let (before, group) = (buffer.to_vec(), layout.group());
    let round = |index, mut tile| {
        let (values, mut row) = (values(rows_of(layout, index))?, GroupedRow::new(layout));
        for (lane, values) in values.chunks(layout.cols).enumerate() {
            layout.read_numbers(&layout.tile(&before, index), lane, &mut row.numbers);
            let groups = values.chunks(group).zip(row.codes.chunks_mut(group));
            for ((values, codes), &numbers) in groups.zip(&row.numbers) {
                nearest(layout.format, numbers, values, codes);
            }
            layout.write_row(&mut tile, lane, &row);
        }
        Ok(())
    };
    map_jobs(layout.tiles_mut(buffer), round).into_iter().collect()
}

/// Rounds single values. All scales are chosen first, so columns may come in any order.
pub struct GroupedGrid<'a> {
    layout: &'a GroupedLayout,
    /// For each row.
    numbers: Vec<Vec<Numbers>>,
}

impl<'a> GroupedGrid<'a> {
    pub fn new(isa: AnyIsa, layout: &'a GroupedLayout, subject: Subject<'_>) -> Result<Self> {
        let tile = |index, _| {
            Ok(choose(isa, layout, &(subject.values)(rows_of(layout, index))?, subject.importance))
        };
        let tiles = map_jobs(0..layout.rows.div_ceil(LANES), tile);
        Ok(Self { layout, numbers: tiles.into_iter().collect::<Result<Vec<_>>>()?.concat() })
    }
}

impl Grid for GroupedGrid<'_> {
    fn cols(&self) -> usize {
        self.layout.cols
    }

    fn nearest(&self, row: usize, column: usize, target: f32) -> (u8, f32) {
        let (numbers, mut code) = (self.numbers[row][column / self.layout.group()], [0]);
        nearest(self.layout.format, numbers, &[target], &mut code);
        (code[0], self.layout.format.value(numbers, code[0]))
    }

    fn write(&self, codes: Vec<u8>, buffer: &mut [u8]) {
        let layout = self.layout;
        write_order(&mut buffer[layout.order_at()..]);
        let mut rows = codes.chunks(layout.cols).zip(&self.numbers);
        for mut tile in layout.tiles_mut(buffer) {
            for (lane, (codes, numbers)) in rows.by_ref().take(LANES).enumerate() {
                let row = GroupedRow { codes: codes.to_vec(), numbers: numbers.clone() };
                layout.write_row(&mut tile, lane, &row);
            }
        }
    }
}
