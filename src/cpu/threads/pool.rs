//! Helper threads that join a job within a microsecond.
//!
//! A decode step makes some two hundred products of a few microseconds each, and waking a sleeping
//! thread takes longer than one of them. So helpers spin for a moment before they sleep, and the
//! caller works too and never waits for a helper that has not started.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::board::{Board, spin_until};

/// How long an idle helper stays awake. It spans the float ops between two products.
const LINGER: Duration = Duration::from_micros(300);

static BOARD: LazyLock<Board> = LazyLock::new(Board::new);

/// The helpers that have been started, and those of them that sleep.
static HELPERS: AtomicUsize = AtomicUsize::new(0);
static SLEEPERS: AtomicUsize = AtomicUsize::new(0);
static BED: Mutex<()> = Mutex::new(());
static ALARM: Condvar = Condvar::new();

fn bed() -> MutexGuard<'static, ()> {
    BED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Calls `work(0)` here, and `work(seat)` for other seats below `threads` on the helpers that come
/// in time. Any one call must therefore be able to do the whole job.
pub fn share(threads: usize, work: &(dyn Fn(usize) + Sync)) {
    let seats = threads.saturating_sub(1);
    BOARD.share(seats, || summon(seats), work);
}

/// Starts and wakes helpers for `seats`. One caller at a time comes here.
fn summon(seats: usize) {
    while HELPERS.load(SeqCst) < seats
        && thread::Builder::new().name("burn-quant".into()).spawn(help).is_ok()
    {
        HELPERS.fetch_add(1, SeqCst);
    }
    let awake = HELPERS.load(SeqCst) - SLEEPERS.load(SeqCst);
    if awake < seats {
        let _bed = bed();
        (awake..seats).for_each(|_| ALARM.notify_one());
    }
}

fn help() {
    loop {
        wait_for_a_seat();
        BOARD.help();
    }
}

fn wait_for_a_seat() {
    let idle_since = Instant::now();
    while !spin_until(|| BOARD.has_seat()) {
        if idle_since.elapsed() < LINGER {
            thread::yield_now();
            continue;
        }
        let bed = bed();
        // Counted before the check, so that `summon` sees the sleeper or the sleeper sees the seat.
        SLEEPERS.fetch_add(1, SeqCst);
        if !BOARD.has_seat() {
            drop(ALARM.wait(bed));
        }
        SLEEPERS.fetch_sub(1, SeqCst);
        // Even if that job is over, the next one is likely close behind.
        return;
    }
}
