//! The hand-over of jobs and the split into patches, under every interleaving that loom finds.
//!
//! The library's own two files are compiled here against loom's atomics. How helpers sleep and wake is
//! left out, since a caller never waits for one that has not started.
#![allow(dead_code, missing_docs)]

#[path = "../src/cpu/threads/desk.rs"]
mod desk;
#[path = "../src/cpu/threads/patches.rs"]
mod patches;

mod sync {
    pub use loom::hint::spin_loop;
    pub use loom::sync::{Mutex, atomic};
    pub use loom::thread::yield_now;
}

/// Helpers that each look for a ticket once.
mod pool {
    pub fn share(threads: usize, work: super::desk::Work<'_>) {
        super::with_helpers(threads - 1, 1, |desks| {
            super::desk::share(desks, threads - 1, drop, work)
        });
    }
}

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use desk::Desk;
use loom::cell::UnsafeCell;

fn with_helpers(helpers: usize, looks: usize, body: impl FnOnce(&Arc<[Desk]>)) {
    let desks: Arc<[Desk]> = (0..helpers).map(|_| Desk::new()).collect();
    let start = |index: usize| {
        let desks = desks.clone();
        loom::thread::spawn(move || (0..looks).for_each(|_| desks[index].help()))
    };
    let helpers = Vec::from_iter((0..helpers).map(start));
    body(&desks);
    helpers.into_iter().for_each(|helper| helper.join().unwrap());
}

/// Explores `body`, which must get a helper to work in some interleaving.
fn explore(body: impl Fn(&AtomicBool) + Send + Sync + 'static) {
    let (mut model, helped) = (loom::model::Builder::new(), Arc::new(AtomicBool::new(false)));
    model.preemption_bound = Some(3);
    let flag = helped.clone();
    model.check(move || body(&flag));
    assert!(helped.load(Relaxed));
}

/// A count whose every access loom checks for a race.
struct Count(UnsafeCell<usize>);

// SAFETY: loom panics before an access that another thread's is not ordered with.
unsafe impl Sync for Count {}

impl Count {
    fn new() -> Self {
        Self(UnsafeCell::new(0))
    }

    fn add(&self, amount: usize) -> usize {
        // SAFETY: as above.
        self.0.with_mut(|count| unsafe {
            *count += amount;
            *count
        })
    }
}

/// Shares a job in which each seat counts itself, and reads the counts as soon as that ends.
fn count_seats(desks: &[Desk], seats: usize, panics: bool, helped: &AtomicBool) {
    let (counts, running) =
        (Vec::from_iter((0..=seats).map(|_| Count::new())), AtomicUsize::new(0));
    let work = |seat: usize, offer_seats: &mut dyn FnMut()| {
        offer_seats();
        running.fetch_add(1, Relaxed);
        helped.fetch_or(seat > 0, Relaxed);
        loom::thread::yield_now();
        counts[seat].add(1);
        running.fetch_sub(1, Relaxed);
        if panics {
            resume_unwind(Box::new(seat));
        }
    };
    let ended = catch_unwind(AssertUnwindSafe(|| desk::share(desks, seats, drop, &work)));
    assert_eq!((ended.is_err(), running.load(Relaxed), counts[0].add(0)), (panics, 0, 1));
    assert!(counts.iter().all(|count| count.add(0) <= 1));
}

#[test]
fn helpers_have_left_a_job_when_it_returns_or_panics() {
    for panics in [false, true] {
        explore(move |helped| with_helpers(2, 1, |desks| count_seats(desks, 2, panics, helped)));
    }
}

#[test]
fn a_late_helper_joins_the_next_job_and_never_the_last() {
    explore(|helped| {
        with_helpers(1, 2, |desks| (0..2).for_each(|_| count_seats(desks, 1, false, helped)))
    });
}

#[test]
fn two_callers_share_a_helper() {
    explore(|helped| {
        with_helpers(1, 1, |desks| {
            let shared = desks.clone();
            let other = loom::thread::spawn(move || {
                count_seats(&shared, 1, false, &AtomicBool::new(false))
            });
            count_seats(desks, 1, false, helped);
            other.join().unwrap();
        });
    });
}

#[test]
fn every_cell_is_written_once_and_by_one_thread() {
    explore(|helped| {
        let (mut cells, workers) =
            (Vec::from_iter((0..6).map(|_| Count::new())), AtomicUsize::new(0));
        let scratch = || workers.fetch_add(1, Relaxed);
        patches::for_each_patch(&mut cells, 3, [1, 2], 2, scratch, |worker, mut patch| {
            helped.fetch_or(*worker > 0, Relaxed);
            patch.row_mut(patch.rows().start).iter().for_each(|cell| assert_eq!(cell.add(1), 1));
        });
        assert!(cells.iter().all(|cell| cell.add(0) == 1));
    });
}
