//! Bounds what a thread's ops may keep in memory while nothing is read.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use burn::backend::DispatchTensor;

use super::node::{self, Node};
use super::{Lazy, Value, aside};

/// The most ops that wait.
const MOST_OPS: usize = 2048;
/// The bytes of new tensors, any of which a waiting op may hold, after which all ops run.
const MOST_BYTES: usize = 64 << 20;
/// The last ops are left waiting, since those that follow may still spare their memory.
const SPARED: usize = 16;

thread_local! {
    /// In the order of their recording.
    static RECORDED: RefCell<Vec<Weak<Node>>> = const { RefCell::new(Vec::new()) };
    static BYTES: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn count(value: &Value) {
    BYTES.set(BYTES.get().saturating_add(
        value.on_flex().map_or(0, |tensor| tensor.layout().num_elements() * value.dtype().size()),
    ));
}

/// Forgets the ops that have run or been dropped, and counts the others.
fn prune() -> usize {
    let left = RECORDED.try_with(|all| {
        let mut all = all.borrow_mut();
        all.retain(|node| node.upgrade().is_some_and(|node| node.is_due()));
        all.len()
    });
    left.unwrap_or(0)
}

/// Takes all but the last `spared` ops, and gives what runs them.
fn take(spared: usize) -> impl FnOnce() + Send {
    let due = RECORDED
        .with_borrow_mut(|all| Vec::from_iter(all.drain(..all.len().saturating_sub(spared))));
    BYTES.set(0);
    move || {
        node::run(due.into_iter().filter_map(|node| node.upgrade()).filter(|node| node.is_due()))
    }
}

/// It is called under the device's lock.
pub(super) fn note(node: &Arc<Node>) {
    let Ok(count) = RECORDED.try_with(|all| {
        all.borrow_mut().push(Arc::downgrade(node));
        all.borrow().len()
    }) else {
        return;
    };
    let is_heavy = BYTES.get() > MOST_BYTES && count > 2 * SPARED;
    if is_heavy || count >= MOST_OPS {
        match prune() {
            ..=SPARED => BYTES.set(0),
            left if is_heavy || left > MOST_OPS / 2 => aside(take(SPARED)),
            _ => {}
        }
    }
    // A line of ops may pass through many threads, none of which records much.
    if node.depth() > 2 * MOST_OPS {
        aside(|| node::run([node.clone()]));
    }
}

/// Runs all that this thread has recorded, under the device's lock.
pub fn finish_all() {
    if prune() > 0 {
        aside(take(0));
    }
}

/// A tensor's values. The caller does not hold the device's lock, or is [aside].
pub fn read(tensor: Lazy) -> DispatchTensor {
    let dtype = tensor.dtype;
    value_of(tensor).stored_as(dtype).into_tensor()
}

/// The same, with the axes of a kernel's result in their usual order.
pub fn read_in_rows(tensor: Lazy) -> DispatchTensor {
    let dtype = tensor.dtype;
    value_of(tensor).for_member(dtype).into_tensor()
}

fn value_of(tensor: Lazy) -> Value {
    if let Some(node) = tensor.waiting() {
        node::run([node.clone()]);
        match prune() {
            0 => BYTES.set(0),
            left if left > SPARED && BYTES.get() > MOST_BYTES => take(SPARED)(),
            _ => {}
        }
    }
    tensor.into_value()
}
