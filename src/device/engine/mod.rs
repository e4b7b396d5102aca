//! Defers the CPU's ops until a value is read.
//!
//! Burn holds the device's lock while an op is given to the backend, and not while a read is
//! awaited. So an op only makes a [`node`], and a read does the work. Threads then run side by side,
//! and a kernel can take on the ops that follow it. A GPU has a queue of its own, so its ops run at once.

// Each uses only those above it, except that a node's op holds lazy tensors.
mod aside;
mod value;

mod lazy;
mod node;
mod op;

mod backlog;
mod member;

pub use aside::aside;
pub use backlog::{finish_all, read, read_in_rows};
pub use lazy::Lazy;
pub(crate) use member::member;
pub use member::{Arg, Given, Outcome, Recorder, Slot};
pub use op::{Chain, Epilogue, Inputs, Kind, Op, Threads};
pub use value::{Value, channels_last, half_of, in_rows};
