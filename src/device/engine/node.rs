//! An op and its result, which any number of threads may ask for.
//!
//! A thread that runs an op *claims* it, so that the op gets its inputs to itself, and others wait.
//! It must then be sure to finish. An op that uses rayon is not, since a waiting thread may hold one
//! of its jobs. So such an op is run without a claim, by each thread that needs it.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};

use burn::backend::DType;

use super::lazy::Source;
use super::{Chain, Kind, Lazy, Op, Value, backlog};

#[allow(clippy::large_enum_variant)] // It is in an `Arc` already.
enum State {
    Pending(Op),
    /// With whether any thread waits for it.
    Claimed(bool),
    Ready(Value),
    /// With the message of its panic.
    Failed(String),
}

struct Inner {
    state: State,
    dtype: Option<DType>,
    /// The most ops that led to it and had not run.
    depth: usize,
}

pub struct Node {
    inner: Mutex<Inner>,
    finished: Condvar,
    /// Whether another op does its work along with its own, so that only a read needs its values.
    is_absorbed: AtomicBool,
}

fn depth_after<'a>(needs: impl Iterator<Item = &'a Lazy>) -> usize {
    1 + needs.filter_map(Lazy::node).map(|node| node.depth()).max().unwrap_or(0)
}

impl Node {
    pub(super) fn new(op: Op, dtype: Option<DType>) -> Arc<Self> {
        let inner = Inner { depth: depth_after(op.needs()), state: State::Pending(op), dtype };
        Arc::new(Self {
            inner: Mutex::new(inner),
            finished: Condvar::new(),
            is_absorbed: false.into(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn depth(&self) -> usize {
        self.lock().depth
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.lock().state, State::Ready(_))
    }

    /// Whether it has yet to run, and no other op stands for it.
    pub(super) fn is_due(&self) -> bool {
        matches!(self.lock().state, State::Pending(_)) && !self.is_absorbed.load(Relaxed)
    }

    /// It is ready.
    pub(super) fn with_value<T>(&self, read: impl FnOnce(&Value) -> T) -> T {
        match &self.lock().state {
            State::Ready(value) => read(value),
            _ => unreachable!("the op has run"),
        }
    }

    /// It is ready.
    pub(super) fn into_value(self: Arc<Self>) -> Value {
        match Arc::try_unwrap(self) {
            Ok(node) => match core::mem::replace(&mut node.lock().state, State::Claimed(false)) {
                State::Ready(value) => value,
                _ => unreachable!("the op has run"),
            },
            Err(node) => node.with_value(Value::clone),
        }
    }

    fn finish(&self, state: State) {
        let mut inner = self.lock();
        if matches!(inner.state, State::Ready(_)) {
            return;
        }
        let before = core::mem::replace(&mut inner.state, state);
        inner.depth = 0;
        drop(inner);
        if matches!(before, State::Claimed(true)) {
            self.finished.notify_all();
        }
    }

    /// Runs its op, or else gives a node that must run first. Those before `checked` are known to be ready.
    fn advance(&self, checked: &mut usize) -> Option<Arc<Self>> {
        let mut inner = self.lock();
        let op = loop {
            match &mut inner.state {
                State::Ready(_) => return None,
                State::Failed(message) => panic!("{message}"),
                State::Claimed(is_awaited) => {
                    *is_awaited = true;
                    inner = self.finished.wait(inner).unwrap_or_else(PoisonError::into_inner);
                }
                State::Pending(op) => break op,
            }
        };
        for one in op.needs().skip(*checked) {
            *checked += 1;
            if let Some(node) = one.waiting() {
                return Some(node.clone());
            }
        }
        let op = match op.may_use_rayon() {
            true => op.clone(),
            false => match core::mem::replace(&mut inner.state, State::Claimed(false)) {
                State::Pending(op) => op,
                _ => unreachable!("it was pending"),
            },
        };
        drop(inner);
        match catch_unwind(AssertUnwindSafe(|| op.run())) {
            Ok(value) => {
                backlog::count(&value);
                self.finish(State::Ready(value));
            }
            Err(payload) => {
                let message = payload
                    .downcast_ref()
                    .cloned()
                    .or(payload.downcast_ref().map(|&text: &&str| text.to_owned()));
                self.finish(State::Failed(
                    message.unwrap_or_else(|| "an earlier op panicked".to_owned()),
                ));
                resume_unwind(payload);
            }
        }
        None
    }

    /// Stores a 16-bit result in its own type, now that no kernel is about to read it.
    fn narrow(&self) {
        let Inner { state: State::Ready(value), dtype, .. } = &mut *self.lock() else { return };
        if value.dtype() == DType::F32
            && value.shape().num_elements() > 0
            && value.order().is_some()
        {
            *value = value.clone().stored_as(*dtype);
        }
    }
}

/// Runs each of `nodes`, and all that they need.
pub(super) fn run(nodes: impl IntoIterator<Item = Arc<Node>>) {
    let (mut stack, mut wide) = (Vec::new(), Vec::<Weak<Node>>::new());
    for node in nodes {
        stack.push((node, 0));
        while let Some((node, checked)) = stack.last_mut() {
            if let Some(first) = node.advance(checked) {
                stack.push((first, 0));
                continue;
            }
            if matches!(node.lock().dtype, Some(DType::F16 | DType::BF16)) {
                wide.push(Arc::downgrade(node));
            }
            stack.pop();
        }
    }
    wide.iter().filter_map(Weak::upgrade).for_each(|node| node.narrow());
}

impl Lazy {
    /// Has its own op apply the chain, if that has not run and nothing else needs its result.
    pub fn extend(&mut self, chain: Chain, dtype: DType) -> Result<(), Chain> {
        let Some(node) = self.node().filter(|node| Arc::strong_count(node) == 1) else {
            return Err(chain);
        };
        let depth = depth_after(chain.operands.iter());
        match &mut *node.lock() {
            Inner { state: State::Pending(op), dtype: own, depth: own_depth }
                if op.takes(&chain) =>
            {
                (*own, *own_depth) = (Some(dtype), depth.max(*own_depth));
                op.chain.append(chain);
            }
            _ => return Err(chain),
        }
        node.is_absorbed.store(false, Relaxed);
        self.dtype = Some(dtype);
        Ok(())
    }

    /// Whether [`Lazy::extend`] may succeed.
    pub fn is_open(&self) -> bool {
        self.node().is_some_and(|node| {
            Arc::strong_count(node) == 1
                && matches!(&node.lock().state, State::Pending(op) if op.kind != Kind::Closed)
        })
    }

    /// Its op, if that is of this kind and has not run.
    pub fn op(&self, kind: Kind) -> Option<Op> {
        match &self.node()?.lock().state {
            State::Pending(op) if op.kind == kind => Some(op.clone()),
            _ => None,
        }
    }

    /// Says that only a read needs its values.
    pub fn absorb(&self) {
        self.node().inspect(|node| node.is_absorbed.store(true, Relaxed));
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.node().zip(other.node()).is_some_and(|(own, other)| Arc::ptr_eq(own, other))
    }
}

impl Drop for Node {
    /// A long line of ops would overflow the stack if each dropped the one before it.
    fn drop(&mut self) {
        let needs = |node: &mut Self| {
            let state = &mut node.inner.get_mut().unwrap_or_else(PoisonError::into_inner).state;
            match core::mem::replace(state, State::Claimed(false)) {
                State::Pending(op) => Some(op.into_needs()),
                _ => None,
            }
        };
        let mut left = Vec::from_iter(needs(self).into_iter().flatten());
        while let Some(one) = left.pop() {
            if let Source::Pending(node) = one.source {
                left.extend(Arc::into_inner(node).as_mut().and_then(needs).into_iter().flatten());
            }
        }
    }
}
