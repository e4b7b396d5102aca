//! Gradients through packed weights, which are constants themselves.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, AutodiffBackend};
use burn::tensor::FloatDType;

use super::PackedOps;
use crate::format::{Compute, Layout, Product};

#[derive(Debug)]
struct PackedMatmul;

impl<B: PackedOps> Backward<B, 1> for PackedMatmul {
    /// The graph keeps the packed weight and nothing else.
    type State = (IntTensor<B>, Layout, Product);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (words, layout, forward) = ops.state;
        let product = Product { sums_rows: !forward.sums_rows, compute: Compute::Exact };
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            B::packed_matmul(grad, words, &layout, product)
        });
    }
}

impl<B: PackedOps, C: CheckpointStrategy> PackedOps for Autodiff<B, C> {
    fn packed_decode(
        words: IntTensor<Self>,
        layout: &Layout,
        dtype: FloatDType,
    ) -> FloatTensor<Self> {
        Self::from_inner(B::packed_decode(words, layout, dtype))
    }

    fn packed_rows(
        words: IntTensor<Self>,
        layout: &Layout,
        indices: IntTensor<Self>,
        dtype: FloatDType,
    ) -> FloatTensor<Self> {
        Self::from_inner(B::packed_rows(words, layout, indices, dtype))
    }

    fn packed_matmul(
        input: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: &Layout,
        product: Product,
    ) -> FloatTensor<Self> {
        let (input, node) = input.into_parts();
        let output = B::packed_matmul(input, words.clone(), layout, product);
        match Backward::<B, 1>::prepare::<C>(PackedMatmul, [node]).compute_bound().stateful() {
            OpsKind::Tracked(prep) => prep.finish((words, layout.clone(), product), output),
            OpsKind::UnTracked(prep) => prep.finish(output),
        }
    }
}
