//! A product of two thin matrices, which is only made once something needs its values.
//!
//! Burn's LoRA computes `weight + a · b` before it meets the input, and the gradient of that sum on
//! the way back. Left as factors, neither ever takes the memory of the float weight.

use std::sync::{Arc, OnceLock};

use burn::backend::{DispatchTensor, Shape, TensorMetadata};

use super::tuned;

#[derive(Debug)]
pub struct Factored {
    factors: [DispatchTensor; 2],
    product: OnceLock<DispatchTensor>,
}

impl Factored {
    /// `left · right`, if the two take at most half the memory of the result.
    pub fn new(left: &DispatchTensor, right: &DispatchTensor) -> Option<Self> {
        let (&[rows, depth], &[_, cols]) = (&left.shape()[..], &right.shape()[..]) else {
            return None;
        };
        (depth > 0 && 2 * depth * (rows + cols) <= rows * cols)
            .then(|| Self { factors: [left.clone(), right.clone()], product: OnceLock::new() })
    }

    pub fn left(&self) -> &DispatchTensor {
        &self.factors[0]
    }

    pub fn shape(&self) -> Shape {
        Shape::new([self.factors[0].shape()[0], self.factors[1].shape()[1]])
    }

    pub fn factors(&self) -> Option<[DispatchTensor; 2]> {
        self.product.get().is_none().then(|| self.factors.clone())
    }

    pub fn into_dense(self: Arc<Self>) -> DispatchTensor {
        if let Some(product) = self.product.get() {
            return product.clone();
        }
        // Not `get_or_init`: a rayon worker that waits inside it can be handed a job that reads this.
        let [left, right] = self.factors.clone();
        let product = tuned::matmul(left, right);
        let _ = self.product.set(product.clone());
        product
    }
}
