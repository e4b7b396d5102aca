//! Gradients through packed weights, which are constants themselves.

use burn::backend::autodiff::checkpoint::{base::Checkpointer, strategy::CheckpointStrategy};
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind, binary, unary};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, AutodiffBackend, FloatDType, Shape, TensorMetadata};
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

#[derive(Debug)]
struct Through;

impl<B: PackedOps> Backward<B, 2> for Through {
    /// The input, the parameter's type, and the rest of the op's arguments.
    type State = (FloatTensor<B>, FloatDType, IntTensor<B>, Layout, Option<usize>);

    fn backward(self, ops: Ops<Self::State, 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (input, dtype, words, layout, group) = ops.state;
        let of_param = |grad| {
            let values =
                B::float_cast(B::float_matmul(B::float_swap_dims(grad, 0, 1), input), dtype);
            let Some(group) = group else { return values };
            let [rows, cols] = layout.matrix();
            let mut terms =
                B::float_mul(values, B::packed_decode(words, layout, Part::Values(dtype)));
            let groups = cols.div_ceil(group);
            if cols < groups * group {
                let zeros = B::float_zeros(
                    Shape::new([rows, groups * group - cols]),
                    &terms.device(),
                    dtype,
                );
                terms = B::float_cat(vec![terms, zeros], 1);
            }
            let sums =
                B::float_sum_dim(B::float_reshape(terms, Shape::new([rows * groups, group])), 1);
            B::float_reshape(sums, Shape::new([rows, groups]))
        };
        binary::<B, _, _>(ops.parents, ops.node, grads, |grad| grad, of_param);
    }
}

impl<B: PackedOps, C: CheckpointStrategy> PackedOps for Autodiff<B, C> {
    fn packed_through(
        output: FloatTensor<Self>,
        input: FloatTensor<Self>,
        param: FloatTensor<Self>,
        words: IntTensor<Self>,
        layout: Layout,
        group: Option<usize>,
    ) -> FloatTensor<Self> {
        let ((output, node), (param, param_node)) = (output.into_parts(), param.into_parts());
        let state = (Self::inner(input), param.dtype().into(), words, layout, group);
        match Backward::<B, 2>::prepare::<C>(Through, [node, param_node]).compute_bound().stateful()
        {
            OpsKind::Tracked(prep) => prep.finish(state, output),
            OpsKind::UnTracked(prep) => prep.finish(output),
        }
    }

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
