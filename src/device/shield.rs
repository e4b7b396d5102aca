//! Keeps a rayon worker from locking a device that it has locked already.
//!
//! Burn holds the device's lock during an op, and Flex spreads large ops over rayon. A worker that
//! waits for its own op takes on other jobs meanwhile. If one of those uses the device, as each does
//! under `par_iter`, the worker waits for itself for good. So such ops run in a pool that has no
//! other jobs, while the worker really waits.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::{panic, thread};

use burn::backend::{DispatchTensor, Shape, TensorMetadata};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// Flex gives rayon no op on tensors that has fewer values.
const LARGE: usize = 32 * 1024;

thread_local! {
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread could be handed a job of the caller's.
pub fn is_exposed() -> bool {
    rayon::current_thread_index().is_some() && rayon::current_num_threads() > 1 && !INSIDE.get()
}

/// Whether an op may be large. It has no more values than all its operands broadcast against each other.
pub fn may_be_large(shapes: &[Option<Shape>]) -> bool {
    let mut shapes: Vec<_> = shapes.iter().flatten().collect();
    shapes.dedup();
    shapes.iter().fold(1usize, |bound, shape| bound.saturating_mul(shape.num_elements())) >= LARGE
}

/// Keeps the ops of `work` on the caller's thread. They must be a GPU's, which give rayon no jobs.
#[cfg(feature = "cubecl")]
pub fn on_this_thread<T>(work: impl FnOnce() -> T) -> T {
    let before = INSIDE.replace(true);
    let outcome = panic::catch_unwind(panic::AssertUnwindSafe(work));
    INSIDE.set(before);
    outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
}

pub fn shielded<T: Send>(op: impl FnOnce() -> T + Send) -> T {
    shielded_if(is_exposed(), op)
}

#[inline]
pub fn shielded_if<T: Send>(needed: bool, op: impl FnOnce() -> T + Send) -> T {
    let mut job = Once { op: Some(op), result: None };
    run(needed, &mut job);
    job.result.expect("the op has run")
}

/// Unlike a `dyn FnMut`, it has one entry, so each of the hundreds of ops is compiled once.
trait Job: Send {
    fn run(&mut self);
}

struct Once<F, T> {
    op: Option<F>,
    result: Option<T>,
}

impl<F: FnOnce() -> T + Send, T: Send> Job for Once<F, T> {
    fn run(&mut self) {
        if let Some(op) = self.op.take() {
            self.result = Some(op());
        }
    }
}

#[inline(never)]
fn run(needed: bool, job: &mut dyn Job) {
    if needed { elsewhere(job) } else { job.run() }
}

#[cold]
fn elsewhere(job: &mut dyn Job) {
    static POOLS: Mutex<BTreeMap<usize, Arc<ThreadPool>>> = Mutex::new(BTreeMap::new());
    let threads = rayon::current_num_threads();
    let start = || {
        let builder = ThreadPoolBuilder::new().num_threads(threads);
        Arc::new(builder.start_handler(|_| INSIDE.set(true)).build().expect("threads can start"))
    };
    let pool = POOLS
        .lock()
        .unwrap_or_else(PoisonError::into_inner)
        .entry(threads)
        .or_insert_with(start)
        .clone();
    // `install` itself would let this worker take on jobs.
    thread::scope(|scope| scope.spawn(|| pool.install(|| job.run())).join())
        .unwrap_or_else(|payload| panic::resume_unwind(payload));
}

/// The shape of an argument that is a tensor. [`NoOperand`] answers for the others.
pub trait Operand {
    fn operand_shape(&self) -> Option<Shape>;
}

impl Operand for DispatchTensor {
    fn operand_shape(&self) -> Option<Shape> {
        Some(self.shape())
    }
}

impl<T: TensorMetadata> Operand for Vec<T> {
    fn operand_shape(&self) -> Option<Shape> {
        Some(Shape::new([self.iter().map(|tensor| tensor.shape().num_elements()).sum()]))
    }
}

pub trait NoOperand {
    fn operand_shape(&self) -> Option<Shape> {
        None
    }
}

impl<T> NoOperand for &T {}

/// Runs an op on the member, decoding any packed operand. `always` is for ops that Flex spreads
/// over rayon at any size.
macro_rules! member {
    (always $name:ident($($arg:ident),*)) => {
        member!($crate::device::shield::is_exposed(), $name($($arg),*))
    };
    ($name:ident($($arg:ident),*)) => {{
        #[allow(unused_imports)]
        use $crate::device::shield::{NoOperand, Operand, is_exposed, may_be_large};
        member!(is_exposed() && may_be_large(&[$((&$arg).operand_shape()),*]), $name($($arg),*))
    }};
    ($needed:expr, $name:ident($($arg:ident),*)) => {
        $crate::device::shield::shielded_if($needed, move || {
            burn::backend::Dispatch::$name($($crate::backend::forward::Convert::convert($arg)),*)
        })
    };
}
pub(super) use member;
