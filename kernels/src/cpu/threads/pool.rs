//! Helper threads that join a job within a microsecond.
//!
//! A decode step makes some two hundred products of a few microseconds each, and waking a sleeping
//! thread takes longer than one of them. So helpers spin for a moment before they sleep, and the
//! caller works too and never waits for a helper that has not started.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::desk::{self, Desk, Work, spin_until};

/// How long an idle helper stays awake. It spans the float ops between two products.
const LINGER: Duration = Duration::from_micros(300);

const MAX_HELPERS: usize = 511;

static DESKS: LazyLock<Vec<Desk>> =
    LazyLock::new(|| (0..MAX_HELPERS).map(|_| Desk::new()).collect());

/// Each starts when its desk gets its first ticket, if the system lets it.
static HELPERS: [OnceLock<Option<Thread>>; MAX_HELPERS] = [const { OnceLock::new() }; MAX_HELPERS];

/// The most helpers that one job has wanted. All callers share so many.
static WANTED: AtomicUsize = AtomicUsize::new(0);

/// Calls `work` here with seat 0, and with other seats below `threads` on the helpers that come in
/// time. Any one call must therefore be able to do the whole job.
pub fn share(threads: usize, work: Work<'_>) {
    let seats = threads.saturating_sub(1).min(MAX_HELPERS);
    if WANTED.load(Relaxed) < seats {
        WANTED.fetch_max(seats, Relaxed);
    }
    desk::share(&DESKS[..WANTED.load(Relaxed)], seats, wake, work);
}

fn wake(index: usize) {
    let start = || {
        let helper =
            thread::Builder::new().name("burn-quant".into()).spawn(move || help(&DESKS[index]));
        helper.ok().map(|helper| helper.thread().clone())
    };
    HELPERS[index].get_or_init(start).iter().for_each(Thread::unpark);
}

fn help(desk: &Desk) {
    loop {
        let idle_since = Instant::now();
        while !spin_until(|| desk.has_ticket()) {
            if idle_since.elapsed() < LINGER {
                thread::yield_now();
                continue;
            }
            // This uses up the call that came with the last ticket.
            thread::park_timeout(Duration::ZERO);
            if !desk.has_ticket() {
                thread::park();
            }
            // Even if that job is over, the next one is likely close behind.
            break;
        }
        desk.help();
    }
}
