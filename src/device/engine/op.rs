//! Work that has been recorded: a kernel, and a chain of steps on its result.

use std::sync::Arc;

use burn::backend::{DType, DispatchTensor, Shape};
use burn_quant_kernels::cpu::AnyIsa;
use burn_quant_kernels::cpu::dense::{self, Step, Steps};

use super::lazy::Source;
use super::node::Node;
use super::{Lazy, Value, backlog, channels_last};

/// The most steps and operands in a chain. Its operands are all in memory at once.
const MOST_STEPS: usize = 32;
const MOST_OPERANDS: usize = 8;

/// Which steps an op takes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// None.
    Closed,
    /// Those that need no whole rows.
    Tiles,
    /// Any. It only copies its first input.
    Map,
    /// Any. It is the batched product of its two inputs.
    Product,
}

/// Whether an op gives rayon jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Threads {
    /// Not unless an input runs backwards.
    Own,
    /// Not unless an input is a large view.
    Serial,
    Rayon,
}

/// Steps, and the tensors that their indices name.
#[derive(Clone, Default)]
pub struct Chain {
    pub steps: Vec<Step<usize, usize>>,
    pub operands: Vec<Lazy>,
}

type Kernel = dyn Fn(&mut Inputs, &Epilogue) -> Value + Send + Sync;

#[derive(Clone)]
pub struct Op {
    pub inputs: Vec<Lazy>,
    pub chain: Chain,
    pub kind: Kind,
    pub threads: Threads,
    pub run: Arc<Kernel>,
}

/// An op's inputs as it runs. Each is taken once.
pub struct Inputs(Vec<Option<Lazy>>);

/// A chain as it runs.
#[derive(Default)]
pub struct Epilogue {
    pub steps: Vec<Step<usize, usize>>,
    pub operands: Vec<Value>,
}

impl Chain {
    /// Adds a step, with its operands.
    pub fn push(&mut self, step: Step<Lazy, Lazy>) {
        let operands = core::cell::RefCell::new(&mut self.operands);
        let place = |operand: &Lazy| {
            operands.borrow_mut().push(operand.clone());
            operands.borrow().len() - 1
        };
        self.steps.push(step.map_operands(place, place));
    }

    pub fn append(&mut self, other: Self) {
        let moved = |index: &usize| self.operands.len() + index;
        self.steps.extend(other.steps.iter().map(|step| step.map_operands(moved, moved)));
        self.operands.extend(other.operands);
    }
}

impl Op {
    pub fn new(
        (kind, threads): (Kind, Threads),
        inputs: Vec<Lazy>,
        run: impl Fn(&mut Inputs, &Epilogue) -> Value + Send + Sync + 'static,
    ) -> Self {
        Self { inputs, chain: Chain::default(), kind, threads, run: Arc::new(run) }
    }

    pub fn with_chain(self, chain: Chain) -> Self {
        Self { chain, ..self }
    }

    pub(super) fn needs(&self) -> impl Iterator<Item = &Lazy> {
        self.inputs.iter().chain(&self.chain.operands)
    }

    pub(super) fn into_needs(self) -> impl Iterator<Item = Lazy> {
        self.inputs.into_iter().chain(self.chain.operands)
    }

    pub(super) fn takes(&self, chain: &Chain) -> bool {
        let fits = match self.kind {
            Kind::Closed => false,
            Kind::Tiles => !chain.steps.iter().any(Step::needs_whole_rows),
            Kind::Map | Kind::Product => true,
        };
        fits && self.chain.steps.len() + chain.steps.len() <= MOST_STEPS
            && self.chain.operands.len() + chain.operands.len() <= MOST_OPERANDS
    }

    /// All that it needs is ready.
    pub(super) fn may_use_rayon(&self) -> bool {
        let is_copied = |value: &Value| match self.threads {
            Threads::Own => {
                value.is_large_view() && (value.runs_backwards() || value.dtype() != DType::F32)
            }
            _ => value.is_large_view(),
        };
        self.threads == Threads::Rayon
            || self.needs().any(|one| match &one.source {
                Source::Ready(value) => is_copied(value),
                Source::Pending(node) => node.with_value(is_copied),
            })
    }

    /// All that it needs is ready.
    pub(super) fn run(self) -> Value {
        let mut inputs = Inputs(self.inputs.into_iter().map(Some).collect());
        let operands =
            self.chain.operands.into_iter().map(|one| one.into_value().readable()).collect();
        let steps = Epilogue { steps: self.chain.steps, operands };
        steps.in_settled_order((self.run)(&mut inputs, &steps))
    }

