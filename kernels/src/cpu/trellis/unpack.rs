//! Decodes a step of a tile in registers.
//!
//! ```text
//! the codes' lowest bits, and the flips = XORs of the paths of earlier steps
//! weave four words of bits into nibbles
//! for each quad: look its nibbles up, and let any further bits choose among tables
//! ```

use core::ops::Range;

use half::bf16;

use crate::cpu::isa::Isa;
use crate::cpu::unpack::{QUADS, unroll};
use crate::format::trellis::{COIL, FLIP_TAPS, LOWEST_TAPS, MEMORY};
use crate::format::{LANES, Lanes, Line, Tile, Trellis, lanes};

/// How far ahead the codes are prefetched. A coil starts from its last words.
const AHEAD: usize = 20 * 1024;

/// Evaluates an expression with a format's bits as a constant.
macro_rules! with_bits {
    ($format:expr, $bits:ident => $body:expr) => {
        with_bits!($format, $bits => $body; 2 3 4 5 6)
    };
    ($format:expr, $bits:ident => $body:expr; $($width:literal)*) => {
        match $format.bits() {
            $($width => {
                const $bits: usize = $width;
                $body
            })*
            other => unreachable!("no trellis has {other} bits"),
        }
    };
}
pub(in crate::cpu) use with_bits;

/// Levels plus 128, by nibble. Up to three bits a nibble holds the flip too. From five on it lacks
/// the code's lowest bits, and each that is set XORs a further table in, as do both together.
const fn tables(bits: usize) -> [[u8; 16]; 4] {
    let (levels, mut tables, mut at) = (Trellis::of(bits).levels(), [[0; 16]; 4], 0);
    while at < 64 {
        let (nibble, low) = (at / 4, at % 4);
        tables[low][nibble] = match bits {
            ..4 => (levels[nibble / 2 % levels.len()] ^ -(nibble as i8 & 1)) as u8 ^ 128,
            _ => levels[(nibble << (bits - 4) | low) % levels.len()] as u8 ^ 128,
        };
        if low == 3 {
            let [none, first, second] = [tables[0][nibble], tables[1][nibble], tables[2][nibble]];
            tables[3][nibble] ^= none ^ first ^ second;
            (tables[1][nibble], tables[2][nibble]) = (none ^ first, none ^ second);
        }
        at += 1;
    }
    tables
}

/// The paths of the last steps, each at its index modulo eight.
pub struct Paths<I: Isa>([I::Int; 8]);

impl<I: Isa> Paths<I> {
    /// Those before `step` of a tile. Before a coil's start they are its last ones, a bit earlier.
    #[inline(always)]
    pub fn before<const BITS: usize>(isa: I, all: &[[Line; BITS]], step: usize) -> Self {
        let (first, mut paths) = (step / COIL * COIL, Self([isa.splat_int(0); 8]));
        let len = COIL.min(all.len() - first);
        for age in 1..=MEMORY {
            let (mut at, mut turns, mut path) =
                ((step - first) as isize - age as isize, 0, isa.splat_int(0));
            while at < 0 {
                if let Some(lines) = first.checked_add_signed(at).map(|step| &all[step]) {
                    let top = isa.and(
                        isa.shift_right(isa.load_int(&lines[0]), 31),
                        isa.splat_int(1 << turns),
                    );
                    path = isa.xor(path, top);
                }
                (at, turns) = (at + len as isize, turns + 1);
            }
            let own = isa.load_int(&all[first + at as usize][0]);
            paths.0[step.wrapping_sub(age) % 8] = isa.xor(path, isa.shift_left(own, turns));
        }
        paths
    }

    /// The sum of those that `taps` names.
    #[inline(always)]
    fn sum(&self, isa: I, step: usize, taps: u32) -> I::Int {
        let mut sum = isa.splat_int(0);
        unroll!(age in [0, 1, 2, 3, 4, 5, 6] {
            if taps >> age & 1 == 1 {
                sum = isa.xor(sum, self.0[step.wrapping_sub(age) % 8]);
            }
        });
        sum
    }
}

