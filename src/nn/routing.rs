//! Groups tokens by the experts that were chosen for them.
//!
//! A slot is one choice of one token, and so a row of the output.

use burn::tensor::{Int, Tensor, TensorData};
use burn_quant_kernels::cpu::{self, AnyIsa, Expert, Projection};

use super::QLinear;
use crate::device::{from_host, on_host};
use crate::ops::as_f32;
use crate::tensor::{check_last_axis, checked_indices, with_dims};
use crate::{Error, Result};

pub struct Routing {
    /// A row for each `share` slots in turn.
    input: Tensor<2>,
    share: usize,
    /// The tokens, the choices and the outputs.
    dims: [usize; 3],
    /// Each slot's expert.
    chosen: Vec<usize>,
    /// The slots, expert by expert.
    sorted: Vec<usize>,
}

impl Routing {
    /// For a layer of these experts, outputs and inputs.
    pub fn new<const D: usize>(
        [experts, outputs, inputs]: [usize; 3],
        input: &Tensor<D>,
        chosen: &Tensor<2, Int>,
    ) -> Result<Self> {
        let (dims, [tokens, choices]) = (input.dims(), chosen.dims());
        check_last_axis("input", &dims, inputs)?;
        let (rows, share) = match dims[..D - 1] {
            [own] if own == tokens => (tokens, choices),
            [own, each] if [own, each] == [tokens, choices] => (tokens * choices, 1),
            _ => {
                let problem = "of the input does not have a row for each token, or for each choice";
                return Err(Error::invalid_shape(dims.to_vec(), problem));
            }
        };
        let chosen = checked_indices(chosen, experts)?;
        let mut sorted = Vec::from_iter(0..chosen.len());
        sorted.sort_by_key(|&slot| chosen[slot]);
        let input = with_dims(input.clone().dequantize(), [rows, inputs]);
        Ok(Self { input, share, dims: [tokens, choices, outputs], chosen, sorted })
    }

    /// Each expert that was chosen, with its slots.
    fn groups(&self) -> impl Iterator<Item = (usize, &[usize])> {
        let groups = self.sorted.chunk_by(|&a, &b| self.chosen[a] == self.chosen[b]);
        groups.map(|slots| (self.chosen[slots[0]], slots))
    }

    fn indices(&self, indices: Vec<usize>) -> Tensor<1, Int> {
        let (len, indices) = (indices.len(), Vec::from_iter(indices.iter().map(|&at| at as i64)));
        Tensor::from_data(TensorData::new(indices, [len]), &self.input.device())
    }

    /// The products without any bias, each times the SiLU of a gate's, if one kernel can make them all.
    pub fn fused(&self, layer: &[QLinear], gate: Option<&[QLinear]>) -> Option<Tensor<3>> {
        let values = on_host(&self.input).filter(|_| !self.chosen.is_empty())?;
        let (isa, device) = (AnyIsa::selected(), self.input.device());
        let is_bare = |layer: &[QLinear]| {
            let takes = |one: &QLinear| {
                one.weight.adapter.is_none() && (gate.is_none() || one.bias.is_none())
            };
            self.groups().all(|(expert, _)| takes(&layer[expert]))
        };
        if !(is_bare(layer) && gate.is_none_or(is_bare)) {
            return None;
        }
        let experts = self.groups().map(|(expert, slots)| {
            let weight = layer[expert].multiplier(&device, slots.len())?;
            let gate = match gate {
                Some(gate) => Some(gate[expert].multiplier(&device, slots.len())?),
                None => None,
            };
            Some(Expert { projection: Projection { weight, gate }, slots })
        });
        let experts: Vec<_> = experts.collect::<Option<_>>()?;
        let out = cpu::expert_products(isa, &experts, &as_f32(&values), self.share);
        Some(from_host(out, [self.chosen.len(), self.dims[2]], &self.input).reshape(self.dims))
    }

    pub fn with_biases(&self, layer: &[QLinear], products: Tensor<3>) -> Tensor<3> {
        if self.groups().all(|(expert, _)| layer[expert].bias.is_none()) {
            return products;
        }
        let options = (&products.device(), products.dtype());
        let biases = self.groups().map(|(expert, slots)| {
            let zeros = Tensor::zeros([slots.len(), self.dims[2]], options);
            layer[expert].finish(&zeros.clone(), zeros)
        });
        products.clone() + self.in_slots(biases.collect())
    }

    /// Asks `product` for the outputs of each chosen expert, given its rows of the input.
    pub fn one_by_one(
        &self,
        product: impl Fn(usize, Tensor<2>) -> Result<Tensor<2>>,
    ) -> Result<Tensor<3>> {
        if self.dims.contains(&0) || self.input.dims().contains(&0) {
            return Ok(Tensor::zeros(self.dims, (&self.input.device(), self.input.dtype())));
        }
        let outputs = self.groups().map(|(expert, slots)| {
            let rows = self.indices(slots.iter().map(|slot| slot / self.share).collect());
            product(expert, self.input.clone().select(0, rows))
        });
        Ok(self.in_slots(outputs.collect::<Result<_>>()?))
    }

    /// Puts the rows of each of the groups in their slots.
    fn in_slots(&self, groups: Vec<Tensor<2>>) -> Tensor<3> {
        let mut places = vec![0; self.sorted.len()];
        self.sorted.iter().enumerate().for_each(|(place, &slot)| places[slot] = place);
        Tensor::cat(groups, 0).select(0, self.indices(places)).reshape(self.dims)
    }
}
