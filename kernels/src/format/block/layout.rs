//! How block formats lie in memory: sixteen rows side by side, so that a vector lane is a row.
//!
//! The buffer holds the codes of every tile, then the headers of every tile.
//!
//! - A step of 32 codes takes one 64-byte line for each bit of a code, low plane first. A line
//!   gives four bytes to each row. In a plane of `b` bits, the `q`th four codes stand in line
//!   `q % b`, one to a byte, from bit `q / b * b`.
//! - A block's header is its 16 scales, its 16 minimums, and for each group 16 sub-scales and 16
//!   sub-minimums of a byte each, or of a nibble. Fields that the format lacks take no room.
//!
//! The layout is the same on every device and is never written to a file.

use core::ops::Range;

use half::f16;

use super::bits::{eight, low_bits};
use super::spec::{Block, STEP, Scale, Spec, Subs};
use crate::format::{BlockFormat, FamilyLayout, MatrixLayout};

/// The rows of a tile.
pub const LANES: usize = 16;

/// A float for each row of a tile.
pub type Lanes = [f32; LANES];

/// Four bytes for each row of a tile.
pub type Line = [u8; 4 * LANES];

/// Evaluates an expression for each lane `i`, in a loop that the compiler turns into vectors.
#[doc(hidden)]
#[macro_export]
macro_rules! lanes {
    ($i:ident => $value:expr) => {{
        let mut out = [0.0f32; $crate::format::LANES];
        #[allow(clippy::needless_range_loop)]
        for $i in 0..$crate::format::LANES {
            out[$i] = $value;
        }
        out
    }};
}
pub use lanes;

/// Byte offsets within a block's header.
impl Spec {
    #[inline(always)]
    pub const fn minimums_at(&self) -> usize {
        let scales = if matches!(self.scale, Scale::F32) { self.groups() } else { 1 };
        scales * self.scale.bytes() * LANES
    }

    #[inline(always)]
    pub const fn sub_scales_at(&self, group: usize) -> usize {
        let fields = 1 + (self.minimum && !matches!(self.subs, Subs::Nibbles)) as usize;
        let minimum = if matches!(self.scale, Scale::F32) { 4 } else { 2 };
        self.minimums_at() + (minimum * self.minimum as usize + group * fields) * LANES
    }

    #[inline(always)]
    pub const fn sub_minimums_at(&self, group: usize) -> usize {
        self.sub_scales_at(group + 1) - LANES
    }

    #[inline(always)]
    pub const fn header_bytes(&self) -> usize {
        self.sub_scales_at(self.groups_with_subs())
    }

    /// Where the row in `lane` has each of its fields.
    fn fields_of(&self, lane: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let numbers = [(0, self.scale.bytes()), (self.minimums_at(), 2 * self.minimum as usize)];
        let subs = (self.sub_scales_at(0)..self.header_bytes()).step_by(LANES).map(|at| (at, 1));
        let fields = numbers.into_iter().chain(subs).filter(|&(_, width)| width > 0);
        fields.map(move |(at, width)| at + lane * width..at + (lane + 1) * width)
    }

    #[inline(always)]
    const fn groups_with_subs(&self) -> usize {
        if self.subs.exist() { self.groups() } else { 0 }
    }
}

/// A matrix in tiles. Rows beyond the buffer's last fill its tile with zeros.
pub type BlockLayout = MatrixLayout<BlockFormat>;

impl FamilyLayout for BlockLayout {
    fn memory_bytes(&self) -> usize {
        let (codes, headers) = self.tile_bytes();
        self.stored_rows.div_ceil(LANES) * (codes + headers)
    }

    fn file_bytes(&self) -> usize {
        self.rows * self.blocks() * self.format.block_bytes()
    }
}

impl BlockLayout {
    pub fn tiles(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub fn steps(&self) -> usize {
        self.cols.div_ceil(STEP)
    }

    pub fn blocks(&self) -> usize {
        self.cols.div_ceil(self.format.spec().block)
    }

    /// The bytes that one tile takes for its codes and for its headers.
    pub fn tile_bytes(&self) -> (usize, usize) {
        let spec = self.format.spec();
        (self.steps() * spec.bits * size_of::<Line>(), self.blocks() * spec.header_bytes())
    }

    pub fn headers_at(&self) -> usize {
        self.stored_rows.div_ceil(LANES) * self.tile_bytes().0
    }

    #[inline]
    pub fn tile<'a>(&self, bytes: &'a [u8], index: usize) -> Tile<'a> {
        Tile::among(bytes, self, self.tile_bytes(), index)
    }

    /// The tiles of the whole buffer.
    pub fn tiles_mut<'a>(
        &self,
        bytes: &'a mut [u8],
    ) -> impl Iterator<Item = TileMut<'a>> + use<'a> {
        TileMut::all(bytes, self.stored_rows, self.tile_bytes())
    }
}