/// Pairs two words' fields of this `width`: the even ones, and the odd ones.
#[inline(always)]
fn woven<I: Isa>(isa: I, low: I::Int, high: I::Int, width: u32) -> [I::Int; 2] {
    let mask = isa.splat_int(if width == 1 { 0x5555_5555 } else { 0x3333_3333 });
    let change = isa.and(isa.xor(isa.shift_right(low, width), high), mask);
    [isa.xor(low, isa.shift_left(change, width)), isa.xor(high, change)]
}

/// Gives `take` each quad's index and its levels plus 128. The `paths` are those before the step, unless it starts a coil.
#[inline(always)]
pub fn quads<I: Isa, const BITS: usize>(
    isa: I,
    (all, step): (&[[Line; BITS]], usize),
    paths: &mut Paths<I>,
    mut take: impl FnMut(usize, I::Int),
) {
    let lines = &all[step];
    isa.prefetch_all(lines.as_flattened(), AHEAD);
    if step > 0 && step.is_multiple_of(COIL) {
        *paths = Paths::before(isa, all, step);
    }
    paths.0[step % 8] = isa.load_int(&lines[0]);
    // The flips, and then each bit of the codes.
    let mut planes = [isa.splat_int(0); 7];
    (planes[0], planes[1]) = (paths.sum(isa, step, FLIP_TAPS), paths.sum(isa, step, LOWEST_TAPS));
    unroll!(bit in [1, 2, 3, 4, 5] {
        if bit < BITS {
            planes[1 + bit] = isa.load_int(&lines[bit % BITS]);
        }
    });
    let (first, tables) = (BITS.saturating_sub(3), const { &tables(BITS) });
    let [low, high] = [
        woven(isa, planes[first], planes[first + 1], 1),
        woven(isa, planes[first + 2], planes[first + 3], 1),
    ];
    unroll!(parity in [0, 1] {
        let nibbles = woven(isa, low[parity], high[parity], 2);
        unroll!(turn in [0, 1, 2, 3] {
            let quad = parity + 2 * (turn / 2) + 4 * (turn % 2);
            let nibbles = isa.and(isa.shift_right(nibbles[turn / 2], 4 * (turn as u32 % 2)), isa.splat_int(0x0f0f_0f0f));
            let mut levels = isa.look_up(&tables[0], nibbles);
            let mut masks = [levels; 3];
            unroll!(plane in [0, 1, 2] {
                if plane < first {
                    masks[plane] = isa.byte_signs(isa.shift_left(planes[plane], 7 - quad as u32));
                }
            });
            if BITS >= 5 {
                levels = isa.xor(levels, isa.and(masks[1], isa.look_up(&tables[1], nibbles)));
            }
            if BITS == 6 {
                let both = isa.and(masks[1], isa.look_up(&tables[3], nibbles));
                levels = isa.xor(levels, isa.and(masks[2], isa.xor(isa.look_up(&tables[2], nibbles), both)));
            }
            take(quad, if BITS >= 4 { isa.xor(levels, masks[0]) } else { levels });
        });
    });
}

/// Writes some steps of a tile as a tile of bytes has them.
#[inline(never)]
pub fn steps<I: Isa>(
    isa: I,
    format: Trellis,
    lines: &[Line],
    steps: Range<usize>,
    out: &mut [Line],
) {
    with_bits!(format, BITS => isa.run(
        #[inline(always)]
        || {
            let all = lines.as_chunks::<BITS>().0;
            let mut paths = Paths::before(isa, all, steps.start);
            for (step, out) in steps.zip(out.as_chunks_mut::<QUADS>().0) {
                quads(isa, (all, step), &mut paths, #[inline(always)] |quad, levels| out[quad] = isa.store_int(levels));
            }
        },
    ));
}

#[inline(always)]
pub fn scales(tile: &Tile<'_>) -> Lanes {
    let scales: [bf16; LANES] = bytemuck::pod_read_unaligned(tile.headers);
    lanes!(i => f32::from_bits(u32::from(scales[i].to_bits()) << 16))
}
