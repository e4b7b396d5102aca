//! Viterbi's search for the best chain of each of sixteen rows, with error feedback.
//!
//! ```text
//! for each stretch of eight places:
//!     targets = values + the errors of the best chain so far, each times its share
//!     for each place, and each of 64 states: keep the better of the two ways into it
//!     follow the best state back until it meets the chain from before, and note the new errors
//! ```
//!
//! A state's *key* has its cost, and in the lowest byte the ways that it took in this stretch. One
//! minimum then keeps both. The bits of positive floats are in the order of their values, so it is theirs.
#![allow(clippy::needless_range_loop)]

use core::ops::Range;
use std::sync::LazyLock;

use bytemuck::{Zeroable, cast, cast_ref, zeroed_vec};

use crate::cpu::float::Vector;
use crate::cpu::isa::Isa;
use crate::cpu::unpack::unroll;
use crate::format::trellis::{FLIP_TAPS, LOWEST_TAPS, MEMORY};
use crate::format::{LANES, Trellis};

/// The places whose choices fit one byte.
pub const STRETCH: usize = 8;
const STATES: usize = 1 << MEMORY;

/// The best key, as the smallest float that is normal.
const BEST: u32 = 0x0080_0000;
/// What the usual error of one place costs, and the most that any does. Fourteen of those fit a key.
const USUAL_COST: f32 = 256.0;
const MOST_COST: f32 = (1 << 18) as f32;
/// The key of a state that no chain has reached.
const UNREACHED: u32 = BEST + (1 << 30);

/// What a row's errors cost, place by place.
pub struct Chain {
    /// That of a squared error once the later places have given way. Padding has none.
    pub costs: Vec<f32>,
    /// In order. Without any, no place gives way.
    pub parts: Vec<Part>,
}

/// Whole coils, within which later places make up for earlier ones.
pub struct Part {
    pub places: Range<usize>,
    /// For each stretch, and each place up to its end: the share of that error which each of its own takes on.
    pub shares: Vec<[f32; STRETCH]>,
}

/// The *subset* of the levels that seven path bits leave: twice the code's lowest bit, plus the flip.
static SUBSETS: [u8; 2 * STATES] = {
    let (mut subsets, mut bits) = ([0; 2 * STATES], 0);
    while bits < 2 * STATES as u32 {
        subsets[bits as usize] =
            ((bits & LOWEST_TAPS).count_ones() % 2 * 2 + (bits & FLIP_TAPS).count_ones() % 2) as u8;
        bits += 1;
    }
    subsets
};

/// Levels are integers, so all targets in one half of a unit have the same nearest ones.
const CELLS: usize = 512;

/// For each cell and subset.
struct Nearest {
    levels: [[i8; 4]; CELLS],
    codes: [[u8; 4]; CELLS],
}

static NEAREST: LazyLock<Vec<Nearest>> =
    LazyLock::new(|| Trellis::ALL.into_iter().map(Nearest::new).collect());

impl Nearest {
    fn new(format: Trellis) -> Self {
        let mut all = Self { levels: [[0; 4]; CELLS], codes: [[0; 4]; CELLS] };
        for (cell, subset) in (0..CELLS).flat_map(|cell| (0..4).map(move |subset| (cell, subset))) {
            let level = |code: usize| format.levels()[code] ^ -(subset as i8 & 1);
            let distance = |&code: &usize| {
                (4 * i32::from(level(code)) - (2 * cell as i32 + 1 - CELLS as i32)).abs()
            };
            let code = (subset / 2..format.levels().len())
                .step_by(2)
                .min_by_key(distance)
                .expect("it has levels");
            (all.levels[cell][subset], all.codes[cell][subset]) = (level(code), code as u8);
        }
        all
    }
}

/// What a stretch leaves for the way back.
#[derive(Clone, Copy, Zeroable)]
struct Stretch {
    /// A byte of each state's key, four states to a lane.
    ways: [[[u8; 4]; LANES]; STATES / 4],
    cells: [[u16; LANES]; STRETCH],
    /// For the best chain, its path bits here and the six before them, with the newest lowest.
    paths: [u16; LANES],
}

struct Search<'a> {
    nearest: &'a Nearest,
    values: &'a [Vector],
    /// The values less the best chain's levels.
    errors: Vec<Vector>,
    stretches: Vec<Stretch>,
}

