//! The mixtures of experts of Mixtral and Qwen3: their settings, and the layer.

use anyhow::{Context, Result, ensure};
use burn::prelude::*;
use burn::tensor::activation::softmax;
use burn_quant::transformer::project_gated_experts;
use burn_quant::{QExperts, QExpertsConfig, QLinear, QLinearConfig};
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug, Deserialize)]
pub struct Mixture {
    #[serde(skip)]
    pub experts: usize,
    /// The size within an expert.
    #[serde(skip)]
    pub inner: usize,
    #[serde(rename = "num_experts_per_tok")]
    pub choices: usize,
    /// Whether the chosen experts' weights are made to sum to one.
    #[serde(default, rename = "norm_topk_prob")]
    pub normalizes: bool,
    decoder_sparse_step: Option<usize>,
    mlp_only_layers: Option<Vec<usize>>,
}

impl Mixture {
    /// Reads a `config.json`, if its model is a mixture.
    pub fn of(kind: &str, json: &Value) -> Result<Option<Self>> {
        let count = |keys: &[&str]| {
            let found = keys.iter().find_map(|&key| json[key].as_u64()).filter(|&count| count > 0);
            found
                .map(|count| count as usize)
                .with_context(|| format!("it has no positive {}", keys[0]))
        };
        let own = match kind {
            "mixtral" => Self {
                inner: count(&["intermediate_size"])?,
                normalizes: true,
                decoder_sparse_step: None,
                mlp_only_layers: None,
                ..Self::deserialize(json)?
            },
            "qwen3_moe" => {
                Self { inner: count(&["moe_intermediate_size"])?, ..Self::deserialize(json)? }
            }
            _ => return Ok(None),
        };
        let (experts, choices) = (count(&["num_experts", "num_local_experts"])?, own.choices);
        ensure!(
            (1..=experts).contains(&choices),
            "a token cannot have {choices} of {experts} experts"
        );
        ensure!(own.decoder_sparse_step != Some(0), "its decoder_sparse_step is 0");
        Ok(Some(Self { experts, ..own }))
    }

    /// Whether this block has experts in place of one MLP.
    pub fn is_in(&self, block: usize) -> bool {
        (block + 1).is_multiple_of(self.decoder_sparse_step.unwrap_or(1))
            && !self.mlp_only_layers.iter().flatten().any(|&dense| dense == block)
    }

    pub fn init(&self, hidden: usize, device: &Device) -> Routed {
        let experts =
            |inputs, outputs| QExpertsConfig::new(self.experts, inputs, outputs).init(device);
        let router = QLinearConfig::new(hidden, self.experts).with_bias(false);
        Routed {
            // A small error here sends a token to another expert.
            gate: router.init(device).with_full_precision(),
            experts: Experts {
                gate_proj: experts(hidden, self.inner),
                up_proj: experts(hidden, self.inner),
                down_proj: experts(self.inner, hidden),
            },
            choices: self.choices,
            normalizes: self.normalizes,
        }
    }
}

#[derive(Module, Debug)]
pub struct Routed {
    /// The router.
    gate: QLinear,
    experts: Experts,
    choices: usize,
    normalizes: bool,
}

#[derive(Module, Debug)]
struct Experts {
    gate_proj: QExperts,
    up_proj: QExperts,
    down_proj: QExperts,
}

impl Routed {
    pub fn forward(&self, x: Tensor<2>) -> Result<Tensor<2>> {
        let (scores, Experts { gate_proj, up_proj, down_proj }) =
            (self.gate.forward(x.clone()), &self.experts);
        let chosen = scores.clone().detach().argsort_descending(1).narrow(1, 0, self.choices);
        let weights = match self.normalizes {
            true => softmax(scores.gather(1, chosen.clone()), 1),
            false => softmax(scores, 1).gather(1, chosen.clone()),
        };
        let inner = project_gated_experts(gate_proj, up_proj, x, chosen.clone())?;
        let outputs = down_proj.try_forward(inner, chosen)?;
        Ok(weights.unsqueeze_dim::<3>(1).matmul(outputs).squeeze_dim(1))
    }
}
