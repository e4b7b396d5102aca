//! Adds steps to a tensor: to the op that makes it if they can be, and else in an op of their own.

use burn::backend::{DType, Shape, TensorMetadata};
use burn_quant_kernels::cpu::dense::Step;

use crate::device::engine::{Chain, Kind, Lazy, Op, Threads, half_of};

/// These steps, and the rounding that a result in `dtype` gets.
pub fn rounded(steps: impl IntoIterator<Item = Step<Lazy, Lazy>>, dtype: DType) -> Chain {
    let mut chain = Chain::default();
    steps.into_iter().chain(half_of(dtype).map(Step::Round)).for_each(|step| chain.push(step));
    chain
}

/// The tensor broadcasts to `shape`, and so does each operand.
pub fn then(mut tensor: Lazy, chain: Chain, shape: Shape, dtype: DType) -> Lazy {
    let chain = match tensor.shape() == shape {
        true => match tensor.extend(chain, dtype) {
            Ok(()) => return tensor,
            Err(chain) => chain,
        },
        false => chain,
    };
    let own = shape.clone();
    let op = Op::new((Kind::Map, Threads::Own), vec![tensor], move |inputs, steps| {
        steps.after(inputs.value(0), &own)
    });
    op.with_chain(chain).defer(Some(dtype)).with_shape(shape)
}

/// The same for steps that leave the shape and the type as they are.
pub fn apply(tensor: Lazy, steps: impl IntoIterator<Item = Step<Lazy, Lazy>>) -> Lazy {
    let (shape, dtype) = (tensor.shape(), tensor.dtype());
    then(tensor, rounded(steps, dtype), shape, dtype)
}

/// The shape that two of one rank broadcast to, if they do.
pub fn broadcast(a: &[usize], b: &[usize]) -> Option<Shape> {
    let both = |(&a, &b): (&usize, &usize)| {
        (a == b || a == 1 || b == 1).then_some(if a == 1 { b } else { a })
    };
    let dims: Vec<_> = a.iter().zip(b).map(both).collect::<Option<_>>()?;
    (a.len() == b.len()).then(|| dims.into())
}
