//! Turns an [`Assembly`]'s tensors into the rows of its format.

use core::ops::Range;

use burn_quant_kernels::cpu::cut;
use burn_quant_kernels::format::codecs::{MXFP4, NVFP4};
use burn_quant_kernels::format::grouped::{GroupedRow, Numbers, stream};
use burn_quant_kernels::format::{Block, BlockCodec, GroupedLayout, Layout};
use bytemuck::cast_slice_mut;
use rayon::prelude::*;

use crate::checkpoint::file::assembly::{Assembly, Floats, Integers, Offsets, Packing};
use crate::checkpoint::file::entry::Extent;
use crate::checkpoint::file::{Checkpoint, zeroed};
use crate::{Error, Format, Result};

/// The nibble of a word that holds each of eight outputs.
const SHUFFLED: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A matrix of words with rows of `cols`, turned.
fn turned(bytes: &[u8], cols: usize) -> Result<Vec<u8>> {
    let (words, mut out) = (bytes.as_chunks::<4>().0, zeroed::<u8>(bytes.len())?);
    let (rows, turned) = (words.len() / cols, out.as_chunks_mut::<4>().0);
    // A cache line's worth of columns at a time.
    for some in cut(0..cols, 16) {
        for (row, words) in words.chunks(cols).enumerate() {
            some.clone().for_each(|col| turned[col * rows + row] = words[col]);
        }
    }
    Ok(out)
}

/// Integers in memory, from which one output's can be had quickly.
pub struct Table {
    /// As [`Packing::Rows`] or [`Packing::SignedRows`], or with a row of words for each eight outputs.
    bytes: Vec<u8>,
    packing: Packing,
    bits: usize,
    row_bytes: usize,
}

impl Table {
    /// `dims` are the outputs, and the integers that each has.
    pub fn load(
        checkpoint: &Checkpoint,
        Integers(part, packing): &Integers,
        [outputs, len]: [usize; 2],
        bits: usize,
    ) -> Result<Self> {
        let (mut bytes, words) = (part.bytes(checkpoint)?, part.entry.matrix()[1]);
        if let Packing::Columns | Packing::ColumnsAcross | Packing::ShuffledRowsAcross = packing {
            bytes = turned(&bytes, words)?;
        }
        let (packing, row_bytes) = match packing {
            Packing::Rows | Packing::Columns => (Packing::Rows, bytes.len() / outputs),
            Packing::SignedRows => (*packing, len),
            Packing::ShuffledRowsAcross => (*packing, 4 * len),
            Packing::RowsAcross | Packing::RowsAcrossLessOne | Packing::ColumnsAcross => {
                let (mut all, mut line) = (zeroed(outputs * len)?, vec![0; outputs]);
                for (place, stream) in bytes.chunks(bytes.len() / len).enumerate() {
                    stream::unpack(stream, bits, &mut line);
                    if *packing == Packing::RowsAcrossLessOne {
                        add_one(&mut line, bits);
                    }
                    all[place..].iter_mut().step_by(len).zip(&line).for_each(|(a, b)| *a = *b);
                }
                return Ok(Self { bytes: all, packing: Packing::Rows, bits: 8, row_bytes: len });
            }
        };
        Ok(Self { bytes, packing, bits, row_bytes })
    }

    pub fn read(&self, output: usize, out: &mut [u8]) {
        if self.packing == Packing::ShuffledRowsAcross {
            let words = self.bytes[output / 8 * self.row_bytes..].as_chunks().0;
            for (out, &word) in out.iter_mut().zip(words) {
                *out = (u32::from_le_bytes(word) >> (4 * SHUFFLED[output % 8])) as u8 & 0xf;
            }
            return;
        }
        stream::unpack(&self.bytes[output * self.row_bytes..][..self.row_bytes], self.bits, out);
        if self.packing == Packing::SignedRows {
            out.iter_mut().for_each(|code| *code ^= 0x80);
        }
    }
}

/// GPTQModel takes one from all of a word's codes at once, so a zero borrows from its neighbour.
fn add_one(codes: &mut [u8], bits: usize) {
    for word in codes.chunks_mut(if 32 % bits == 0 { 32 / bits } else { 1 }) {
        word.iter_mut().fold(0, |carry, code| {
            let sum = u16::from(*code) + 1 + carry;
            *code = (sum % (1 << bits)) as u8;
            sum >> bits
        });
    }
}

/// It holds all of a layer's tensors but codes that lie row by row.
pub struct Reader<'a> {
    checkpoint: &'a Checkpoint,
    assembly: &'a Assembly,
    layout: Layout,
    codes: Option<Table>,
    scales: Vec<u8>,
    zero_points: Option<Table>,
    biases: Vec<u8>,
}

impl Assembly {
    fn streams_codes(&self) -> bool {
        matches!(self.codes.1, Packing::Rows | Packing::SignedRows)
    }

    /// The most that a [`Reader`] takes beside the rows that it is asked for.
    pub fn scratch_bytes(&self) -> usize {
        let codes = if self.streams_codes() { 0 } else { 2 * self.codes.0.extent.len };
        // Offsets are no larger than the scales, and are turned once.
        codes + 3 * self.scales.part.extent.len
    }
}