/// Each place's codes, with the path bit in place of their lowest, for `values` that lie by place in the units of the levels.
pub fn search<I: Isa>(
    isa: I,
    format: Trellis,
    values: &[Vector],
    chain: &Chain,
) -> Vec<[u8; LANES]> {
    let (nearest, len) = (&NEAREST[format.bits() - 2], values.len());
    let mut search = Search {
        nearest,
        values,
        errors: zeroed_vec(len),
        stretches: Vec::with_capacity(len / STRETCH),
    };
    let [spread, loss] = format.fit();
    let mean = chain.costs.iter().sum::<f32>() / len as f32;
    let unit = if mean > 0.0 { USUAL_COST / (loss * spread * spread) / mean } else { 0.0 };
    let mut keys = [[cast([UNREACHED; LANES]); STATES]; 2];
    keys[0][0] = cast([BEST; LANES]);
    let mut parts = chain.parts.iter().peekable();
    for first in (0..len).step_by(STRETCH) {
        parts.next_if(|part| part.places.end == first);
        let (part, costs) = (parts.peek(), &chain.costs[first..][..STRETCH]);
        let mut stretch = Stretch::zeroed();
        let best = isa.run(
            #[inline(always)]
            || {
                let mut targets =
                    *values[first..].first_chunk::<STRETCH>().expect("a step is whole stretches");
                if let Some(part) = part {
                    give_way(isa, part, &search.errors[part.places.start..first], &mut targets);
                }
                for turn in 0..STRETCH {
                    let branches = branches(
                        isa,
                        nearest,
                        (&targets[turn], costs[turn] * unit),
                        &mut stretch.cells[turn],
                    );
                    let [even, odd] = &mut keys;
                    let (from, to) = if turn % 2 == 0 { (even, odd) } else { (odd, even) };
                    advance(isa, branches, 128 >> turn, from, to);
                }
                close(isa, &mut keys[0], &mut stretch)
            },
        );
        search.stretches.push(stretch);
        if part.is_some() || first + STRETCH == len {
            (0..LANES).for_each(|lane| search.follow(lane, best[lane] as usize % STATES));
        }
    }
    let codes = |stretch: &Stretch, turn: usize| {
        core::array::from_fn(|lane| {
            let [cell, subset] = stretch.choice(turn, lane);
            nearest.codes[cell][subset] & !1
                | (stretch.paths[lane] >> (STRETCH - 1 - turn)) as u8 & 1
        })
    };
    search
        .stretches
        .iter()
        .flat_map(|stretch| (0..STRETCH).map(move |turn| codes(stretch, turn)))
        .collect()
}

/// Moves a stretch's targets against the `errors` before it in its part.
#[inline(always)]
fn give_way<I: Isa>(isa: I, part: &Part, errors: &[Vector], targets: &mut [Vector; STRETCH]) {
    let count = errors.len() / STRETCH;
    let (earlier, own) = part.shares[STRETCH * count * (count + 1) / 2..].split_at(errors.len());
    let mut moves = [isa.splat(0.0); STRETCH];
    unroll!(half in [0, 4] {
        let mut sums = [isa.splat(0.0); 4];
        for (error, shares) in errors.iter().zip(earlier) {
            let error = isa.load(&error.0);
            for at in 0..4 {
                sums[at] = isa.mul_add(error, isa.splat(shares[half + at]), sums[at]);
            }
        }
        moves[half..][..4].copy_from_slice(&sums);
    });
    // The best guess at an error within the stretch is that the target is met.
    for turn in 0..STRETCH {
        for later in turn + 1..STRETCH {
            moves[later] = isa.mul_add(moves[turn], isa.splat(-own[turn][later]), moves[later]);
        }
        targets[turn].0 = isa.store(isa.add(isa.load(&targets[turn].0), moves[turn]));
    }
}

/// What each subset's nearest level costs beyond the best one's, as a part of a key.
#[inline(always)]
fn branches<I: Isa>(
    isa: I,
    nearest: &Nearest,
    (target, cost): (&Vector, f32),
    cells: &mut [u16; LANES],
) -> [I::Int; 4] {
    // A sum with this has its integer part in its lowest bits.
    let shifter = isa.splat(8_388_608.0);
    let target = isa.clamp(isa.load(&target.0), isa.splat(-1e4), isa.splat(1e4));
    let cell = isa.mul_add(target, isa.splat(2.0), isa.splat(CELLS as f32 / 2.0 - 0.5));
    let cell = isa.add(isa.clamp(cell, isa.splat(0.0), isa.splat(CELLS as f32 - 1.0)), shifter);
    let cell: [u32; LANES] = cast(isa.store(cell));
    let mut levels = [[0; 4]; LANES];
    for lane in 0..LANES {
        (cells[lane], levels[lane]) =
            (cell[lane] as u16, nearest.levels[cell[lane] as usize % CELLS]);
    }
    let levels = isa.load_int(&cast(levels));
    let mut squares = [target; 4];
    unroll!(subset in [0, 1, 2, 3] {
        let level = isa.to_float(isa.shift_right(isa.shift_left(levels, 24 - 8 * subset as u32), 24));
        let miss = isa.mul_add(level, isa.splat(-1.0), target);
        squares[subset] = isa.mul(miss, miss);
    });
    let least = isa.min(isa.min(squares[0], squares[1]), isa.min(squares[2], squares[3]));
    let mut branches = [levels; 4];
    for subset in 0..4 {
        let more = isa.mul(isa.mul_add(least, isa.splat(-1.0), squares[subset]), isa.splat(cost));
        branches[subset] =
            isa.shift_left(isa.bits(isa.add(isa.min(isa.splat(MOST_COST), more), shifter)), 8);
    }
    branches
}

