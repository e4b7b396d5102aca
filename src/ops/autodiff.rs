//! Gradients through packed weights, which are constants themselves.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, unary};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, AutodiffBackend};
use burn_quant_kernels::format::scheme::Transfer;
use burn_quant_kernels::format::{Layout, Memo, Product, SchemeLayout};

use super::{PackedOps, Part};

#[derive(Debug)]
struct PackedMatmul;

impl<B: PackedOps> Backward<B, 1> for PackedMatmul {
    /// The graph keeps the packed weight and nothing else.
    type State = (IntTensor<B>, Layout, Product);

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (words, layout, forward) = ops.state;
        let product = Product { sums_rows: !forward.sums_rows, compute: forward.compute.across() };
        unary::<B, _>(ops.parents, ops.node, grads, |grad| {
            B::packed_matmul(grad, words, layout, Memo::default(), product)
        });
    }
}

impl<B: PackedOps, C: CheckpointStrategy> PackedOps for Autodiff<B, C> {
    fn packed_decode(words: IntTensor<Self>, layout: Layout, part: Part) -> FloatTensor<Self> {
        Self::from_inner(B::packed_decode(words, layout, part))
    }

    fn packed_rows(
        words: IntTensor<Self>,
        layout: Layout,
        indices: IntTensor<Self>,
        part: Part,
    ) -> FloatTensor<Self> {
        Self::from_inner(B::packed_rows(words, layout, indices, part))
    }

    fn packed_global(words: IntTensor<Self>, layout: SchemeLayout) -> FloatTensor<Self> {
        Self::from_inner(B::packed_global(words, layout))
    }

    fn packed_transfer(
        out: IntTensor<Self>,
        words: IntTensor<Self>,
        list: IntTensor<Self>,
        transfer: Transfer,
    ) -> IntTensor<Self> {
        B::packed_transfer(out, words, list, transfer)
    }

    fn packed_encode(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        tight: bool,
    ) -> IntTensor<Self> {
        B::packed_encode(Self::inner(values), layout, tight)
    }

    fn packed_encode_given(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        scales: FloatTensor<Self>,
        global: FloatTensor<Self>,
    ) -> IntTensor<Self> {
        B::packed_encode_given(
            Self::inner(values),
            layout,
            Self::inner(scales),
            Self::inner(global),
        )
    }

    fn packed_encode_moved(
        values: FloatTensor<Self>,
        layout: SchemeLayout,
        scales: FloatTensor<Self>,
        global: FloatTensor<Self>,
    ) -> IntTensor<Self> {
        B::packed_encode_moved(
            Self::inner(values),
            layout,
            Self::inner(scales),
            Self::inner(global),
        )
    }

    fn packed_matmul(
        input: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: Layout,
        memo: Memo,
        product: Product,
    ) -> FloatTensor<Self> {
        let (input, node) = input.into_parts();
        let output = B::packed_matmul(input, words.clone(), layout.clone(), memo, product);
        match Backward::<B, 1>::prepare::<C>(PackedMatmul, [node]).compute_bound().stateful() {
            OpsKind::Tracked(prep) => prep.finish((words, layout, product), output),
            OpsKind::UnTracked(prep) => prep.finish(output),
        }
    }
}
