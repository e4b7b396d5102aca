//! Helper threads that join a job within a microsecond.
//!
//! A decode step makes some two hundred products of a few microseconds each, and waking a sleeping
//! thread takes longer than one of them. So helpers spin for a moment before they sleep, and the
//! caller works too and never waits for a helper that has not started.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{hint, thread};

/// How long an idle helper stays awake. It spans the float ops between two products.
const LINGER: Duration = Duration::from_micros(300);

/// Spins between offers of the core to other threads.
const SPINS: usize = 64;

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Job<'_> {
    fn run(&self, seat: usize) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(|| (self.work)(seat))) {
            *lock(&self.panic) = Some(payload);
        }
    }
}

/// The job on offer: its address, the seats still free, and the helpers that have left it.
static JOB: AtomicPtr<()> = AtomicPtr::new(std::ptr::null_mut());
static FREE_SEATS: AtomicUsize = AtomicUsize::new(0);
static FINISHED: AtomicUsize = AtomicUsize::new(0);

/// The number of helpers started. Holding the lock is the right to offer a job.
static HELPERS: Mutex<usize> = Mutex::new(0);

static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
static BED: Mutex<()> = Mutex::new(());
static ALARM: Condvar = Condvar::new();

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `work(0)` here, and `work(seat)` for other seats below `threads` on the helpers that come
/// in time. Any one call must therefore be able to do the whole job.
pub fn share(threads: usize, work: &(dyn Fn(usize) + Sync)) {
    // While another caller has the helpers, the cores are busy anyway.
    let Ok(mut helpers) = HELPERS.try_lock() else {
        return work(0);
    };
    while *helpers + 1 < threads
        && thread::Builder::new().name("burn-quant".into()).spawn(help).is_ok()
    {
        *helpers += 1;
    }
    let seats = threads.saturating_sub(1).min(*helpers);

    let job = Job { work, panic: Mutex::new(None) };
    JOB.store((&raw const job).cast_mut().cast(), SeqCst);
    FINISHED.store(0, SeqCst);
    FREE_SEATS.store(seats, SeqCst);
    let awake = *helpers - SLEEPERS.load(SeqCst);
    if awake < seats {
        let _bed = lock(&BED);
        (awake..seats).for_each(|_| ALARM.notify_one());
    }

    job.run(0);
    let joined = seats - FREE_SEATS.swap(0, SeqCst);
    while !spin_until(|| FINISHED.load(SeqCst) == joined) {
        thread::yield_now();
    }
    drop(helpers);
    if let Some(payload) = lock(&job.panic).take() {
        resume_unwind(payload);
    }
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        hint::spin_loop();
        done()
    })
}

fn help() {
    loop {
        wait_for_a_seat();
        if let Ok(seat) = FREE_SEATS.fetch_update(SeqCst, SeqCst, |free| free.checked_sub(1)) {
            // SAFETY: `share` stores the job before it opens the seats, and neither returns nor
            // unwinds until every helper that took one has counted itself finished.
            let job = unsafe { &*JOB.load(SeqCst).cast::<Job<'_>>() };
            job.run(seat);
            FINISHED.fetch_add(1, SeqCst);
        }
    }
}

fn wait_for_a_seat() {
    let has_seat = || FREE_SEATS.load(SeqCst) > 0;
    let idle_since = Instant::now();
    while !spin_until(has_seat) {
        if idle_since.elapsed() < LINGER {
            thread::yield_now();
            continue;
        }
        let bed = lock(&BED);
        // Counted before the check, so that `share` sees the sleeper or the sleeper sees the seat.
        SLEEPERS.fetch_add(1, SeqCst);
        if !has_seat() {
            drop(ALARM.wait(bed));
        }
        SLEEPERS.fetch_sub(1, SeqCst);
        // Even if that job is over, the next one is likely close behind.
        return;
    }
}
