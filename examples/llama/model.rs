//! The Llama architecture, from Burn modules and burn-quant's layers.

use anyhow::{Result, ensure};
use burn::nn::RmsNorm;
use burn::prelude::*;
use burn::tensor::activation::silu;
use burn::tensor::module::attention;
use burn::tensor::ops::AttentionModuleOptions;
use burn_quant::{QEmbedding, QLinear};

use crate::config::Config;

/// The tokens read in one pass, which bounds the memory for activations.
const PASS: usize = 256;

#[derive(Module, Debug)]
pub struct Llama {
    pub embedding: QEmbedding,
    pub blocks: Vec<Block>,
    pub norm: RmsNorm,
    /// Without one, the embedding is the head.
    pub head: Option<QLinear>,
    #[module(skip)]
    pub config: Config,
    #[module(skip)]
    pub frequencies: Vec<f32>,
}

#[derive(Module, Debug)]
pub struct Block {
    pub attention_norm: RmsNorm,
    pub attention: Attention,
    pub mlp_norm: RmsNorm,
    pub mlp: Mlp,
}

#[derive(Module, Debug)]
pub struct Attention {
    pub query: QLinear,
    pub key: QLinear,
    pub value: QLinear,
    pub output: QLinear,
}

#[derive(Module, Debug)]
pub struct Mlp {
    pub gate: QLinear,
    pub up: QLinear,
    pub down: QLinear,
}

/// The keys and values of the tokens read so far, each `[1, heads, tokens, head_size]`, by block.
#[derive(Clone, Default)]
pub struct Cache {
    blocks: Vec<Option<(Tensor<4>, Tensor<4>)>>,
    tokens: usize,
}

impl Llama {
    /// Reads at least one token after those in `cache`, and scores what may follow the last.
    pub fn next_logits(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor<2>> {
        let mut last = None;
        for pass in tokens.chunks(PASS) {
            last = Some(self.hidden(pass, cache)?.narrow(0, pass.len() - 1, 1));
        }
        Ok(self.logits(last.ok_or_else(|| anyhow::anyhow!("there are no tokens to read"))?))
    }

    /// The last block's output for each token: `[tokens, hidden_size]`.
    pub fn hidden(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor<2>> {
        let (positions, limit) =
            (cache.tokens..cache.tokens + tokens.len(), self.config.max_position_embeddings);
        ensure!(
            positions.end <= limit,
            "{} tokens are more than the model's context of {limit}",
            positions.end
        );
        let device = self.norm.gamma.device();
        let ids = Tensor::from_data(TensorData::new(tokens.to_vec(), [1, tokens.len()]), &device);
        let mut x = self.embedding.try_forward(ids)?.squeeze_dim(0);

        let rotation = Rotation::new(&self.frequencies, positions.clone(), &device);
        cache.blocks.resize(self.blocks.len(), None);
        for (block, past) in self.blocks.iter().zip(&mut cache.blocks) {
            x = block.attention.forward(block.attention_norm.forward(x.clone()), &rotation, past)
                + x;
            x = block.mlp.forward(block.mlp_norm.forward(x.clone())) + x;
        }
        cache.tokens = positions.end;
        Ok(x)
    }

    /// `[tokens, vocab_size]`.
    pub fn logits(&self, hidden: Tensor<2>) -> Tensor<2> {
        let hidden = self.norm.forward(hidden);
        match &self.head {
            Some(head) => head.forward(hidden),
            None => self.embedding.project(hidden),
        }
    }
}

impl Mlp {
    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.down.forward(silu(self.gate.forward(x.clone())) * self.up.forward(x))
    }
}

impl Attention {
    fn forward(
        &self,
        x: Tensor<2>,
        rotation: &Rotation,
        past: &mut Option<(Tensor<4>, Tensor<4>)>,
    ) -> Tensor<2> {
        let ([tokens, _], head_size) = (x.dims(), rotation.cos.dims()[2]);
        let heads = |x: Tensor<2>| x.reshape([tokens as isize, -1, head_size as isize]);
        let by_head = |x: Tensor<3>| x.swap_dims(0, 1).unsqueeze::<4>();
        let query = by_head(rotation.apply(heads(self.query.forward(x.clone()))));
        let mut key = by_head(rotation.apply(heads(self.key.forward(x.clone()))));
        let mut value = by_head(heads(self.value.forward(x)));
        if let Some((keys, values)) = past.take() {
            key = Tensor::cat(vec![keys, key], 2);
            value = Tensor::cat(vec![values, value], 2);
        }
        *past = Some((key.clone(), value.clone()));

        let mixed = if tokens == 1 {
            // One token needs no mask, so the heads of a group can pass as rows of one head.
            let grouped = query.reshape([1, key.dims()[1] as isize, -1, head_size as isize]);
            attention(grouped, key, value, None, None, AttentionModuleOptions::default())
        } else {
            let causal = AttentionModuleOptions { is_causal: true, ..Default::default() };
            attention(query, key, value, None, None, causal).swap_dims(1, 2)
        };
        self.output.forward(mixed.reshape([tokens as isize, -1]))
    }
}

/// Rotary position encoding as Hugging Face weights want it: a head's first half pairs with its
/// second. Burn's `RotaryEncoding` pairs neighbours.
struct Rotation {
    /// `[tokens, 1, head_size]`.
    cos: Tensor<3>,
    /// As `cos`, with the first half negated.
    sin: Tensor<3>,
}

impl Rotation {
    fn new(frequencies: &[f32], positions: std::ops::Range<usize>, device: &Device) -> Self {
        let table = |signs: [f32; 2], wave: fn(f32) -> f32| {
            let halves =
                positions.clone().flat_map(|position| signs.map(|sign| (position as f32, sign)));
            let values =
                halves.flat_map(|(at, sign)| frequencies.iter().map(move |f| sign * wave(at * f)));
            Tensor::from_data(
                TensorData::new(values.collect(), [positions.len(), 1, 2 * frequencies.len()]),
                device,
            )
        };
        Self { cos: table([1.0, 1.0], f32::cos), sin: table([-1.0, 1.0], f32::sin) }
    }

    fn apply(&self, x: Tensor<3>) -> Tensor<3> {
        let half = x.dims()[2] / 2;
        let swapped =
            Tensor::cat(vec![x.clone().narrow(2, half, half), x.clone().narrow(2, 0, half)], 2);
        x * self.cos.clone() + swapped * self.sin.clone()
    }
}
