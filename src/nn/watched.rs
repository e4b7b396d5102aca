//! What a weight tells its [`Watcher`](crate::device::Watcher). Under autodiff it also arranges for a gradient.

use burn::module::Param;
use burn::tensor::{Int, Tensor};

use super::Weight;
use crate::QTensor;
use crate::device::{Sight, from_view};

fn as_rows<const D: usize>(tensor: Tensor<D>) -> Tensor<2> {
    let cols = tensor.dims()[D - 1];
    tensor.reshape([-1, cols as isize])
}

impl Weight {
    /// Puts it under autodiff, with this way of checkpointing or the default one, and asks for no gradient.
    #[cfg(feature = "autodiff")]
    pub fn freeze_under_autodiff(
        &mut self,
        strategy: Option<burn::tensor::GradientCheckpointingStrategy>,
    ) {
        use super::weight::Values;

        let strategy = strategy.unwrap_or_default();
        self.values = match self.values.clone() {
            Values::Packed(id, packed) => Values::Packed(
                id,
                packed.map_words(|words| {
                    words.autodiff().with_gradient_checkpointing_strategy(strategy)
                }),
            ),
            Values::Float(param) => Values::Float(
                param
                    .set_require_grad(false)
                    .map(|values| values.autodiff().with_gradient_checkpointing_strategy(strategy)),
            ),
        };
    }

    /// The output plus a probe, and the probe, if the weight is under autodiff.
    fn probed<const D: usize>(&self, output: Tensor<D>) -> (Tensor<D>, Option<Tensor<2>>) {
        let (dims, device) = (output.dims(), self.device());
        if !device.is_autodiff() {
            return (output, None);
        }
        let shape = [dims[..D - 1].iter().product(), dims[D - 1]];
        let probe = Tensor::zeros(shape, (&device, output.dtype())).require_grad();
        (output + probe.clone().reshape(dims), Some(probe))
    }

    pub(super) fn watch_product<const D: usize>(
        &self,
        input: Tensor<D>,
        output: Tensor<D>,
    ) -> Tensor<D> {
        let is_empty = || input.dims().contains(&0) || output.dims().contains(&0);
        let Some(watcher) = self.watcher.as_ref().filter(|_| !is_empty()) else { return output };
        let (output, probe) = self.probed(output);
        let inputs = as_rows(input.dequantize().without_autodiff());
        watcher.note(Sight::Product { inputs, probe });
        output
    }

    pub(super) fn watch_lookup(&self, indices: Tensor<1, Int>, output: Tensor<3>) -> Tensor<3> {
        let Some(watcher) = self.watcher.as_ref().filter(|_| !output.dims().contains(&0)) else {
            return output;
        };
        let (output, probe) = self.probed(output);
        if let Some(probe) = probe {
            watcher.note(Sight::Lookup { indices, probe });
        }
        output
    }

    /// The parameter of a stock layer that holds `packed`.
    pub(super) fn watched_param<const D: usize>(
        &self,
        param: Param<Tensor<D>>,
        packed: &QTensor,
    ) -> Param<Tensor<D>> {
        let (turned, dtype) = (self.role.turns_schemes(), param.dtype().into());
        let mut view = packed.view(turned, param.dims(), dtype, self.compute);
        view.watcher = self.watcher.clone();
        let param = param.map(|_| from_view(view, &packed.device()));
        #[cfg(feature = "autodiff")]
        if let Some(watcher) = self.watcher.as_ref().filter(|_| packed.device().is_autodiff()) {
            let param = param.set_require_grad(true);
            let leaf = Tensor::clone(&param);
            watcher.note(Sight::Parameter(Box::new(move |gradients| {
                let gradient = leaf.grad_remove(gradients)?.reshape([leaf.dims()[0] as isize, -1]);
                Some(if turned { gradient.transpose() } else { gradient })
            })));
            return param;
        }
        param
    }
}
