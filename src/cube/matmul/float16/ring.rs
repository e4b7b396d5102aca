//! The barriers of a ring of stages in shared memory, which some planes fill and others empty.

use cubecl::prelude::barrier::Barrier;
use cubecl::prelude::*;

use crate::cube::matmul::tiled::mma::PLANE;

/// CubeCL cannot compile an array of barriers through LLVM. There they lie apart, and branches pick one.
#[derive(CubeType)]
struct Barriers {
    /// Either this holds one array, or the other holds every barrier.
    together: Sequence<Shared<[Barrier]>>,
    apart: Sequence<Shared<Barrier>>,
}

#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
struct Choice {
    is_it: bool,
    barrier: Shared<Barrier>,
}

#[cube]
impl Barriers {
    fn new(
        #[comptime] len: usize,
        #[comptime] arrivals: u32,
        #[comptime] as_array: bool,
    ) -> Barriers {
        let mut together = Sequence::<Shared<[Barrier]>>::new();
        let mut apart = Sequence::<Shared<Barrier>>::new();
        if as_array {
            together.push(Shared::<[Barrier]>::new_slice(len));
        }
        #[unroll]
        for at in 0..len {
            if as_array {
                if UNIT_POS == 0 {
                    together[0][at].init_manual(arrivals);
                }
            } else {
                apart.push(Barrier::shared_uninit());
                if UNIT_POS == 0 {
                    apart[at].init_manual(arrivals);
                }
            }
        }
        Barriers { together, apart }
    }

    /// The barriers that may be the one at `place`.
    fn choices(&self, place: usize) -> Sequence<Choice> {
        let mut choices = Sequence::<Choice>::new();
        #[unroll]
        for at in 0..self.together.len() {
            let barrier = self.together[at].clone().map(|all| &all[place]);
            choices.push(Choice { is_it: true, barrier });
        }
        #[unroll]
        for at in 0..self.apart.len() {
            choices.push(Choice { is_it: place == at, barrier: self.apart[at].clone() });
        }
        choices
    }

    fn wait(&self, place: usize, parity: usize) {
        for choice in self.choices(place) {
            if choice.is_it {
                choice.barrier.wait_parity(u32::cast_from(parity));
            }
        }
    }

    fn arrive(&self, place: usize) {
        for choice in self.choices(place) {
            if choice.is_it {
                choice.barrier.arrive();
            }
        }
    }
}

/// A stage takes its `place` in the ring on some `lap`.
#[derive(CubeType)]
pub struct Ring {
    full: Barriers,
    empty: Barriers,
}

#[cube]
impl Ring {
    /// So many planes fill a stage, and so many empty it. The cube must synchronize before using the ring.
    pub fn new(
        #[comptime] len: usize,
        #[comptime] fillers: usize,
        #[comptime] emptiers: usize,
        #[comptime] as_array: bool,
    ) -> Ring {
        Ring {
            full: Barriers::new(len, comptime!((PLANE * fillers) as u32), as_array),
            empty: Barriers::new(len, comptime!(emptiers as u32), as_array),
        }
    }

    pub fn wait_until_full(&self, lap: usize, place: usize) {
        self.full.wait(place, lap % 2);
    }

    /// On the first lap it returns at once.
    pub fn wait_until_empty(&self, lap: usize, place: usize) {
        self.empty.wait(place, 1 - lap % 2);
    }

    /// Has the copy engine fill `to`, which the stage then waits for too. One unit calls it.
    pub fn fetch<H: Float, N: Size>(
        &self,
        place: usize,
        from: &TensorMap<H, Tiled>,
        row: usize,
        column: usize,
        to: &mut [Vector<H, N>],
        #[comptime] bytes: u32,
    ) {
        for choice in self.full.choices(place) {
            if choice.is_it {
                choice.barrier.expect_tx(bytes);
                choice.barrier.tma_load_2d(from, to, i32::cast_from(row), i32::cast_from(column));
            }
        }
    }

    pub fn mark_full(&self, place: usize) {
        sync_async_proxy_shared();
        self.full.arrive(place);
    }

    pub fn mark_empty(&self, place: usize) {
        if usize::cast_from(UNIT_POS) % PLANE == 0 {
            self.empty.arrive(place);
        }
    }
}
