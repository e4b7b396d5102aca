//! Burn's own layers on `burn_quant::device()`.

mod across;
mod comparing;
mod float_ops;
mod images;
mod limits;
mod loading;
mod modules;
mod own_layers;
mod placement;
mod policy;
mod programs;
#[cfg(feature = "remote")]
mod remote;
mod saving;
mod schemes;
mod threads;
mod training;
mod weights;

use burn::module::{ModuleMapper, Param};
use burn::prelude::*;
use burn_quant::testing::private_device;
use burn_quant::{Compute, Format, Policy, QuantizeModule, device};

use crate::support::{relative_error, uneven};

/// Relative squared errors: of sums in another order, and of rounded activations.
const EXACT: f64 = 1e-10;
const INT8: f64 = 5e-4;

fn on<const D: usize>(device: &Device, dims: [usize; D], seed: u64) -> Tensor<D> {
    Tensor::from_data(uneven(dims, seed).into_data(), device)
}

#[track_caller]
fn assert_close<const D: usize>(
    actual: Tensor<D>,
    expected: Tensor<D>,
    bound: f64,
    what: impl std::fmt::Debug,
) {
    let error = relative_error(actual, expected);
    assert!(error <= bound, "{what:?}: {error:e}");
}

/// The module with weights that follow from a seed.
fn seeded<M: Module>(module: M) -> M {
    struct Seeds(u64);
    impl ModuleMapper for Seeds {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            self.0 += 1;
            param.map(|old| {
                on(&old.device(), old.dims(), self.0).set_require_grad(old.is_require_grad())
            })
        }
    }
    module.map(&mut Seeds(0))
}

fn packed<M: Module>(module: M, format: Format, compute: Compute) -> M {
    let mut module = seeded(module);
    module.quantize(format).unwrap();
    module.set_compute(compute);
    module
}

fn saved(module: &impl Module) -> burn::store::BurnpackStore {
    let mut store = burn::store::BurnpackStore::from_bytes(None);
    module.save_quantized(&mut store).unwrap();
    store
}

/// The same model on Flex, with its weights decoded.
fn decoded<M: Module>(module: &M) -> M {
    module.clone().fork(&Device::flex())
}

fn formats_of(module: &impl Module) -> Vec<Option<Format>> {
    Policy::default().dry_run(module).unwrap().layers.iter().map(|layer| layer.format).collect()
}

/// The most bytes that `work` holds at once, and those that it leaves.
fn allocated(work: impl FnOnce() + Send) -> (u64, i64) {
    // The counter sees one thread, so the kernels get no other.
    let pool = rayon::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let counts = pool.install(|| {
        // At a thread's first product, Flex takes a buffer as large as the processor's level 2 cache.
        let square = Tensor::<2>::ones([96, 96], &Device::flex());
        drop(square.clone().matmul(square));
        allocation_counter::measure(work)
    });
    (counts.bytes_max, counts.bytes_current)
}

/// One of each kind of weight, with a head that is tied to the table.
#[derive(Module, Debug)]
struct Stock {
    table: nn::Embedding,
    row: nn::Linear,
    norm: nn::LayerNorm,
    col: nn::Linear,
    conv: nn::conv::Conv1d,
    bare: Param<Tensor<2>>,
}

impl Stock {
    fn new(device: &Device) -> Self {
        Self {
            table: nn::EmbeddingConfig::new(50, 64).init(device),
            row: nn::LinearConfig::new(64, 40).init(device),
            norm: nn::LayerNormConfig::new(40).init(device),
            col: nn::LinearConfig::new(40, 32).with_layout(nn::LinearLayout::Col).init(device),
            conv: nn::conv::Conv1dConfig::new(32, 64, 2).init(device),
            bare: nn::Initializer::Ones.init([64, 64], device),
        }
    }

    fn run(&self) -> Tensor<3> {
        let tokens = Tensor::from_data([[3, 49, 0, 7]], &self.bare.device());
        let hidden =
            self.col.forward(self.norm.forward(self.row.forward(self.table.forward(tokens))));
        let hidden = self.conv.forward(hidden.swap_dims(1, 2)).swap_dims(1, 2);
        hidden
            .matmul(self.bare.val().unsqueeze())
            .matmul(self.table.weight.val().transpose().unsqueeze())
    }
}

#[test]
fn every_call_gives_the_same_device() {
    assert_eq!(device(), device());
    assert_eq!(burn_quant::device_on(&Device::flex()).unwrap(), device());
    assert_eq!(burn_quant::device_on(&device()).unwrap(), device());
    assert!(burn_quant::device_on(&Device::flex().autodiff()).unwrap().is_autodiff());
}

#[test]
fn a_device_without_kernels_is_refused_by_name() {
    let group = burn::backend::GroupDevice::new::<burn::backend::Flex>(&[Default::default()]);
    let refused = burn_quant::device_on(&Device::new(group.unwrap()));
    crate::support::assert_refused(refused, &["no kernels", "Group"]);
}
