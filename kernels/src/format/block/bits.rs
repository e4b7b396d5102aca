//! How GGUF's blocks spread codes over bytes.

/// Adds `BITS` bits to each code, `at` bits up. The low bits of all bytes serve the first codes,
/// the next bits the next codes, and so on.
#[inline(always)]
pub fn spread<const BITS: usize>(bytes: &[u8], at: usize, codes: &mut [u8]) {
    for (field, codes) in codes.chunks_exact_mut(bytes.len()).take(8 / BITS).enumerate() {
        // Eight at a time, since the compiler leaves a loop over bytes as it is.
        for (codes, bytes) in codes.chunks_mut(8).zip(bytes.chunks(8)) {
            let bits = eight(bytes) >> (BITS * field) & low_bits(BITS);
            let word = if at == 0 { bits } else { eight(codes) | bits << at };
            codes.copy_from_slice(&word.to_le_bytes()[..bytes.len()]);
        }
    }
}

/// Up to eight bytes as a word.
#[inline(always)]
pub fn eight(bytes: &[u8]) -> u64 {
    let mut word = [0; 8];
    word[..bytes.len()].copy_from_slice(bytes);
    u64::from_le_bytes(word)
}

/// A mask for the low bits of each byte.
#[inline(always)]
pub const fn low_bits(bits: usize) -> u64 {
    ((1 << bits) - 1) * 0x0101_0101_0101_0101
}

/// The inverse of [`spread`].
#[inline(always)]
pub fn gather<const BITS: usize, const N: usize>(codes: &[u8], at: usize) -> [u8; N] {
    let mut bytes = [0; N];
    for (field, codes) in codes.chunks_exact(N).take(8 / BITS).enumerate() {
        for (byte, code) in bytes.iter_mut().zip(codes) {
            *byte |= (code >> at & ((1 << BITS) - 1)) << (BITS * field);
        }
    }
    bytes
}

/// Reads two codes a byte: the low nibbles come first, then the high ones.
#[inline(always)]
pub fn split_nibbles(bytes: &[u8], codes: &mut [u8]) {
    spread::<4>(bytes, 0, codes);
}

/// The inverse of [`split_nibbles`], which takes the low four bits of each code.
#[inline(always)]
pub fn join_nibbles<const N: usize>(codes: &[u8]) -> [u8; N] {
    gather::<4, N>(codes, 0)
}
