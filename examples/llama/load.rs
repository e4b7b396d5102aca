//! Builds the model, packing each weight as it is read, so the float model is never whole.

use anyhow::{Context, Result, ensure};
use burn::module::Param;
use burn::nn::{Embedding, Linear, RmsNorm};
use burn::tensor::{DType, Device, Tensor};
use burn_quant::{Format, QEmbedding, QLinear, QTensor};

use crate::config::Config;
use crate::files::ModelFiles;
use crate::model::{Attention, Block, Llama, Mlp};
use crate::progress;
use crate::shards::Shards;

pub fn load(files: &ModelFiles, format: Option<Format>, device: &Device) -> Result<Llama> {
    let config = Config::read(files)?;
    let frequencies = config.rotary_frequencies()?;
    let loader = Loader { shards: Shards::open(files)?, config: &config, format, device };
    let bar = progress::bar("loading", config.num_hidden_layers);

    // Small models lose most from a coarse embedding, which is often their head too.
    let table_format =
        format.map(|format| if format.bits_per_weight() < 8.0 { Format::Q8_0 } else { format });
    let table_dims = [config.vocab_size, config.hidden_size];
    let embedding = match loader.weight("model.embed_tokens.weight", table_dims, table_format)? {
        Weight::Packed(table) => QEmbedding::from_packed(table),
        Weight::Float(table) => Embedding { weight: Param::from_tensor(table) }.into(),
    };
    let has_head = !config.tie_word_embeddings && loader.shards.contains("lm_head.weight");
    let head =
        has_head.then(|| loader.linear_in("lm_head", table_dims, table_format)).transpose()?;
    let blocks = bar
        .wrap_iter(0..config.num_hidden_layers)
        .map(|index| loader.block(index))
        .collect::<Result<_>>()?;
    let norm = loader.norm("model.norm")?;
    Ok(Llama { embedding, blocks, norm, head, config, frequencies })
}

enum Weight {
    Float(Tensor<2>),
    Packed(QTensor),
}

struct Loader<'a> {
    shards: Shards,
    config: &'a Config,
    format: Option<Format>,
    device: &'a Device,
}

impl Loader<'_> {
    fn block(&self, index: usize) -> Result<Block> {
        let Config { hidden_size: hidden, intermediate_size: inner, .. } = *self.config;
        let queries = self.config.num_attention_heads * self.config.head_size();
        let keys = self.config.kv_heads() * self.config.head_size();
        let path = |name: &str| format!("model.layers.{index}.{name}");
        let linear = |name: &str, dims| self.linear_in(&path(name), dims, self.format);
        Ok(Block {
            attention_norm: self.norm(&path("input_layernorm"))?,
            attention: Attention {
                query: linear("self_attn.q_proj", [queries, hidden])?,
                key: linear("self_attn.k_proj", [keys, hidden])?,
                value: linear("self_attn.v_proj", [keys, hidden])?,
                output: linear("self_attn.o_proj", [hidden, queries])?,
            },
            mlp_norm: self.norm(&path("post_attention_layernorm"))?,
            mlp: Mlp {
                gate: linear("mlp.gate_proj", [inner, hidden])?,
                up: linear("mlp.up_proj", [inner, hidden])?,
                down: linear("mlp.down_proj", [hidden, inner])?,
            },
        })
    }

    fn linear_in(&self, path: &str, dims: [usize; 2], format: Option<Format>) -> Result<QLinear> {
        let bias = format!("{path}.bias");
        let bias =
            self.shards.contains(&bias).then(|| self.floats(&bias, [dims[0]])).transpose()?;
        Ok(match self.weight(&format!("{path}.weight"), dims, format)? {
            Weight::Packed(weight) => QLinear::from_packed(weight, bias)?,
            Weight::Float(weight) => Linear {
                weight: Param::from_tensor(weight.transpose()),
                bias: bias.map(Param::from_tensor),
            }
            .into(),
        })
    }

    fn norm(&self, path: &str) -> Result<RmsNorm> {
        let gamma = self.floats(&format!("{path}.weight"), [self.config.hidden_size])?;
        Ok(RmsNorm { gamma: Param::from_tensor(gamma), epsilon: self.config.rms_norm_eps })
    }

    fn weight(&self, name: &str, dims: [usize; 2], format: Option<Format>) -> Result<Weight> {
        let Some(format) = format else {
            return self.floats(name, dims).map(Weight::Float);
        };
        let packed = QTensor::quantize(self.shards.read(name, dims, &Device::flex())?, format);
        Ok(Weight::Packed(packed.with_context(|| format!("tensor {name}"))?.to_device(self.device)))
    }

    fn floats<const D: usize>(&self, name: &str, dims: [usize; D]) -> Result<Tensor<D>> {
        let tensor = self.shards.read(name, dims, &Device::flex())?.cast(DType::F32);
        ensure!(
            tensor.clone().is_finite().all().into_scalar::<bool>(),
            "tensor {name} holds a NaN or an infinity"
        );
        Ok(tensor.to_device(self.device))
    }
}
