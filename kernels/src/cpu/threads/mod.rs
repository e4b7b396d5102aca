//! Shares work among threads.

mod desk;
pub mod fresh;
mod jobs;
mod patches;
mod pool;

pub use jobs::map_jobs;
pub use patches::{Patch, for_each_patch};

/// Calls `work` on each item, with scratch space that each thread makes once.
pub fn for_each_item<T: Send, S>(
    items: &mut [T],
    threads: usize,
    scratch: impl Fn() -> S + Sync,
    work: impl Fn(&mut S, &mut T) + Sync,
) {
    for_each_patch(items, 1, [1, 1], threads, scratch, |scratch, mut patch| {
        work(scratch, &mut patch.row_mut(patch.rows().start)[0]);
    });
}

/// What `desk` and `patches` build on. `tests/loom.rs` gives them loom's types in its place.
mod sync {
    pub use std::hint::spin_loop;
    pub use std::sync::{Mutex, atomic};
    pub use std::thread::yield_now;
}

/// Below this many multiplications a thread, a hand-off costs more than it gains.
const WORK_PER_THREAD: usize = 32 * 1024;

/// The threads worth using for `work` multiplications. Rayon's setting is the limit.
pub fn threads_for(work: usize) -> usize {
    match work / WORK_PER_THREAD {
        0 | 1 => 1,
        worthwhile => worthwhile.min(rayon::current_num_threads()),
    }
}
