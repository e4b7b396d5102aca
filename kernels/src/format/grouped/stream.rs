//! Codes laid end to end, the first in the lowest bits.

/// Fills `codes` from the start of `bytes`.
pub fn unpack(bytes: &[u8], bits: usize, codes: &mut [u8]) {
    match bits {
        8 => codes.copy_from_slice(&bytes[..codes.len()]),
        4 if codes.len().is_multiple_of(2) => {
            for (two, byte) in codes.as_chunks_mut().0.iter_mut().zip(bytes) {
                *two = [byte & 0xf, byte >> 4];
            }
        }
        _ => {
            for (codes, bytes) in codes.chunks_mut(8).zip(bytes.chunks(bits)) {
                let word = bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
                for (index, code) in codes.iter_mut().enumerate() {
                    *code = (word >> (index * bits) & ((1 << bits) - 1)) as u8;
                }
            }
        }
    }
}

/// The inverse of [`unpack`].
pub fn pack(codes: &[u8], bits: usize, bytes: &mut [u8]) {
    match bits {
        8 => bytes[..codes.len()].copy_from_slice(codes),
        4 if codes.len().is_multiple_of(2) => {
            for (byte, [low, high]) in bytes.iter_mut().zip(codes.as_chunks().0) {
                *byte = low | high << 4;
            }
        }
        _ => {
            for (codes, bytes) in codes.chunks(8).zip(bytes.chunks_mut(bits)) {
                let word = codes.iter().rev().fold(0, |word, &code| word << bits | u64::from(code));
                bytes.iter_mut().zip(word.to_le_bytes()).for_each(|(out, byte)| *out = byte);
            }
        }
    }
}
