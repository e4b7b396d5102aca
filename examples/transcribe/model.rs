//! Whisper, from Burn's own layers and with the names of transformers. Nothing here knows of quantization.

use burn::nn::attention::{MhaInput, MultiHeadAttention, MultiHeadAttentionConfig};
use burn::nn::conv::{Conv1d, Conv1dConfig};
use burn::nn::{
    Embedding, EmbeddingConfig, LayerNorm, LayerNormConfig, Linear, LinearConfig, PaddingConfig1d,
};
use burn::prelude::*;
use burn::tensor::activation::gelu;
use burn::tensor::module::attention;

/// The keys of `config.json` that shape the model.
#[derive(serde::Deserialize)]
pub struct Sizes {
    pub vocab_size: usize,
    pub num_mel_bins: usize,
    pub max_source_positions: usize,
    pub max_target_positions: usize,
    pub d_model: usize,
    pub encoder_attention_heads: usize,
    pub decoder_attention_heads: usize,
    encoder_layers: usize,
    decoder_layers: usize,
    encoder_ffn_dim: usize,
    decoder_ffn_dim: usize,
}

#[derive(Module, Debug)]
struct Layer {
    self_attn_layer_norm: LayerNorm,
    self_attn: MultiHeadAttention,
    /// Only the decoder has these two.
    encoder_attn_layer_norm: Option<LayerNorm>,
    encoder_attn: Option<MultiHeadAttention>,
    final_layer_norm: LayerNorm,
    fc1: Linear,
    fc2: Linear,
}

impl Layer {
    fn new([width, heads, inner]: [usize; 3], is_decoder: bool, device: &Device) -> Self {
        let norm = || LayerNormConfig::new(width).init(device);
        let attention =
            || MultiHeadAttentionConfig::new(width, heads).with_key_bias(false).init(device);
        Self {
            self_attn_layer_norm: norm(),
            self_attn: attention(),
            encoder_attn_layer_norm: is_decoder.then(norm),
            encoder_attn: is_decoder.then(attention),
            final_layer_norm: norm(),
            fc1: LinearConfig::new(width, inner).init(device),
            fc2: LinearConfig::new(inner, width).init(device),
        }
    }

    fn feed_forward(&self, states: Tensor<3>) -> Tensor<3> {
        self.fc2.forward(gelu(self.fc1.forward(self.final_layer_norm.forward(states.clone()))))
            + states
    }
}

#[derive(Module, Debug)]
pub struct Encoder {
    conv1: Conv1d,
    conv2: Conv1d,
    embed_positions: Embedding,
    layers: Vec<Layer>,
    layer_norm: LayerNorm,
}

impl Encoder {
    /// From `[batch, bands, frames]` to `[batch, frames / 2, width]`.
    pub fn forward(&self, spectrum: Tensor<3>) -> Tensor<3> {
        let states = gelu(self.conv2.forward(gelu(self.conv1.forward(spectrum)))).swap_dims(1, 2);
        let states = states + self.embed_positions.weight.val().unsqueeze();
        self.layer_norm.forward(self.layers.iter().fold(states, |states, layer| {
            let input = MhaInput::self_attn(layer.self_attn_layer_norm.forward(states.clone()));
            layer.feed_forward(layer.self_attn.forward(input).context + states)
        }))
    }
}

#[derive(Module, Debug)]
pub struct Decoder {
    embed_tokens: Embedding,
    embed_positions: Embedding,
    layers: Vec<Layer>,
    layer_norm: LayerNorm,
}

/// Each layer's keys and values: of the sound, and of the tokens so far.
pub struct Cache {
    sound: Vec<[Tensor<4>; 2]>,
    tokens: Vec<Option<[Tensor<4>; 2]>>,
    pub len: usize,
}

fn by_head(layer: &MultiHeadAttention, projection: &Linear, states: Tensor<3>) -> Tensor<4> {
    projection
        .forward(states)
        .reshape([1, -1, layer.n_heads as isize, layer.d_k as isize])
        .swap_dims(1, 2)
}