/// Calls `visit(line, shift_in_line, shift_in_code, mask)` for each plane of four codes.
#[inline(always)]
fn for_each_plane(spec: &Spec, quad: usize, mut visit: impl FnMut(usize, usize, usize, u32)) {
    let (low, high) = spec.planes();
    for (bits, below) in [(low, 0), (high, low)] {
        if bits > 0 {
            let mask = ((1 << bits) - 1) * 0x0101_0101;
            visit(below + quad % bits, quad / bits * bits, below, mask);
        }
    }
}

#[derive(Clone, Copy)]
pub struct Tile<'a> {
    pub lines: &'a [Line],
    pub headers: &'a [u8],
    /// Under [`Scale::F32`](super::Scale::F32), two to this power of blocks share a header.
    pub sharing: u32,
}

/// Evaluates an expression with the constant [`Spec::of_codes`] for a width.
macro_rules! with_codes_spec {
    ($bits:expr, $spec:ident => $body:expr) => {
        with_codes_spec!($bits, $spec => $body; 2 3 4 5 6 8)
    };
    ($bits:expr, $spec:ident => $body:expr; $($width:literal)*) => {
        match $bits {
            $($width => {
                let $spec = &const { Spec::of_codes($width) };
                $body
            })*
            other => unreachable!("no tile has codes of {other} bits"),
        }
    };
}

impl<'a> Tile<'a> {
    #[inline]
    pub fn new(codes: &'a [u8], headers: &'a [u8]) -> Self {
        Self { lines: codes.as_chunks().0, headers, sharing: 0 }
    }

    /// One of a layout's tiles, in a buffer that has the codes of all and then their headers.
    #[inline]
    pub fn among<F>(
        bytes: &'a [u8],
        layout: &MatrixLayout<F>,
        (codes, headers): (usize, usize),
        index: usize,
    ) -> Self {
        let index = layout.first_row / LANES + index;
        let all_headers = &bytes[layout.stored_rows.div_ceil(LANES) * codes..];
        Self::new(&bytes[index * codes..][..codes], &all_headers[index * headers..][..headers])
    }

    /// Appends the bytes of the row in `lane`: those of its codes, and then those of its headers.
    pub fn read_lane(&self, spec: &Spec, lane: usize, out: &mut Vec<u8>) {
        out.extend(self.lines.iter().flat_map(|line| line.as_chunks::<4>().0[lane]));
        for header in self.headers.chunks_exact(spec.header_bytes()) {
            spec.fields_of(lane).for_each(|field| out.extend_from_slice(&header[field]));
        }
    }

    /// Reads the first codes of the row in `lane`, and no header.
    pub fn read_codes(&self, bits: usize, lane: usize, codes: &mut [u8]) {
        let mut block = Block::EMPTY;
        with_codes_spec!(bits, spec => for (step, codes) in codes.chunks_mut(STEP).enumerate() {
            self.read(spec, lane, step, &mut block);
            codes.copy_from_slice(&block.codes[..codes.len()]);
        })
    }

    /// Reads all but the codes of block `index` of the row in `lane`.
    #[inline(always)]
    pub fn read_header(&self, spec: &Spec, lane: usize, index: usize, block: &mut Block) {
        let header = &self.headers[index * spec.header_bytes()..][..spec.header_bytes()];
        let width = spec.scale.bytes();
        block.scale[..width].copy_from_slice(&header[lane * width..][..width]);
        if spec.minimum {
            block.minimum = f16::from_le_bytes(header[spec.minimums_at()..].as_chunks().0[lane]);
        }
        for group in 0..spec.groups_with_subs() {
            let [scale, minimum] = [spec.sub_scales_at(group), spec.sub_minimums_at(group)]
                .map(|at| header[at + lane]);
            let nibbles = spec.subs == Subs::Nibbles;
            block.sub_scales[group] = if nibbles { scale & 0xf } else { scale } as i8;
            if spec.minimum {
                block.sub_minimums[group] = if nibbles { minimum >> 4 } else { minimum } as i8;
            }
        }
    }

