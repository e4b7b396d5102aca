//! Copies codes and scales as they are, into another buffer or into the bytes of `TensorData`.

use burn_std::quantization::{QuantStore, global_scale_size};
use rayon::prelude::*;

use super::Reader;
use super::codes::{Codes, write_codes};
use super::gather::{fill, part_len, stretches};
use crate::cpu::threads::map_jobs;
use crate::format::scheme::{CODES_PADDED_TO, Gather, Transfer};
use crate::format::{LANES, SchemeLayout};

/// Carries out a transfer from `source`. Its box in `out` must hold zeros.
pub fn transfer(transfer: &Transfer, list: &[usize], source: &[u8], out: &mut [u8]) {
    let (reader, to) = (Reader::new(&transfer.from, source), &transfer.to);
    let (codes, rest) = out.split_at_mut(to.scales_at());
    let (scales, global) = rest.split_at_mut(to.global_at() - to.scales_at());
    copy_codes(&transfer.codes(to.pitch()), list, &reader, codes);
    if let Some(gather) = transfer.scales() {
        copy_scales(&gather, list, &reader, scales);
        global.copy_from_slice(&reader.global.to_le_bytes());
    }
}

fn copy_codes(gather: &Gather, list: &[usize], reader: &Reader<'_>, out: &mut [u8]) {
    let (bits, len, span) = (reader.spec.bits(), part_len(gather), gather.span());
    let (source, start) =
        (Codes { packed: reader.codes, bits }, span.start / CODES_PADDED_TO * CODES_PADDED_TO);
    let out = &mut out[start / 8 * bits..span.end.next_multiple_of(CODES_PADDED_TO) / 8 * bits];
    let scratch = len.min(out.len() * 8 / bits);
    let copy = |codes: &mut Vec<u8>, (index, out): (usize, &mut [u8])| {
        let first = start + index * len;
        let stretches = stretches(gather, list, first..first + out.len() * 8 / bits);
        fill(gather, list, &source, &stretches, codes);
        for stretch in stretches {
            let first = stretch.out.start / LANES * LANES;
            let codes = &mut codes[first..stretch.out.end.next_multiple_of(LANES)];
            write_codes(codes, first, bits, out);
            codes.fill(0);
        }
    };
    out.par_chunks_mut(len / 8 * bits).enumerate().for_each_init(|| vec![0; scratch], copy);
}

fn copy_scales(gather: &Gather, list: &[usize], reader: &Reader<'_>, out: &mut [u8]) {
    fn copy<const SIZE: usize>(gather: &Gather, list: &[usize], source: &[u8], out: &mut [u8])
    where
        [u8; SIZE]: bytemuck::Zeroable,
    {
        let (source, len, span) = (source.as_chunks::<SIZE>().0, part_len(gather), gather.span());
        map_jobs(out.as_chunks_mut().0[span.clone()].chunks_mut(len), |index, out| {
            let first = span.start + index * len;
            fill(gather, list, source, &stretches(gather, list, first..first + out.len()), out);
        });
    }
    match reader.spec.scale_bytes() {
        1 => copy::<1>(gather, list, reader.scales, out),
        2 => copy::<2>(gather, list, reader.scales, out),
        _ => copy::<4>(gather, list, reader.scales, out),
    }
}

/// Burn stores the packed axis innermost. Codes fill each word from its low bits up, and each line
/// ends with a whole word. The scales follow in the same order, and then any global scale.
pub fn to_file(layout: &SchemeLayout, buffer: &[u8], file: &mut [u8]) {
    let (scheme, reader, mut view) = (layout.scheme, Reader::new(layout, buffer), layout.clone());
    let (rest, global) = file.split_at_mut(file.len() - global_scale_size(&scheme));
    global.copy_from_slice(&reader.global.to_le_bytes()[..global.len()]);
    if layout.dims().contains(&0) {
        // Only a scale for the whole tensor is left.
        return rest.copy_from_slice(&reader.scales[..rest.len()]);
    }
    let (per_word, per_byte) = match scheme.store {
        QuantStore::Native => (1, 1),
        QuantStore::PackedU32(packed) | QuantStore::PackedNative(packed) => {
            if let Some(last) = view.axes.len().checked_sub(1) {
                view.axes.swap(last - packed, last);
            }
            (scheme.num_quants(), scheme.num_quants() / scheme.size_bits_stored().div_ceil(8))
        }
    };
    let [lines, len] = view.matrix();
    let (transfer, pitch) = (Transfer::of_all(view), len.next_multiple_of(per_word));
    let (out, scales) = rest.split_at_mut(lines * pitch / per_byte);
    copy_scales(&transfer.scales().expect("a block starts at the start"), &[], &reader, scales);

    let (gather, source) =
        (transfer.codes(pitch), Codes { packed: reader.codes, bits: reader.spec.bits() });
    let len = part_len(&gather);
    let copy = |codes: &mut Vec<u8>, (index, out): (usize, &mut [u8])| {
        let stretches = stretches(&gather, &[], index * len..index * len + out.len() * per_byte);
        if per_byte == 1 {
            fill(&gather, &[], &source, &stretches, out);
            if scheme.store == QuantStore::Native {
                out.iter_mut().for_each(|code| *code = reader.spec.widen(*code) as u8);
            }
            return;
        }
        codes.clear();
        codes.resize(out.len() * per_byte, 0);
        fill(&gather, &[], &source, &stretches, codes);
        join_neighbours(codes, out);
    };
    out.par_chunks_mut(len / per_byte).enumerate().for_each_init(Vec::new, copy);
}

/// Puts each two or four codes into one byte, the first one lowest.
fn join_neighbours(codes: &[u8], out: &mut [u8]) {
    if codes.len() == 2 * out.len() {
        for (out, &two) in out.iter_mut().zip(codes.as_chunks().0) {
            let two = u16::from_le_bytes(two);
            *out = (two | two >> 4) as u8;
        }
    } else {
        for (out, &four) in out.iter_mut().zip(codes.as_chunks().0) {
            let four = u32::from_le_bytes(four);
            *out = (four | four >> 6 | four >> 12 | four >> 18) as u8;
        }
    }
}