fn keys_and_values(layer: &MultiHeadAttention, states: &Tensor<3>) -> [Tensor<4>; 2] {
    [&layer.key, &layer.value].map(|projection| by_head(layer, projection, states.clone()))
}

fn attend(
    layer: &MultiHeadAttention,
    state: Tensor<3>,
    [keys, values]: [Tensor<4>; 2],
) -> Tensor<3> {
    let context = attention(
        by_head(layer, &layer.query, state),
        keys,
        values,
        None,
        None,
        Default::default(),
    );
    layer.output.forward(context.reshape([1, 1, layer.d_model]))
}

impl Decoder {
    pub fn start(&self, sound: &Tensor<3>) -> Cache {
        let layers = self.layers.iter().filter_map(|layer| layer.encoder_attn.as_ref());
        let sound = layers.map(|layer| keys_and_values(layer, sound)).collect();
        Cache { sound, tokens: vec![None; self.layers.len()], len: 0 }
    }

    /// Reads one token, and gives the logits of the next.
    pub fn step(&self, token: u32, cache: &mut Cache) -> Tensor<2> {
        let id = |id: usize| Tensor::from_data([[id as i64]], &cache.sound[0][0].device());
        let mut state = self.embed_tokens.forward(id(token as usize))
            + self.embed_positions.forward(id(cache.len));
        for ((layer, sound), tokens) in self.layers.iter().zip(&cache.sound).zip(&mut cache.tokens)
        {
            let input = layer.self_attn_layer_norm.forward(state.clone());
            let mut all = keys_and_values(&layer.self_attn, &input);
            if let Some([keys, values]) = tokens.take() {
                let [key, value] = all;
                all = [Tensor::cat(vec![keys, key], 2), Tensor::cat(vec![values, value], 2)];
            }
            state = attend(&layer.self_attn, input, tokens.insert(all).clone()) + state;
            if let Some((norm, own)) =
                layer.encoder_attn_layer_norm.as_ref().zip(layer.encoder_attn.as_ref())
            {
                state = attend(own, norm.forward(state.clone()), sound.clone()) + state;
            }
            state = layer.feed_forward(state);
        }
        cache.len += 1;
        self.layer_norm
            .forward(state)
            .squeeze_dim(0)
            .matmul(self.embed_tokens.weight.val().transpose())
    }
}

#[derive(Module, Debug)]
pub struct Whisper {
    pub encoder: Encoder,
    pub decoder: Decoder,
}

impl Whisper {
    pub fn new(sizes: &Sizes, device: &Device) -> Self {
        let width = sizes.d_model;
        let table = |rows| EmbeddingConfig::new(rows, width).init(device);
        let conv = |inputs| {
            Conv1dConfig::new(inputs, width, 3).with_padding(PaddingConfig1d::Explicit(1, 1))
        };
        let layers = |count, heads, inner, is_decoder| {
            (0..count).map(|_| Layer::new([width, heads, inner], is_decoder, device)).collect()
        };
        let encoder = Encoder {
            conv1: conv(sizes.num_mel_bins).init(device),
            conv2: conv(width).with_stride(2).init(device),
            embed_positions: table(sizes.max_source_positions),
            layers: layers(
                sizes.encoder_layers,
                sizes.encoder_attention_heads,
                sizes.encoder_ffn_dim,
                false,
            ),
            layer_norm: LayerNormConfig::new(width).init(device),
        };
        let decoder = Decoder {
            embed_tokens: table(sizes.vocab_size),
            embed_positions: table(sizes.max_target_positions),
            layers: layers(
                sizes.decoder_layers,
                sizes.decoder_attention_heads,
                sizes.decoder_ffn_dim,
                true,
            ),
            layer_norm: LayerNormConfig::new(width).init(device),
        };
        Self { encoder, decoder }
    }
}
