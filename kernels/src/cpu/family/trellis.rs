//! The levels of a trellis format, without the rotation before them.

use core::ops::Range;

use super::{CpuFamily, Move, SourceUser, Typed, fill_tiles};
use crate::Result;
use crate::cpu::float::{Source, Vector, cut};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::cpu::trellis::unpack;
use crate::cpu::unpack::QUADS;
use crate::format::grouped::GroupedRow;
use crate::format::{GroupedLayout, LANES, Line, STEP, TrellisLayout};

/// The steps that are unpacked at a time for the float kernel.
const STEPS: usize = 8;

impl TrellisLayout {
    /// A row's scale and its levels plus 128. The last argument keeps the last tile that was unpacked, with its index.
    fn levels_of(
        &self,
        buffer: &[u8],
        row: usize,
        (index, bytes): &mut (Option<usize>, Vec<Line>),
    ) -> (f32, Vec<u8>) {
        let ((tile, format), steps) = (self.tile(buffer, row / LANES), self.cols.div_ceil(STEP));
        if index.replace(row / LANES) != *index {
            bytes.resize(steps * QUADS, [0; 64]);
            with_isa!(AnyIsa::selected(), isa => unpack::steps(isa, format, tile.lines, 0..steps, bytes));
        }
        (
            unpack::scales(&tile)[row % LANES],
            bytes.iter().flat_map(|line| line.as_chunks::<4>().0[row % LANES]).collect(),
        )
    }

    /// As [`CpuFamily::copy_rows`], into the levels of `rotated8`.
    pub(super) fn copy_as_bytes(
        &self,
        bytes: &[u8],
        rows: &[Move],
        layout: &GroupedLayout,
        buffer: &mut [u8],
    ) {
        fill_tiles(layout.tiles_mut(buffer), rows, self.cols, &|rows, tile| {
            let (mut row, mut last) = (GroupedRow::new(layout), Default::default());
            for &(to, from) in rows {
                let (scale, levels) = self.levels_of(bytes, from, &mut last);
                row.numbers[0].scale = scale;
                row.codes.iter_mut().zip(levels).for_each(|(code, level)| *code = level);
                layout.write_row(tile, to % LANES, &row);
            }
            None
        });
    }
}

impl CpuFamily for TrellisLayout {
    fn read_file(&self, _: usize, file: &[u8], buffer: &mut [u8]) -> Result<()> {
        let rows = Vec::from_iter(self.file_rows(file).enumerate());
        fill_tiles(self.tiles_mut(buffer), &rows, self.cols / 8, &|rows, tile| {
            rows.iter().for_each(|&(row, bytes)| Self::write_row(tile, row % LANES, bytes));
            None
        });
        Ok(())
    }

    fn copy_rows(&self, (source, bytes): (&Self, &[u8]), rows: &[Move], buffer: &mut [u8]) {
        fill_tiles(self.tiles_mut(buffer), rows, self.cols / 8, &|rows, tile| {
            for &(to, from) in rows {
                assert_eq!(self.format_of(to), source.format_of(from), "a row keeps its grade");
                let mut row = Vec::new();
                source.read_row(bytes, from, &mut row);
                Self::write_row(tile, to % LANES, &row);
            }
            None
        });
    }

    fn write_file(&self, buffer: &[u8], mut file: &mut [u8]) {
        let mut row = Vec::new();
        for index in 0..self.rows {
            row.clear();
            self.read_row(buffer, index, &mut row);
            file.split_off_mut(..row.len()).expect("it has every row").copy_from_slice(&row);
        }
    }

    fn decode_rows(&self, buffer: &[u8], rows: Option<&[usize]>, out: &mut [f32]) {
        let threads = threads_for(4 * out.len());
        for_each_patch(
            out,
            self.cols,
            [LANES, self.cols],
            threads,
            Default::default,
            |last, mut patch| {
                for index in patch.rows() {
                    let (scale, levels) =
                        self.levels_of(buffer, rows.map_or(index, |rows| rows[index]), last);
                    patch
                        .row_mut(index)
                        .iter_mut()
                        .zip(levels)
                        .for_each(|(out, level)| *out = scale * (f32::from(level) - 128.0));
                }
            },
        );
    }

    fn with_source<I: Isa>(&self, buffer: &[u8], body: SourceUser<'_, I>) {
        body(&Typed::<_, ()>::new(self, buffer), true);
    }
}

/// A line is a column of the matrix.
impl<I: Isa> Source<I> for Typed<'_, TrellisLayout, ()> {
    fn extent(&self) -> [usize; 2] {
        [self.layout.cols, self.layout.rows]
    }

    fn runs_down(&self) -> bool {
        true
    }

    fn decode(
        &self,
        isa: I,
        lines: Range<usize>,
        vectors: Range<usize>,
        out: &mut [Vector],
        stride: usize,
    ) {
        let mut bytes = [[0; 64]; STEPS * QUADS];
        for (column, index) in vectors.enumerate() {
            let (tile, format) = self.layout.tile(self.bytes, index);
            let mut scales = unpack::scales(&tile);
            scales[LANES.min(self.layout.rows - index * LANES)..].fill(0.0);
            for cols in cut(lines.clone(), STEPS * STEP) {
                unpack::steps(
                    isa,
                    format,
                    tile.lines,
                    cols.start / STEP..cols.end.div_ceil(STEP),
                    &mut bytes,
                );
                let outs =
                    out[(cols.start - lines.start) * stride + column..].iter_mut().step_by(stride);
                isa.run(
                    #[inline(always)]
                    || {
                        for (col, out) in (0..cols.len()).zip(outs) {
                            let four =
                                isa.xor(isa.load_int(&bytes[col / 4]), isa.splat_int(0x8080_8080));
                            let level = isa
                                .shift_right(isa.shift_left(four, 24 - 8 * (col as u32 % 4)), 24);
                            out.0 = isa.store(isa.mul(isa.to_float(level), isa.load(&scales)));
                        }
                    },
                );
            }
        }
    }
}
