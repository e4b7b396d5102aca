//! A low-rank adapter beside a weight.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param, ParamId};
use burn::tensor::{Int, Tensor, TensorData};

use super::bytes::{fail, lazy_bytes, map_bytes};
use super::tuning::GAINS;
use crate::tensor::float_linear;
use crate::{Error, Result};

/// PEFT's names for the two factors, each of which holds a `weight`.
pub const FACTORS: [&str; 2] = ["lora_A", "lora_B"];
/// The name of the eight bytes that burn-store has for `alpha`, beside the factors.
pub const ALPHA: &str = "lora_alpha";
/// The same for the scale of one of Burn's adapters, below its parameter. Burn itself saves none.
pub const LORA_SCALE: &str = "lora_scale";
/// Not `Linear`, since stores would transpose its weights.
pub(super) const CONTAINER: &str = "Struct:Adapter";

/// Adds `alpha / rank` times `B · A` to a weight.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// `A` as `[rank, inputs]` and `B` as `[outputs, rank]`, as PEFT has them.
    pub factors: [Param<Tensor<2>>; 2],
    pub alpha: f64,
}

impl Adapter {
    pub fn rank(&self) -> usize {
        self.factors[0].lazy_shape()[0]
    }

    pub(super) fn scale(&self) -> f64 {
        self.alpha / self.rank() as f64
    }

    /// `(xA)B`, in the input's float type.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let ([a, b], dtype) =
            (self.factors.each_ref().map(|factor| factor.val().transpose()), input.dtype());
        float_linear(float_linear(input.dequantize().cast(a.dtype()), a) * self.scale(), b)
            .cast(dtype)
    }

    /// What it adds to the weight, with a row for each output.
    pub fn delta(&self) -> Tensor<2> {
        self.factors[1].val().matmul(self.factors[0].val()).detach() * self.scale()
    }

    pub fn map_factors(self, map: impl FnMut(Param<Tensor<2>>) -> Param<Tensor<2>>) -> Self {
        Self { factors: self.factors.map(map), ..self }
    }

    pub fn visit(&self, visitor: &mut impl ModuleVisitor) {
        for (name, factor) in FACTORS.into_iter().zip(&self.factors) {
            [name, "weight"].into_iter().for_each(|name| visitor.enter_module(name, CONTAINER));
            factor.visit(visitor);
            ["weight", name].into_iter().for_each(|name| visitor.exit_module(name, CONTAINER));
        }
    }

    fn alpha_param(&self) -> Param<Tensor<1, Int>> {
        let bytes = self.alpha.to_le_bytes();
        lazy_bytes(ParamId::from(!self.factors[0].id.val()), bytes.len(), move || bytes.to_vec())
    }

    pub fn visit_alpha(&self, visitor: &mut impl ModuleVisitor) {
        visitor.enter_module(ALPHA, CONTAINER);
        visitor.visit_int(&self.alpha_param());
        visitor.exit_module(ALPHA, CONTAINER);
    }

    pub fn map_alpha(mut self, mapper: &mut impl ModuleMapper) -> Self {
        if let Some(Err(error)) =
            map_bytes(mapper, ALPHA, self.alpha_param()).map(|data| self.set_alpha(&data))
        {
            fail(mapper, &error);
        }
        self
    }

    pub fn set_alpha(&mut self, data: &TensorData) -> Result<()> {
        let alpha = data
            .as_bytes()
            .try_into()
            .ok()
            .map(f64::from_le_bytes)
            .filter(|alpha| alpha.is_finite());
        self.alpha = alpha.ok_or_else(|| Error::Checkpoint(format!("its {ALPHA} is damaged")))?;
        Ok(())
    }

    pub fn map(self, mapper: &mut impl ModuleMapper) -> Self {
        let mut names = FACTORS.into_iter();
        self.map_factors(|factor| {
            let name = names.next().expect("each factor has a name");
            [name, "weight"].into_iter().for_each(|name| mapper.enter_module(name, CONTAINER));
            let factor = Module::map(factor, mapper);
            ["weight", name].into_iter().for_each(|name| mapper.exit_module(name, CONTAINER));
            factor
        })
    }
}

/// Refuses tensors that a load leaves unused, if an adapter or a trained scale is among them.
pub fn refuse_dropped<'a>(unused: impl IntoIterator<Item = &'a String>) -> Result<()> {
    // Burn's own adapters are a module `lora` below the parameter.
    let is_adapter = |part: &str| part == "lora" || part.starts_with("lora_");
    let is_gain = |name: &str| GAINS.iter().any(|gain| name.ends_with(gain));
    match unused.into_iter().find(|name| is_gain(name) || name.split('.').any(is_adapter)) {
        Some(name) if is_gain(name) => Err(Error::Checkpoint(format!(
            "{name:?} was saved while scales were trained, and would be dropped; quantize the module \
             and call train_scales first"
        ))),
        Some(name) if name.ends_with(ALPHA) || name.ends_with(LORA_SCALE) => {
            Err(Error::Checkpoint(format!(
                "{name:?} was saved by burn-store, and would be dropped; \
             load the file with load_quantized"
            )))
        }
        Some(name) => Err(Error::Checkpoint(format!(
            "{name:?} belongs to an adapter that the module lacks, and would be dropped; \
             attach the adapters first"
        ))),
        None => Ok(()),
    }
}
