//! Adam with steps in proportion to each value, so that one learning rate suits every model.

use std::collections::HashMap;

use burn::module::{Module, ModuleMapper, Param, ParamId};
use burn::tensor::{Device, GradientCheckpointingStrategy, Gradients, Tensor, TensorData};

use crate::tensor::{floats, with_autodiff_of};
use crate::{Error, Result};

/// What is left of the means of the gradient and of its square after a step.
const DECAYS: [f32; 2] = [0.9, 0.98];

/// The values of some parameters.
pub type Values = HashMap<ParamId, Vec<f32>>;

struct State {
    /// The size of a step, over the learning rate.
    units: Vec<f32>,
    /// The sum of the gradients since the last step.
    gradient: Vec<f32>,
    means: Vec<[f32; 2]>,
}

#[derive(Default)]
pub struct Adam {
    pub values: Values,
    states: HashMap<ParamId, State>,
    steps: i32,
}

impl State {
    fn new(values: &[f32], is_gain: bool) -> Self {
        let usual =
            (values.iter().map(|value| value.abs()).sum::<f32>() / values.len() as f32).max(1e-3);
        let units = values
            .iter()
            .map(|value| if is_gain { 1.0 } else { (value.abs() + usual) / 2.0 })
            .collect();
        Self { units, gradient: vec![0.0; values.len()], means: vec![[0.0; 2]; values.len()] }
    }
}

/// Puts the parameters that are not frozen under autodiff, and notes them.
struct Tracker<'a> {
    adam: &'a mut Adam,
    strategy: GradientCheckpointingStrategy,
    name: String,
}

impl ModuleMapper for Tracker<'_> {
    fn enter_module(&mut self, name: &str, _: &str) {
        name.clone_into(&mut self.name);
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !param.clone().train().is_require_grad() {
            return param;
        }
        let values = floats(param.val());
        self.adam
            .states
            .insert(param.id, State::new(&values, crate::nn::GAINS.contains(&&*self.name)));
        self.adam.values.insert(param.id, values);
        param.map(|own| {
            own.autodiff().with_gradient_checkpointing_strategy(self.strategy).require_grad()
        })
    }
}

struct Collector<'a>(&'a mut HashMap<ParamId, State>, &'a mut Gradients);

impl burn::module::ModuleVisitor for Collector<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let Some(state) = self.0.get_mut(&param.id) else { return };
        let own = param.grad_remove(self.1).map(floats).unwrap_or_default();
        state.gradient.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
    }
}

/// Gives parameters these values, and changes nothing else about them.
pub struct Setter<'a>(pub &'a Values);

impl ModuleMapper for Setter<'_> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(values) = self.0.get(&param.id) else { return param };
        param.map(|old| {
            let (data, device): (_, Device) =
                (TensorData::new(values.clone(), old.dims()), old.device());
            let new = Tensor::from_data(data, (&device.clone().without_autodiff(), old.dtype()));
            with_autodiff_of(new, &device).set_require_grad(old.is_require_grad())
        })
    }
}

impl Adam {
    /// Takes a module outside autodiff. Only what is trained goes under it, so dropout stays off and no running mean changes.
    pub fn track<M: Module>(&mut self, module: M, strategy: GradientCheckpointingStrategy) -> M {
        module.map(&mut Tracker { adam: self, strategy, name: String::new() })
    }

    pub fn add(&mut self, module: &impl Module, mut gradients: Gradients) {
        module.visit(&mut Collector(&mut self.states, &mut gradients));
    }

    /// Follows the gradients that were added since the last step.
    pub fn step<M: Module>(&mut self, module: M, rate: f32) -> Result<M> {
        self.steps += 1;
        let [first, second] = DECAYS.map(|decay| 1.0 - decay.powi(self.steps));
        for (id, State { units, gradient, means }) in &mut self.states {
            if !gradient.iter().all(|own| own.is_finite()) {
                return Err(Error::InvalidData("a gradient of the loss is not finite".to_owned()));
            }
            let values = self.values.get_mut(id).expect("each state has values");
            for (((value, unit), own), [mean, square]) in
                values.iter_mut().zip(units).zip(gradient).zip(means)
            {
                let own = std::mem::take(own);
                *mean = own + DECAYS[0] * (*mean - own);
                *square = own * own + DECAYS[1] * (*square - own * own);
                *value -= rate * *unit * (*mean / first) / ((*square / second).sqrt() + 1e-12);
            }
        }
        Ok(module.map(&mut Setter(&self.values)))
    }
}
