//! Training for a format.

mod convolution_adapters;
mod distillation;
mod floats;
mod scales;
mod unfrozen;

use burn::module::{ModuleVisitor, Param};
use burn::optim::{AdamConfig, GradientsParams, SgdConfig};
use burn::prelude::*;
use burn::store::{BurnpackStore, ModuleSnapshot};
use burn_quant::{Compute, Format, Policy, QEmbedding, QLinear, QuantizeModule};

use crate::support::*;

/// Every kind of layer that can be trained. Off the device, only the last two are packed.
#[derive(Module, Debug)]
struct Net {
    table: nn::Embedding,
    conv: nn::conv::Conv1d,
    linear: nn::Linear,
    own_table: QEmbedding,
    own: QLinear,
}

fn param<const D: usize>(dims: [usize; D], seed: u64, device: &Device) -> Param<Tensor<D>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let values = Vec::from_iter((0..dims.iter().product()).map(|_| 0.3 * (rng.f32() - rng.f32())));
    Param::from_data(TensorData::new(values, dims), device)
}

impl Net {
    fn new(device: &Device) -> Self {
        let linear = |dims: [usize; 2], seed| nn::Linear {
            weight: param(dims, seed, device),
            bias: Some(param([dims[1]], seed, device)),
        };
        let mut conv = nn::conv::Conv1dConfig::new(32, 64, 2).with_bias(false).init(device);
        conv.weight = param([64, 32, 2], 2, device);
        Self {
            table: nn::Embedding { weight: param([9, 32], 1, device) },
            conv,
            linear: linear([64, 80], 3),
            own_table: nn::Embedding { weight: param([9, 32], 4, device) }.into(),
            own: linear([80, 18], 5).into(),
        }
    }

    fn run_on(&self, ids: [i32; 4]) -> Tensor<3> {
        let ids = Tensor::<2, Int>::from_data([ids], &self.table.weight.device());
        let x = self.table.forward(ids.clone()) + self.own_table.forward(ids);
        self.own.forward(
            self.linear.forward(self.conv.forward(x.transpose()).transpose().tanh()).tanh(),
        )
    }

    fn run(&self) -> Tensor<3> {
        self.run_on([3, 1, 8, 3])
    }

    fn loss(&self) -> Tensor<1> {
        (self.run() - 0.3).square().mean()
    }

    fn gradients(&self) -> GradientsParams {
        GradientsParams::from_grads(self.loss().backward(), self)
    }

    fn trained(self, steps: usize) -> Self {
        self.trained_at(3e-3, steps)
    }

    fn trained_at(self, rate: f64, steps: usize) -> Self {
        let mut optimizer = AdamConfig::new().init();
        (0..steps).fold(self, |net, _| {
            let gradients = net.gradients();
            optimizer.step(rate, net, gradients)
        })
    }

    /// With no state in the optimizer.
    fn descended(self, steps: usize) -> Self {
        (0..steps).fold(self, |net, _| {
            let gradients = net.gradients();
            SgdConfig::new().init().step(0.5, net, gradients)
        })
    }

    /// Each float parameter's path, values and gradient.
    fn parameters(&self) -> Vec<(String, Vec<f32>, Vec<f32>)> {
        let mut walk =
            Parameters { path: Vec::new(), gradients: self.loss().backward(), found: Vec::new() };
        self.visit(&mut walk);
        walk.found
    }
}

struct Parameters {
    path: Vec<String>,
    gradients: burn::tensor::Gradients,
    found: Vec<(String, Vec<f32>, Vec<f32>)>,
}

impl ModuleVisitor for Parameters {
    fn enter_module(&mut self, name: &str, _: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if param.is_require_grad() {
            let gradient = param.grad(&self.gradients).map(values).unwrap_or_default();
            self.found.push((self.path.join("."), values(param.val()), gradient));
        }
    }
}

fn devices() -> [Device; 3] {
    let own = burn_quant::device().autodiff();
    [own.clone(), own.gradient_checkpointing(), Device::flex().autodiff()]
}

fn format(name: &str) -> Format {
    name.parse().unwrap()
}

fn number(tensor: Tensor<1>) -> f32 {
    tensor.into_scalar()
}

#[track_caller]
fn assert_close(actual: &[f32], expected: &[f32], bound: f32, what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    let size: f32 = expected.iter().map(|value| value * value).sum();
    assert!(size > 0.0 && error <= bound * size, "{what}: {error:e} of {size:e}");
}

/// A run that is saved in either way and resumed goes on as it would have.
fn assert_resumes(new: impl Fn() -> Net) {
    let (net, mut stores) = (new().descended(3), [(); 2].map(|()| BurnpackStore::from_bytes(None)));
    net.save_into(&mut stores[0]).unwrap();
    net.save_quantized(&mut stores[1]).unwrap();
    let mut resumed = new();
    resumed.load_quantized(&mut stores[1]).unwrap();
    let mut all = vec![resumed];
    // Burn decodes its own layers' packed weights as it saves them.
    if net.table.weight.base().is_require_grad() {
        let mut loaded = new();
        loaded.load_from(&mut stores[0]).unwrap();
        all.extend([loaded, new().load_record(net.clone().into_record())]);
    }
    let expected = [values(net.run()), values(net.descended(2).run())];
    for resumed in all {
        assert_eq!([values(resumed.run()), values(resumed.descended(2).run())], expected);
    }
}
