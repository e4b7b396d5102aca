//! Lends a job that borrows from its caller to other threads.
//!
//! ```text
//! caller: post the job, open the seats, work, close the seats, wait for those who took one
//! helper: take a seat if one is open, work, count itself finished
//! ```

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::PoisonError;

use super::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use super::sync::{Mutex, spin_loop, yield_now};

/// Spins between offers of the core to other threads.
const SPINS: usize = 64;

pub fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        spin_loop();
        done()
    })
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    /// All are kept until the job is over, since dropping one may panic in turn.
    panics: Mutex<Vec<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn attempt(&self, part: impl FnOnce()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(part)) {
            self.panics.lock().unwrap_or_else(PoisonError::into_inner).push(payload);
        }
    }
}

pub struct Board {
    /// Holding it is the right to post a job.
    posting: Mutex<()>,
    job: AtomicPtr<()>,
    free_seats: AtomicUsize,
    finished: AtomicUsize,
}

impl Board {
    pub fn new() -> Self {
        Self {
            posting: Mutex::new(()),
            job: AtomicPtr::new(null_mut()),
            free_seats: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
        }
    }

    /// Calls `summon` once `seats` are open, and then `work(0)`. A helper that comes in time calls
    /// `work` with its seat, from 1 to `seats`. A panic on any thread continues on this one.
    pub fn share(&self, seats: usize, summon: impl FnOnce(), work: &(dyn Fn(usize) + Sync)) {
        // While another caller has the helpers, the cores are busy anyway.
        let Ok(posting) = self.posting.try_lock() else {
            return work(0);
        };
        let job = Job { work, panics: Mutex::new(Vec::new()) };
        self.job.store((&raw const job).cast_mut().cast(), SeqCst);
        self.finished.store(0, SeqCst);
        self.free_seats.store(seats, SeqCst);
        job.attempt(|| {
            summon();
            work(0);
        });
        let joined = seats - self.free_seats.swap(0, SeqCst);
        while !spin_until(|| self.finished.load(SeqCst) == joined) {
            yield_now();
        }
        drop(posting);
        let panics = job.panics.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut panics = panics.into_iter();
        if let Some(first) = panics.next() {
            drop(panics);
            resume_unwind(first);
        }
    }

    pub fn has_seat(&self) -> bool {
        self.free_seats.load(SeqCst) > 0
    }

    /// Works on the posted job, if a seat is free.
    pub fn help(&self) {
        if let Ok(seat) = self.free_seats.fetch_update(SeqCst, SeqCst, |free| free.checked_sub(1)) {
            // SAFETY: `share` stores the job before it opens the seats, and neither returns nor
            // unwinds until every helper that took one has counted itself finished.
            let job = unsafe { &*self.job.load(SeqCst).cast::<Job<'_>>() };
            job.attempt(|| (job.work)(seat));
            self.finished.fetch_add(1, SeqCst);
        }
    }
}
