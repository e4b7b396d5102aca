//! The Llama architecture, from Burn modules and burn-quant's layers.
//!
//! Fields have Hugging Face's names, which weights and PEFT's adapters go by. Only a mixture's differ.

use std::ops::Range;

use anyhow::{Context, Result};
use burn::nn::{RmsNorm, RmsNormConfig};
use burn::prelude::*;
use burn_quant::transformer::{KvCache, KvFormat, Pairing, Replay, Rotation, rms_norm};
use burn_quant::{QEmbedding, QEmbeddingConfig, QLinear, QLinearConfig};

use super::block::{Attention, Block, Branch, Mlp};
use super::config::{Config, Family};

/// The tokens read in one pass, which bounds the memory for activations.
const PASS: usize = 256;

#[derive(Module, Debug)]
pub struct Llama {
    model: Body,
    /// It may share the embedding's memory.
    lm_head: QLinear,
    #[module(skip)]
    pub config: Config,
    #[module(skip)]
    pub frequencies: Vec<f32>,
    #[module(skip)]
    pub pairing: Pairing,
    #[module(skip)]
    pub cache_format: KvFormat,
}

#[derive(Module, Debug)]
struct Body {
    embed_tokens: QEmbedding,
    layers: Vec<Block>,
    norm: RmsNorm,
}

/// What some models of the family have and others lack.
#[derive(Clone, Copy)]
pub struct Parts {
    pub input_biases: bool,
    pub output_bias: bool,
    pub mlp_biases: bool,
}

/// The keys and values of the tokens read so far, by block.
pub type Cache = Vec<KvCache>;

/// Reads a token, and scores what may follow it.
pub type Decoder<'a> = Box<dyn FnMut(u32) -> Result<Tensor<2>> + 'a>;

impl Llama {
    /// A model whose parameters take no memory until they are loaded.
    pub fn new(config: &Config, parts: Parts, device: &Device) -> Self {
        let Config { hidden_size: hidden, intermediate_size: inner, vocab_size, .. } = *config;
        let [queries, keys] = [config.num_attention_heads, config.kv_heads()]
            .map(|heads| heads.saturating_mul(config.head_size()));
        let linear = |inputs, outputs, bias| {
            QLinearConfig::new(inputs, outputs).with_bias(bias).init(device)
        };
        let norm_of =
            |size| RmsNormConfig::new(size).with_epsilon(config.rms_norm_eps).init(device);
        let norm = || norm_of(hidden);
        let head_norm = || (config.family == Family::Qwen3).then(|| norm_of(config.head_size()));
        let mixture = |index| config.mixture.as_ref().filter(|mixture| mixture.is_in(index));
        let block = |index| Block {
            input_layernorm: norm(),
            self_attn: Attention {
                q_proj: linear(hidden, queries, parts.input_biases),
                k_proj: linear(hidden, keys, parts.input_biases),
                v_proj: linear(hidden, keys, parts.input_biases),
                o_proj: linear(queries, hidden, parts.output_bias),
                q_norm: head_norm(),
                k_norm: head_norm(),
            },
            post_attention_layernorm: norm(),
            mlp: mixture(index).is_none().then(|| Mlp {
                gate_proj: linear(hidden, inner, parts.mlp_biases),
                up_proj: linear(hidden, inner, parts.mlp_biases),
                down_proj: linear(inner, hidden, parts.mlp_biases),
            }),
            moe: mixture(index).map(|mixture| mixture.init(hidden, device)),
        };
        Self {
            model: Body {
                embed_tokens: QEmbeddingConfig::new(vocab_size, hidden).init(device),
                layers: (0..config.num_hidden_layers).map(block).collect(),
                norm: norm(),
            },
            lm_head: linear(hidden, vocab_size, false),
            config: config.clone(),
            frequencies: Vec::new(),
            pairing: Pairing::Halves,
            cache_format: KvFormat::default(),
        }
    }