    /// Reads block `index` of the row in `lane`. Codes beyond the row's last step become zero.
    #[inline(always)]
    pub fn read(&self, spec: &Spec, lane: usize, index: usize, block: &mut Block) {
        self.read_header(spec, lane, index, block);
        block.codes[..spec.block].fill(0);
        let steps = self.lines[index * spec.block / STEP * spec.bits..].chunks_exact(spec.bits);
        for (codes, lines) in block.codes[..spec.block].chunks_exact_mut(STEP).zip(steps) {
            for (quad, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
                let mut four = 0;
                for_each_plane(spec, quad, |line, shift, below, mask| {
                    let word = u32::from_le_bytes(lines[line].as_chunks().0[lane]);
                    four |= (word >> shift & mask) << below;
                });
                *codes = four.to_le_bytes();
            }
        }
    }
}

pub struct TileMut<'a> {
    pub lines: &'a mut [Line],
    pub headers: &'a mut [u8],
}

impl<'a> TileMut<'a> {
    /// The tiles of a buffer of `rows` rows, as [`Tile::among`] finds them.
    pub fn all(
        bytes: &'a mut [u8],
        rows: usize,
        (codes, headers): (usize, usize),
    ) -> impl Iterator<Item = Self> {
        let (all_codes, all_headers) = bytes.split_at_mut(rows.div_ceil(LANES) * codes);
        let tiles = all_codes.chunks_mut(codes.max(1)).zip(all_headers.chunks_mut(headers.max(1)));
        tiles.map(|(codes, headers)| Self { lines: codes.as_chunks_mut().0, headers })
    }

    /// The inverse of [`Tile::read_lane`].
    pub fn write_lane(&mut self, spec: &Spec, lane: usize, bytes: &[u8]) {
        let (codes, mut fields) = bytes.split_at(4 * self.lines.len());
        for (line, &word) in self.lines.iter_mut().zip(codes.as_chunks::<4>().0) {
            line.as_chunks_mut().0[lane] = word;
        }
        for header in self.headers.chunks_exact_mut(spec.header_bytes()) {
            for field in spec.fields_of(lane) {
                let own = fields.split_off(..field.len()).expect("a row has all its fields");
                header[field].copy_from_slice(own);
            }
        }
    }

    /// The inverse of [`Tile::read_codes`], which fills the last step with zeros.
    pub fn write_codes(&mut self, bits: usize, lane: usize, codes: &[u8]) {
        let mut block = Block::EMPTY;
        with_codes_spec!(bits, spec => for (step, codes) in codes.chunks(STEP).enumerate() {
            block.codes[..STEP].fill(0);
            block.codes[..codes.len()].copy_from_slice(codes);
            self.write(spec, lane, step, &block);
        })
    }

    /// The inverse of [`Tile::read`].
    #[inline(always)]
    pub fn write(&mut self, spec: &Spec, lane: usize, index: usize, block: &Block) {
        let header = &mut self.headers[index * spec.header_bytes()..][..spec.header_bytes()];
        let width = spec.scale.bytes();
        header[lane * width..][..width].copy_from_slice(&block.scale[..width]);
        if spec.minimum {
            header[spec.minimums_at()..].as_chunks_mut().0[lane] = block.minimum.to_le_bytes();
        }
        for group in 0..spec.groups_with_subs() {
            let (scale, minimum) = (block.sub_scales[group] as u8, block.sub_minimums[group] as u8);
            header[spec.sub_scales_at(group) + lane] = scale;
            if spec.minimum {
                header[spec.sub_minimums_at(group) + lane] =
                    if spec.subs == Subs::Nibbles { scale | minimum << 4 } else { minimum };
            }
        }
        let steps = self.lines[index * spec.block / STEP * spec.bits..].chunks_exact_mut(spec.bits);
        for (codes, lines) in block.codes[..spec.block].chunks_exact(STEP).zip(steps) {
            let (low, high) = spec.planes();
            let (low_lines, high_lines) = lines.split_at_mut(low);
            write_plane(codes, 0, lane, low_lines);
            if high > 0 {
                write_plane(codes, low, lane, high_lines);
            }
        }
    }
}

/// Writes as many bits of a step's codes as there are `lines`, from bit `below` up.
#[inline(always)]
fn write_plane(codes: &[u8], below: usize, lane: usize, lines: &mut [Line]) {
    // A word serves two lines.
    let (bits, mut words) = (lines.len(), [0u64; 4]);
    for (index, codes) in codes.chunks_exact(8).enumerate() {
        words[2 * index % bits / 2] |=
            (eight(codes) >> below & low_bits(bits)) << (2 * index / bits * bits);
    }
    if bits == 1 {
        words[0] |= words[0] >> 32 << 1;
    }
    for (index, line) in lines.iter_mut().enumerate() {
        line.as_chunks_mut().0[lane] =
            ((words[index / 2] >> (32 * (index % 2))) as u32).to_le_bytes();
    }
}
