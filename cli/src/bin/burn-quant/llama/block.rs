//! One block: attention, and then an MLP or experts. Each of the two adds its output to its input.

use anyhow::{Context, Result};
use burn::nn::RmsNorm;
use burn::prelude::*;
use burn_quant::QLinear;
use burn_quant::transformer::{KvCache, Rotation, project, project_gated, rms_norm};

use super::mixture::Routed;

#[derive(Module, Debug)]
pub struct Block {
    pub input_layernorm: RmsNorm,
    pub self_attn: Attention,
    pub post_attention_layernorm: RmsNorm,
    /// A block has one of these two.
    pub mlp: Option<Mlp>,
    pub moe: Option<Routed>,
}

#[derive(Module, Debug)]
pub struct Attention {
    pub q_proj: QLinear,
    pub k_proj: QLinear,
    pub v_proj: QLinear,
    pub o_proj: QLinear,
    /// Qwen3 has these, for each head.
    pub q_norm: Option<RmsNorm>,
    pub k_norm: Option<RmsNorm>,
}

#[derive(Module, Debug)]
pub struct Mlp {
    pub gate_proj: QLinear,
    pub up_proj: QLinear,
    pub down_proj: QLinear,
}

#[derive(Clone, Copy)]
pub enum Branch {
    Attention,
    Feed,
}

/// The count of texts and the size of a head, and the rotation of the tokens' positions.
pub type Positions<'a> = ([usize; 2], &'a Rotation);

impl Branch {
    pub const BOTH: [Self; 2] = [Self::Attention, Self::Feed];
}

impl Block {
    pub fn normed(&self, branch: Branch, x: Tensor<2>) -> Result<Tensor<2>> {
        Ok(match branch {
            Branch::Attention => rms_norm(&self.input_layernorm, x)?,
            Branch::Feed => rms_norm(&self.post_attention_layernorm, x)?,
        })
    }

    /// The input of the branch's last layer. Experts have no such layer, and give their output.
    pub fn inner(
        &self,
        branch: Branch,
        normed: Tensor<2>,
        positions: Positions<'_>,
        cache: &mut KvCache,
    ) -> Result<Tensor<2>> {
        match (branch, &self.mlp) {
            (Branch::Attention, _) => self.self_attn.mix(normed, positions, cache),
            (Branch::Feed, Some(mlp)) => Ok(project_gated(&mlp.gate_proj, &mlp.up_proj, normed)?),
            (Branch::Feed, None) => {
                self.moe.as_ref().context("a block has an MLP or experts")?.forward(normed)
            }
        }
    }

    pub fn output(&self, branch: Branch, inner: Tensor<2>) -> Result<Tensor<2>> {
        Ok(match (branch, &self.mlp) {
            (Branch::Attention, _) => self.self_attn.o_proj.try_forward(inner)?,
            (Branch::Feed, Some(mlp)) => mlp.down_proj.try_forward(inner)?,
            (Branch::Feed, None) => inner,
        })
    }

    /// The branch's layers with their paths. All but the last take its normed input.
    pub fn layers_mut(&mut self, branch: Branch) -> Vec<(&'static str, &mut QLinear)> {
        let Attention { q_proj, k_proj, v_proj, o_proj, .. } = &mut self.self_attn;
        match (branch, &mut self.mlp) {
            (Branch::Attention, _) => vec![
                ("self_attn.q_proj", q_proj),
                ("self_attn.k_proj", k_proj),
                ("self_attn.v_proj", v_proj),
                ("self_attn.o_proj", o_proj),
            ],
            (Branch::Feed, Some(Mlp { gate_proj, up_proj, down_proj })) => {
                vec![
                    ("mlp.gate_proj", gate_proj),
                    ("mlp.up_proj", up_proj),
                    ("mlp.down_proj", down_proj),
                ]
            }
            (Branch::Feed, None) => Vec::new(),
        }
    }
}

impl Attention {
    fn mix(
        &self,
        x: Tensor<2>,
        ([texts, head_size], rotation): Positions<'_>,
        cache: &mut KvCache,
    ) -> Result<Tensor<2>> {
        let [rows, texts, head_size] = [x.dims()[0], texts, head_size].map(|len| len as isize);
        let by_head = |x: Tensor<2>, norm: &Option<RmsNorm>| {
            let x = x.reshape([texts, rows / texts, -1, head_size]);
            let x = if let Some(norm) = norm { rms_norm(norm, x)? } else { x };
            anyhow::Ok(x.swap_dims(1, 2))
        };
        let [query, key, value] = project([&self.q_proj, &self.k_proj, &self.v_proj], x)?;
        let (query, key) = (by_head(query, &self.q_norm)?, by_head(key, &self.k_norm)?);
        let value = by_head(value, &None)?;
        let mixed = cache.attend(rotation.apply(query)?, rotation.apply(key)?, value)?;
        Ok(mixed.swap_dims(1, 2).reshape([rows, -1]))
    }
}