    /// Its result, which has this type if it is a float. A GPU's is made at once.
    pub fn defer(self, dtype: Option<DType>) -> Lazy {
        if !self.needs().all(Lazy::is_on_flex) {
            return self.run().into();
        }
        let node = Node::new(self, dtype);
        backlog::note(&node);
        Lazy { source: Source::Pending(node), shape: None, dtype }
    }

    /// As [`Op::defer`] for an op that takes less time than deferring it would.
    pub fn soon(self, dtype: Option<DType>) -> Lazy {
        if self.needs().any(|one| one.waiting().is_some()) || self.may_use_rayon() {
            return self.defer(dtype);
        }
        let value = self.run();
        backlog::count(&value);
        Lazy { dtype, ..value.into() }
    }
}

impl Inputs {
    fn take(&mut self, index: usize) -> (Value, Option<DType>) {
        let input = self.0[index].take().expect("an input is taken once");
        let dtype = input.dtype;
        (input.into_value(), dtype)
    }

    /// As it is, in its own type or in f32.
    pub fn value(&mut self, index: usize) -> Value {
        self.take(index).0
    }

    /// For one of the member's ops.
    pub fn member(&mut self, index: usize) -> DispatchTensor {
        let (value, dtype) = self.take(index);
        value.for_member(dtype).into_tensor()
    }

    /// The same for one that reads any order of axes alike.
    pub fn as_it_lies(&mut self, index: usize) -> DispatchTensor {
        let (value, dtype) = self.take(index);
        value.stored_as(dtype).into_tensor()
    }
}

impl Epilogue {
    /// Which of two tensors takes on their sum depends on what has been read. The order of the sum must
    /// not, since a product's rounding depends on it. Where the two differ, channels-last wins, and else rows do.
    fn in_settled_order(&self, value: Value) -> Value {
        let last = self.steps.iter().rev().take_while(|step| !step.needs_whole_rows());
        let operands = last.filter_map(|step| {
            if let Step::Combine(_, at) = step { Some(&self.operands[*at]) } else { None }
        });
        let sides = Vec::from_iter(operands.filter(|operand| operand.shape() == value.shape()));
        let lies_in = |side: &Value, order: &[usize]| {
            side.lies_in(order) || side.order().is_none() && order.is_sorted()
        };
        if sides.is_empty()
            || value.order().is_some_and(|order| sides.iter().all(|side| lies_in(side, &order)))
        {
            return value;
        }
        let order = channels_last(value.shape().num_dims());
        if sides.into_iter().chain([&value]).any(|side| side.lies_in(&order)) {
            value.in_order(&order)
        } else {
            value.in_rows()
        }
    }

    /// The steps for a result of this shape, whose axes lie in this order.
    pub fn bind(&self, shape: &[usize], order: &[usize]) -> Steps<'_> {
        let bound = self.steps.iter().map(|step| {
            step.map_operands(
                |&at| self.operands[at].strided(shape, order),
                |&at| self.operands[at].strided(shape, order),
            )
        });
        // Models pass their padding's mask whether or not a batch has any.
        bound.filter(|step| !matches!(step, Step::Fill(mask, _) if mask.is_all_zeros())).collect()
    }

    /// Applies the steps to a result whose kernel has not, in its own memory if that is free.
    pub fn after(&self, value: Value, shape: &Shape) -> Value {
        let (isa, mut value) = (AnyIsa::selected(), value.readable());
        let in_rows = Vec::from_iter(0..shape.num_dims());
        let own = value.order().filter(|order| {
            value.shape() == *shape
                && (*order == in_rows || !self.steps.iter().any(Step::needs_whole_rows))
        });
        let order = own.as_ref().unwrap_or(&in_rows);
        let (steps, dims) =
            (self.bind(shape, order), Vec::from_iter(order.iter().map(|&axis| shape[axis])));
        if own.is_some() && steps.is_empty() {
            return value;
        }
        if let Some(values) = own.as_ref().and_then(|_| value.values_mut()) {
            dense::map(isa, None, &steps, &dims, values);
            return value;
        }
        Value::filled(shape, order, |out| {
            dense::map(isa, Some(&value.strided(shape, order)), &steps, &dims, out)
        })
    }
}