/// A way from the upper half of the states sets `mark` in its key.
#[inline(always)]
fn advance<I: Isa>(
    isa: I,
    plain: [I::Int; 4],
    mark: u32,
    from: &[Vector; STATES],
    to: &mut [Vector; STATES],
) {
    let mut marked = plain;
    for subset in 0..4 {
        marked[subset] = isa.add_int(plain[subset], isa.splat_int(mark));
    }
    for state in 0..STATES / 2 {
        let [low, high] = [
            isa.load_int(cast_ref(&from[state])),
            isa.load_int(cast_ref(&from[state + STATES / 2])),
        ];
        // The newest and the oldest path bit each change the code's lowest bit, and nothing else.
        let subset = usize::from(SUBSETS[2 * state]) % 4;
        unroll!(bit in [0, 1] {
            let own = subset ^ (2 * bit);
            let [low, high] = [isa.add_int(low, plain[own]), isa.add_int(high, marked[own ^ 2])];
            to[2 * state + bit].0 = isa.store(isa.min(isa.reinterpret(low), isa.reinterpret(high)));
        });
    }
}

/// Moves the ways out of the keys, takes the best cost out of all, and gives a key with the best state.
#[inline(always)]
fn close<I: Isa>(isa: I, keys: &mut [Vector; STATES], stretch: &mut Stretch) -> [u32; LANES] {
    let (byte, rest) = (isa.splat_int(0xff), isa.splat_int(!0xff));
    let mut best = isa.splat(f32::MAX);
    for (index, (four, ways)) in keys.as_chunks::<4>().0.iter().zip(&mut stretch.ways).enumerate() {
        let (mut bytes, mut own) = (isa.splat_int(0), isa.splat(f32::MAX));
        unroll!(at in [0, 1, 2, 3] {
            let key = isa.load_int(cast_ref(&four[at]));
            bytes = isa.xor(bytes, isa.shift_left(isa.and(key, byte), 8 * at as u32));
            let state = isa.splat_int((4 * index + at) as u32);
            own = isa.min(own, isa.reinterpret(isa.xor(isa.and(key, rest), state)));
        });
        (*ways, best) = (cast(isa.store_int(bytes)), isa.min(best, own));
    }
    let change = isa.add_int(
        isa.xor(isa.and(isa.bits(best), rest), isa.splat_int(u32::MAX)),
        isa.splat_int(BEST + 1),
    );
    for key in keys {
        *key = cast(isa.store_int(isa.add_int(isa.and(isa.load_int(cast_ref(key)), rest), change)));
    }
    cast(isa.store(best))
}

impl Stretch {
    /// The cell and the subset of a place on the best chain.
    fn choice(&self, turn: usize, lane: usize) -> [usize; 2] {
        let bits = usize::from(self.paths[lane]) >> (STRETCH - 1 - turn);
        [usize::from(self.cells[turn][lane]) % CELLS, usize::from(SUBSETS[bits % (2 * STATES)]) % 4]
    }
}

impl Search<'_> {
    /// Makes the chain that ends in `state` the best.
    fn follow(&mut self, lane: usize, mut state: usize) {
        /// It tells a stretch that a chain has been through.
        const SEEN: u16 = 1 << 15;
        for (index, stretch) in self.stretches.iter_mut().enumerate().rev() {
            let way = usize::from(stretch.ways[state / 4][lane][state % 4]);
            let path = (way << MEMORY | state) as u16 | SEEN;
            if core::mem::replace(&mut stretch.paths[lane], path) == path {
                return;
            }
            let values = &self.values[index * STRETCH..][..STRETCH];
            for (turn, (error, value)) in
                self.errors[index * STRETCH..].iter_mut().zip(values).enumerate()
            {
                let [cell, subset] = stretch.choice(turn, lane);
                error.0[lane] = value.0[lane] - f32::from(self.nearest.levels[cell][subset]);
            }
            state = way >> (STRETCH - MEMORY);
        }
    }
}
