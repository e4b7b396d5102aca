//! Multiplies a single row by trellis codes, which does not pay back a panel.
//!
//! Levels go from the registers straight to the kernel's sums, so the result is the panel's to the bit.

use super::kernel::{Run, dot, operand, start};
use super::rounding::Step;
use crate::cpu::dense::{Prefix, write_lanes};
use crate::cpu::float::Vector;
use crate::cpu::isa::{Dots, Isa};
use crate::cpu::trellis::unpack::{Paths, quads, scales, with_bits};
use crate::cpu::unpack::QUADS;
use crate::format::{LANES, Line, TrellisLayout};

/// Fills `out` from the tiles from `first` on. Each run starts a step of theirs.
pub fn multiply<D: Dots>(
    dots: D,
    (levels, bytes, first): (&TrellisLayout, &[u8], usize),
    input: (&[Step], &[Run]),
    (prefixes, bounds): (&[[Vector; 2]], [f32; 2]),
    out: &mut [f32],
) {
    let isa = dots.isa();
    for ((index, out), prefix) in (first..).zip(out.chunks_mut(LANES)).zip(prefixes) {
        let (tile, format) = levels.tile(bytes, index);
        with_bits!(format, BITS => dots.run_dots(
            #[inline(always)]
            || {
                let total = total::<D, BITS>(dots, tile.lines.as_chunks().0, input);
                write_lanes(out, Prefix::apply(isa, prefix, bounds, isa.mul(total, isa.load(&scales(&tile)))));
            },
        ));
    }
}

#[inline(always)]
fn total<D: Dots, const BITS: usize>(
    dots: D,
    codes: &[[Line; BITS]],
    (steps, runs): (&[Step], &[Run]),
) -> <D::Isa as Isa>::Float {
    let isa = dots.isa();
    let (mut total, mut paths) = (isa.splat(0.0), Paths::before(isa, codes, 0));
    for run in runs {
        let len = if D::NARROW_SUMS { 1 } else { run.len.div_ceil(QUADS) };
        let inputs = &steps[run.at..][..len];
        // A dot product takes long, so two sums take turns. One in 16 bits only fits as a whole.
        let mut sums = [start(dots, &inputs[0]), dots.start_sum(isa.splat_int(0))];
        for (step, input) in (run.first / QUADS..).zip(inputs) {
            quads(
                isa,
                (codes, step),
                &mut paths,
                #[inline(always)]
                |quad, levels| {
                    let sum = &mut sums[if D::NARROW_SUMS { 0 } else { quad / 4 }];
                    *sum = dot(dots, *sum, operand(dots, levels), isa.splat_int(input.quads[quad]));
                },
            );
        }
        let sum = isa.add_int(dots.finish_sum(dots.carry(sums[0])), dots.finish_sum(sums[1]));
        total = isa.mul_add(isa.to_float(sum), isa.splat(inputs[0].scale), total);
    }
    total
}
