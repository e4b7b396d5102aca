//! Lends a job that borrows from its caller to other threads.
//!
//! Each helper has a desk on a cache line of its own, so no more than two threads touch one for a job.
//!
//! ```text
//! caller: put a ticket on each free desk, work, take back those still there, wait for the others
//! helper: take the ticket on its desk, work, clear the desk
//! ```

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr::null_mut;
use std::sync::PoisonError;

use super::sync::atomic::{AtomicPtr, Ordering::SeqCst};
use super::sync::{Mutex, spin_loop, yield_now};

/// Spins between offers of the core to other threads.
const SPINS: usize = 64;

/// The bit of a ticket's address which says that its helper is at work.
const TAKEN: usize = 1;

/// Takes a seat, and what to call now and then so that helpers who have become free can join.
pub type Work<'a> = &'a (dyn Fn(usize, &mut dyn FnMut()) + Sync);

pub fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        spin_loop();
        done()
    })
}

struct Job<'a> {
    work: Work<'a>,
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

struct Ticket<'a> {
    job: &'a Job<'a>,
    seat: usize,
}

/// Holds nothing, or the address of a ticket.
#[repr(align(128))]
pub struct Desk(AtomicPtr<()>);

impl Desk {
    pub fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// Only its own helper asks.
    pub fn has_ticket(&self) -> bool {
        !self.0.load(SeqCst).is_null()
    }

    /// Works on the job that is offered, if one is.
    pub fn help(&self) {
        let take = |ticket: *mut ()| {
            (!ticket.is_null() && ticket.addr() & TAKEN == 0).then(|| taken(ticket))
        };
        if let Ok(ticket) = self.0.fetch_update(SeqCst, SeqCst, take) {
            // SAFETY: `share` neither returns nor unwinds while a desk shows one of its tickets.
            let Ticket { job, seat } = unsafe { &*ticket.cast::<Ticket<'_>>() };
            job.attempt(|| (job.work)(*seat, &mut || {}));
            self.0.store(null_mut(), SeqCst);
        }
    }

    fn replace(&self, old: *mut (), new: *mut ()) -> bool {
        // Reading first leaves a busy desk's line shared.
        self.0.load(SeqCst) == old && self.0.compare_exchange(old, new, SeqCst, SeqCst).is_ok()
    }
}

fn taken(ticket: *mut ()) -> *mut () {
    ticket.map_addr(|address| address | TAKEN)
}

/// Works in seat 0, and offers the seats from 1 to `seats` at the first desks that are free, calling
/// `wake` with the index of each. A panic on any thread continues on this one.
pub fn share(desks: &[Desk], seats: usize, wake: impl Fn(usize), work: Work<'_>) {
    let job = Job { work, panics: Mutex::new(Vec::new()) };
    let tickets = Vec::from_iter((1..=seats).map(|seat| Ticket { job: &job, seat }));
    let mut offers: Vec<(&Desk, *mut ())> = Vec::with_capacity(seats);
    let mut offer = || {
        for (index, desk) in desks.iter().enumerate() {
            let Some(ticket) = tickets.get(offers.len()) else { return };
            let ticket = core::ptr::from_ref(ticket).cast_mut().cast();
            if desk.replace(null_mut(), ticket) {
                offers.push((desk, ticket));
                wake(index);
            }
        }
    };
    job.attempt(|| {
        offer();
        work(0, &mut offer);
    });
    offers.retain(|&(desk, ticket)| !desk.replace(ticket, null_mut()));
    for (desk, ticket) in offers {
        while !spin_until(|| desk.0.load(SeqCst) != taken(ticket)) {
            yield_now();
        }
    }
    let mut panics = job.panics.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter();
    if let Some(first) = panics.next() {
        drop(panics);
        resume_unwind(first);
    }
}
