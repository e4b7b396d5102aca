//! Moves codes between a buffer's runs and a byte each.

use bytemuck::cast;

use crate::format::LANES;
use crate::format::scheme::locate_code;

/// The codes of a buffer.
#[derive(Clone, Copy)]
pub struct Codes<'a> {
    pub packed: &'a [u8],
    pub bits: usize,
}

impl Codes<'_> {
    #[inline(always)]
    fn mask(&self) -> u8 {
        0xff >> (8 - self.bits)
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> u8 {
        let (byte, shift) = locate_code(index, self.bits);
        self.packed[byte] >> shift & self.mask()
    }

    /// Reads the codes from index `first` on.
    #[inline]
    pub fn read(&self, first: usize, out: &mut [u8]) {
        if self.bits == 8 {
            return out.copy_from_slice(&self.packed[first..][..out.len()]);
        }
        let (head, rest) = out.split_at_mut(out.len().min(first.wrapping_neg() % LANES));
        let (whole, tail) = rest.as_chunks_mut::<LANES>();
        let (start, mask) = (first + head.len(), u64::from_ne_bytes([self.mask(); 8]));
        for (index, out) in (start..).step_by(LANES).zip(&mut *whole) {
            let (at, shift) = locate_code(index / LANES * LANES, self.bits);
            let run: [u8; LANES] = *self.packed[at..].first_chunk().expect("runs are whole");
            *out = cast(cast::<_, [u64; 2]>(run).map(|eight| eight >> shift & mask));
        }
        for (first, part) in [(first, head), (start + whole.len() * LANES, tail)] {
            (first..).zip(part).for_each(|(index, out)| *out = self.get(index));
        }
    }
}

/// Adds whole sixteens of `codes`, from index `first` on, to bits that are zero.
#[inline]
pub fn write_codes(codes: &[u8], first: usize, bits: usize, packed: &mut [u8]) {
    for (index, &codes) in (first / LANES..).zip(codes.as_chunks::<LANES>().0) {
        let (at, shift) = locate_code(index * LANES, bits);
        let run: &mut [u8; LANES] = packed[at..].first_chunk_mut().expect("runs are whole");
        let (old, new): ([u64; 2], [u64; 2]) = (cast(*run), cast(codes));
        *run = cast([old[0] | new[0] << shift, old[1] | new[1] << shift]);
    }
}
