//! A BERT sentence encoder, from Burn's own blocks alone. Nothing here knows of quantization.

use burn::nn::transformer::{
    TransformerEncoder, TransformerEncoderConfig, TransformerEncoderInput,
};
use burn::nn::{Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig};
use burn::prelude::*;

/// The keys of `config.json` that shape the model.
#[derive(Debug, serde::Deserialize)]
pub struct Sizes {
    pub vocab_size: usize,
    pub max_position_embeddings: usize,
    pub type_vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_attention_heads: usize,
    pub num_hidden_layers: usize,
    pub layer_norm_eps: f64,
}

#[derive(Module, Debug)]
pub struct Bert {
    words: Embedding,
    positions: Embedding,
    segments: Embedding,
    norm: LayerNorm,
    encoder: TransformerEncoder,
}

impl Bert {
    pub fn new(sizes: &Sizes, device: &Device) -> Self {
        let (width, epsilon) = (sizes.hidden_size, sizes.layer_norm_eps);
        let table = |rows| EmbeddingConfig::new(rows, width).init(device);
        let (heads, layers) = (sizes.num_attention_heads, sizes.num_hidden_layers);
        let encoder = TransformerEncoderConfig::new(width, sizes.intermediate_size, heads, layers);
        Self {
            words: table(sizes.vocab_size),
            positions: table(sizes.max_position_embeddings),
            segments: table(sizes.type_vocab_size),
            norm: LayerNormConfig::new(width).with_epsilon(epsilon).init(device),
            encoder: encoder.with_layer_norm_eps(epsilon).init(device),
        }
    }

    /// Turns `[texts, tokens]` ids into a unit vector for each text: the mean over its tokens.
    pub fn forward(&self, ids: Tensor<2, Int>, padding: Tensor<2, Bool>) -> Tensor<2> {
        let ([_, tokens], device) = (ids.dims(), ids.device());
        let places = self.positions.forward(Tensor::arange(0..tokens as i64, &device).unsqueeze())
            + self.segments.forward(Tensor::zeros([1, 1], &device));
        let input =
            TransformerEncoderInput::new(self.norm.forward(self.words.forward(ids) + places));
        let states = self.encoder.forward(input.mask_pad(padding.clone()));

        let sums = states.mask_fill(padding.unsqueeze_dim(2), 0.0).sum_dim(1).squeeze_dim::<2>(1);
        sums.clone() / sums.square().sum_dim(1).sqrt()
    }
}
