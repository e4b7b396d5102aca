//! Notes what a weight is used on, for calibration.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Int, Tensor};

#[cfg(feature = "autodiff")]
type Reader = Box<dyn FnOnce(&mut burn::tensor::Gradients) -> Option<Tensor<2>> + Send>;

/// One use of a weight. A probe is zeros that were added to the result, whose gradient they get.
#[allow(clippy::large_enum_variant)] // There are few, and most are products.
#[cfg_attr(not(feature = "autodiff"), allow(dead_code))]
pub enum Sight {
    /// Rows that it multiplied.
    Product { inputs: Tensor<2>, probe: Option<Tensor<2>> },
    /// Rows that it gave.
    Lookup { indices: Tensor<1, Int>, probe: Tensor<2> },
    /// Burn's own layers take no probe. This gives the weight's gradient, a row for each output.
    #[cfg(feature = "autodiff")]
    Parameter(Reader),
}

/// Clones share what they have seen.
#[derive(Clone, Default)]
pub struct Watcher(Arc<Mutex<Vec<Sight>>>);

impl Watcher {
    pub fn note(&self, sight: Sight) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).push(sight);
    }

    /// What it has seen since the last call.
    pub fn take(&self) -> Vec<Sight> {
        std::mem::take(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Notes a product that no probe follows.
    pub(super) fn note_inputs(&self, inputs: Tensor<2>) {
        self.note(Sight::Product { inputs, probe: None });
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Watcher")
    }
}