impl<'a> Reader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, assembly: &'a Assembly) -> Result<Self> {
        let layout = Layout::new(assembly.format, &assembly.shape)?;
        let table = |integers, dims| Table::load(checkpoint, integers, dims, assembly.bits());
        let codes = (!assembly.streams_codes()).then(|| table(&assembly.codes, layout.matrix()));
        let (zero_points, biases) = match (&assembly.offsets, &layout) {
            (Offsets::ZeroPoints(zeros), Layout::Grouped(layout)) => {
                (Some(table(zeros, [layout.rows, layout.groups()])?), Vec::new())
            }
            (Offsets::Biases(biases), _) => (None, biases.part.bytes(checkpoint)?),
            _ => (None, Vec::new()),
        };
        let (codes, scales) = (codes.transpose()?, assembly.scales.part.bytes(checkpoint)?);
        Ok(Self { checkpoint, assembly, layout, codes, scales, zero_points, biases })
    }

    /// Fills `out` with some rows, without any order.
    pub fn read(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let streamed;
        let (codes, first) = match &self.codes {
            Some(all) => (all, rows.start),
            None => {
                streamed = self.streamed(rows.clone())?;
                (&streamed, 0)
            }
        };
        let row_bytes = out.len() / rows.len();
        let filled = out.par_chunks_mut(row_bytes).enumerate().map(|(index, out)| {
            let (row, mut own) = (rows.start + index, vec![0; self.layout.matrix()[1]]);
            codes.read(first + index, &mut own);
            match &self.layout {
                Layout::Grouped(layout) => self.grouped(layout, row, own).pack(layout, out),
                _ => self.write_fp4(row, &own, out)?,
            }
            Ok(())
        });
        filled.find_first(Result::is_err).unwrap_or(Ok(()))
    }

    fn streamed(&self, rows: Range<usize>) -> Result<Table> {
        let Integers(part, packing) = &self.assembly.codes;
        let (row_bytes, mut bytes) = (part.extent.len / self.layout.matrix()[0], Vec::new());
        let offset = part.extent.offset + (rows.start * row_bytes) as u64;
        let extent = Extent { offset, len: rows.len() * row_bytes, ..part.extent };
        self.checkpoint.read_extent(extent, &mut bytes)?;
        Ok(Table { bytes, packing: *packing, bits: self.assembly.bits(), row_bytes })
    }

    /// The number for each of a row's groups.
    fn numbers<'b>(
        &self,
        floats: &'b Floats,
        bytes: &'b [u8],
        row: usize,
        groups: usize,
    ) -> impl Iterator<Item = f32> + 'b {
        let (shape, dtype) = (&self.assembly.shape, floats.stored_type());
        let outputs = shape[shape.len() - 2];
        let line = row / outputs * outputs.div_ceil(floats.rows) + row % outputs / floats.rows;
        // All the matrices of a stack may share one.
        let line = if floats.part.entry.values() == 1 { 0 } else { line };
        (0..groups).map(move |group| {
            let at = if floats.is_turned { group * outputs + line } else { line * groups + group };
            match dtype {
                Some(dtype) => dtype.read(&bytes[at * dtype.bytes()..]) / floats.divisor,
                // The smallest is subnormal, and the largest comes out as an infinity.
                None => f32::from_bits((u32::from(bytes[at]) << 23).max(1 << 22)),
            }
        })
    }

    fn grouped(&self, layout: &GroupedLayout, row: usize, mut codes: Vec<u8>) -> GroupedRow {
        let Assembly { scales, offsets, order, .. } = self.assembly;
        let mut zeros = vec![layout.format.usual_zero(); layout.groups()];
        self.zero_points.iter().for_each(|table| table.read(row, &mut zeros));
        let both = self.numbers(scales, &self.scales, row, zeros.len()).zip(zeros);
        let mut numbers =
            Vec::from_iter(both.map(|(scale, zero)| Numbers { scale, zero, bias: 0.0 }));
        if let Offsets::Biases(biases) = offsets {
            let biases = self.numbers(biases, &self.biases, row, numbers.len());
            numbers.iter_mut().zip(biases).for_each(|(numbers, bias)| numbers.bias = bias);
        }
        if !order.is_empty() {
            codes.clone().into_iter().zip(order).for_each(|(code, &at)| codes[at as usize] = code);
        }
        GroupedRow { codes, numbers }
    }

    fn write_fp4(&self, row: usize, codes: &[u8], out: &mut [u8]) -> Result<()> {
        fn write<C: BlockCodec>(codes: &[u8], scales: &[u8], out: &mut [u8]) {
            let each = codes.chunks(C::SPEC.block).zip(scales.chunks(C::SPEC.groups()));
            for ((codes, scales), out) in each.zip(cast_slice_mut::<_, C>(out)) {
                let mut block = Block { scale: [scales[0], 0], ..Block::EMPTY };
                block.codes[..codes.len()].copy_from_slice(codes);
                block.sub_scales[..scales.len()].copy_from_slice(bytemuck::cast_slice(scales));
                *out = C::pack(&block);
            }
        }

        let (format, len) = (self.assembly.format, self.scales.len() / self.layout.matrix()[0]);
        let scales = &self.scales[row * len..][..len];
        // GGUF's formats would read a NaN or a sign in a scale as something else.
        if scales.iter().any(|&scale| scale >= if format == Format::MXFP4 { 0xff } else { 0x7f }) {
            return Err(Error::InvalidData(format!(
                "row {row} has a scale that is NaN or negative"
            )));
        }
        match format {
            Format::MXFP4 => write::<MXFP4>(codes, scales, out),
            _ => write::<NVFP4>(codes, scales, out),
        }
        Ok(())
    }
}
