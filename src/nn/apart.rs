//! A clone that shares no running statistics with its module.
//!
//! Clones of Burn's `RunningState` share one value, which any mapper or move writes to. Only `valid`
//! makes a new one. It changes much else, so all that is put aside first, and put back afterwards.

use std::any::Any;
use std::collections::VecDeque;

use burn::module::{Flag, Module, ModuleMapper, Param};
use burn::tensor::{Bool, Device, Int, Tensor};

use super::{Weight, mappers, with_offered};

pub fn clone_apart<M: Module>(module: &M) -> M {
    let mut shelf = Shelf { kept: VecDeque::new(), puts_back: false };
    let fresh = module.clone().map(&mut shelf).valid();
    // Constant tensors are shown to no mapper, and get their autodiff back this way.
    let fresh =
        if module.devices().iter().any(Device::is_autodiff) { fresh.train() } else { fresh };
    fresh.map(&mut Shelf { puts_back: true, ..shelf })
}

struct Shelf {
    kept: VecDeque<Box<dyn Any>>,
    puts_back: bool,
}

impl Shelf {
    fn exchange<T: Any + Clone>(&mut self, value: T) -> T {
        if self.puts_back {
            let kept = self.kept.pop_front().and_then(|kept| kept.downcast().ok());
            return *kept.expect("`valid` keeps a module's parameters and their order");
        }
        self.kept.push_back(Box::new(value.clone()));
        value
    }
}

impl ModuleMapper for Shelf {
    fn enter_module(&mut self, _: &str, container: &str) {
        with_offered(container, |weight: &mut Weight| *weight = self.exchange(weight.clone()));
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let param = self.exchange(param);
        // `valid` would make a lazy parameter's values.
        if self.puts_back { param } else { mappers::initialized(param) }
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.exchange(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.exchange(param)
    }

    fn map_flag(&mut self, flag: Param<Flag>) -> Param<Flag> {
        self.exchange(flag)
    }
}
