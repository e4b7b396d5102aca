//! Runs work that may use rayon while the device's lock is held.
//!
//! The caller's pool will not do. Its workers may all be waiting for that lock, and one that waits
//! for its own job takes on others meanwhile, which may want the lock again.

use std::cell::Cell;
use std::sync::{Mutex, PoisonError};
use std::{panic, thread};

use rayon::{ThreadPool, ThreadPoolBuilder};

static IDLE: Mutex<Vec<ThreadPool>> = Mutex::new(Vec::new());

thread_local! {
    static IS_ASIDE: Cell<bool> = const { Cell::new(false) };
}

pub fn aside<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let (mut work, mut result) = (Some(work), None);
    run(&mut || result = work.take().map(|work| work()));
    result.expect("the work has run")
}

fn run(work: &mut (dyn FnMut() + Send)) {
    let (threads, is_worker) =
        (rayon::current_num_threads(), rayon::current_thread_index().is_some());
    // The only worker of a pool never waits for a job.
    if IS_ASIDE.get() || is_worker && threads == 1 || cfg!(target_family = "wasm") {
        return work();
    }
    let idle = || IDLE.lock().unwrap_or_else(PoisonError::into_inner);
    let found = idle().extract_if(.., |pool| pool.current_num_threads() == threads).next();
    let pool = found.unwrap_or_else(|| {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        builder.start_handler(|_| IS_ASIDE.set(true)).build().expect("threads can start")
    });
    let outcome = match is_worker {
        // `install` itself would let this worker take on jobs.
        true => thread::scope(|scope| scope.spawn(|| pool.install(work)).join()),
        false => panic::catch_unwind(panic::AssertUnwindSafe(|| pool.install(work))),
    };
    idle().push(pool);
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
}
