//! Steps on their own, and copies from one order of axes to another.

use super::{Block, Half, Program, Step, Steps, Strided};
use crate::cpu::isa::{AnyIsa, Isa, with_isa};
use crate::cpu::threads::{for_each_patch, threads_for};
use crate::format::{LANES, lanes};

/// The values in a block.
const BLOCK: usize = 4 * 1024;
/// The width of a block that is read across an operand's rows, which keeps their lines in the cache.
const ACROSS: usize = 64;

/// Applies steps to `values` of these `dims`, which are first copied from any `source`.
pub fn map(
    isa: AnyIsa,
    source: Option<&Strided<'_, f32>>,
    steps: &Steps<'_>,
    dims: &[usize],
    values: &mut [f32],
) {
    if let Some(source) = source.filter(|_| steps.is_empty())
        && let [(channels @ ..LANES, _), (pixels @ LANES.., 1), ..] = source.runs()[..]
    {
        return interleave(source, [pixels, channels], values);
    }
    let has_rows = steps.iter().any(Step::needs_whole_rows);
    let mut cols = if has_rows { dims[dims.len() - 1] } else { values.len() };
    let (mut is_across, mut cost) = (false, 2);
    for step in steps {
        let mut of_mask = cols;
        let mut of_floats = |one: &Strided<'_, f32>| {
            cols = cols.min(one.longest_row());
            is_across |= one.in_rows(1).stride() > 1;
        };
        step.map_operands(&mut of_floats, |mask| of_mask = mask.longest_row());
        cols = cols.min(of_mask);
        cost += if matches!(step, Step::Curve(_) | Step::Softmax { .. }) { 16 } else { 1 };
    }
    cols = source.map_or(cols, |source| cols.min(source.longest_row()));
    let (program, source) = (Program::new(steps, cols), source.map(|source| source.in_rows(cols)));
    is_across |= source.as_ref().is_some_and(|source| source.stride() > 1);
    let width = cols.min(if has_rows {
        cols
    } else if is_across {
        ACROSS
    } else {
        BLOCK
    });
    let (size, threads) = ([BLOCK.div_ceil(width), width], threads_for(cost * values.len()));
    for_each_patch(
        values,
        cols,
        size,
        threads,
        || (),
        |(), mut patch| {
            let mut block = Block::of(&mut patch);
            if let Some(source) = &source {
                let [first, col] = block.corner;
                with_isa!(isa, isa => isa.run(#[inline(always)] || for (row, out) in (first..).zip(&mut block.rows) {
                    source.combine([row, col], out, |_, value| value);
                }));
            }
            program.apply(isa, &mut block);
        },
    );
}

/// Puts a picture's few channels last. Its pixels are too short to be taken as rows.
fn interleave(source: &Strided<'_, f32>, [pixels, channels]: [usize; 2], out: &mut [f32]) {
    let (source, threads) = (source.in_rows(channels), threads_for(2 * out.len()));
    let size = [1, BLOCK.next_multiple_of(channels)];
    for_each_patch(
        out,
        pixels * channels,
        size,
        threads,
        || (),
        |(), mut patch| {
            let (image, first) = (patch.rows().start, patch.cols().start / channels);
            for channel in 0..channels {
                let (values, out) =
                    (source.at(image * pixels + first, channel), patch.row_mut(image));
                out.chunks_exact_mut(channels)
                    .zip(values)
                    .for_each(|(out, &value)| out[channel] = value);
            }
        },
    );
}

/// Turns the bits of 16-bit floats into f32.
pub fn widen(isa: AnyIsa, half: Half, bits: &[u16], out: &mut [f32]) {
    let (len, threads) = (out.len(), threads_for(out.len()));
    for_each_patch(
        out,
        len,
        [1, 4 * BLOCK],
        threads,
        || (),
        |(), mut patch| {
            let (whole, rest) = bits[patch.cols()].as_chunks::<LANES>();
            let (outs, last) = patch.row_mut(0).as_chunks_mut::<LANES>();
            let (mut padded, mut wide) = ([[0; LANES]], [[0.0; LANES]]);
            padded[0][..rest.len()].copy_from_slice(rest);
            for (bits, outs) in [(whole, outs), (&padded, &mut wide)] {
                with_isa!(isa, isa => isa.run(#[inline(always)] || for (bits, out) in bits.iter().zip(outs) {
                    *out = match half {
                        Half::F16 => isa.store(isa.load_f16(bytemuck::cast_ref(bits))),
                        Half::BF16 => lanes!(i => f32::from_bits(u32::from(bits[i]) << 16)),
                    };
                }));
            }
            last.copy_from_slice(&wide[0][..last.len()]);
        },
    );
}

/// Puts matrices of so many `rows` side by side.
pub fn join_rows(parts: &[&[f32]], rows: usize, out: &mut [f32]) {
    let (cols, threads) = (out.len() / rows, threads_for(out.len()));
    for_each_patch(
        out,
        cols,
        [BLOCK.div_ceil(cols), cols],
        threads,
        || (),
        |(), mut patch| {
            for row in patch.rows() {
                let mut rest = patch.row_mut(row);
                for part in parts {
                    let len = part.len() / rows;
                    rest.split_off_mut(..len)
                        .expect("a row has every part")
                        .copy_from_slice(&part[row * len..][..len]);
                }
            }
        },
    );
}