    pub fn empty_cache(&self) -> Cache {
        vec![
            KvCache::new(self.config.max_position_embeddings, self.cache_format);
            self.model.layers.len()
        ]
    }

    /// Reads at least one token after those in `cache`, and scores what may follow the last.
    pub fn next_logits(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor<2>> {
        let mut last = None;
        for pass in tokens.chunks(PASS) {
            last = Some(self.hidden(pass, cache)?.narrow(0, pass.len() - 1, 1));
        }
        self.logits(last.context("there are no tokens to read")?)
    }

    /// The last block's output for each token: `[tokens, hidden_size]`.
    pub fn hidden(&self, tokens: &[u32], cache: &mut Cache) -> Result<Tensor<2>> {
        self.hidden_of_batch(tokens, 1, cache)
    }

    /// As [`Llama::hidden`] for several texts of one length, whose tokens come one text after another.
    pub fn hidden_of_batch(
        &self,
        tokens: &[u32],
        texts: usize,
        cache: &mut Cache,
    ) -> Result<Tensor<2>> {
        let first = cache.first().map_or(0, KvCache::len);
        let rotation = self.rotation(first..first + tokens.len() / texts);
        self.blocks(self.embed(tokens)?, texts, &rotation, cache)
    }

    /// As [`Llama::next_logits`] for one token after another, which a GPU runs as a graph.
    pub fn decoder<'a>(&'a self, cache: &'a mut Cache) -> Decoder<'a> {
        // The host reads a mixture's choices, which no graph can do.
        if self.config.mixture.is_some() {
            return Box::new(move |token| self.next_logits(&[token], cache));
        }
        let step = |x, rotations: &[Rotation], cache: &mut [KvCache]| {
            self.logits(self.blocks(x, 1, &rotations[0], cache)?)
        };
        // SAFETY: the step reads only the model, which it borrows.
        let mut replay = unsafe { Replay::new(cache, step) };
        Box::new(move |token| {
            let position = replay.caches().first().map_or(0, KvCache::len);
            let x = self.embed(&[token])?;
            replay.run(x, &[self.rotation(position..position + 1)])
        })
    }

    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor<2>> {
        Ok(self.model.embed_tokens.look_up(tokens)?)
    }

    pub fn block(&self, index: usize) -> &Block {
        &self.model.layers[index]
    }

    pub fn block_mut(&mut self, index: usize) -> &mut Block {
        &mut self.model.layers[index]
    }

    pub fn rotation(&self, positions: Range<usize>) -> Rotation {
        Rotation::new(&self.frequencies, positions, self.pairing, &self.model.norm.gamma.device())
    }

    fn blocks(
        &self,
        mut x: Tensor<2>,
        texts: usize,
        rotation: &Rotation,
        cache: &mut [KvCache],
    ) -> Result<Tensor<2>> {
        for (block, cache) in self.model.layers.iter().zip(cache) {
            for branch in Branch::BOTH {
                let normed = block.normed(branch, x.clone())?;
                let inner = block.inner(
                    branch,
                    normed,
                    ([texts, self.config.head_size()], rotation),
                    cache,
                )?;
                x = block.output(branch, inner)? + x;
            }
        }
        Ok(x)
    }

    /// `[tokens, vocab_size]`.
    pub fn logits(&self, hidden: Tensor<2>) -> Result<Tensor<2>> {
        Ok(self.lm_head.try_forward(rms_norm(&self.model.norm, hidden)?)?)
    }
}

/// The negative log-likelihood of each row's target, summed.
pub fn total_loss(log_probabilities: Tensor<2>, targets: &[u32]) -> Tensor<1> {
    let targets = TensorData::new(targets.to_vec(), [targets.len(), 1]);
    let targets = Tensor::<2, Int>::from_data(targets, &log_probabilities.device());
    -log_probabilities.gather(1, targets).sum()
}
