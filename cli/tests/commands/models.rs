//! Llama models of one block, as a Hugging Face folder or a GGUF file.

use std::collections::BTreeMap;

use burn_quant::Format;
use burn_quant::checkpoint::{Array, Entry, Metadata, Value, Writer};
use serde_json::json;

use crate::run::Scratch;

pub const WIDTH: usize = 32;
const WORDS: [&str; 8] = ["<s>", "</s>", "<|im_end|>", "a", "b", "c", "d", "e"];
const PIECES: [&str; 9] = ["<unk>", "<s>", "</s>", "<|im_end|>", "▁", "a", "b", "▁a", "▁b"];

pub const HEAD: &str = "lm_head.weight";

/// Each tensor has rows of `WIDTH` values.
#[derive(Clone)]
pub struct Model {
    pub tensors: BTreeMap<String, Vec<f32>>,
    pub vocabulary: Vec<String>,
    /// The embedding's name and the head's.
    ends: [&'static str; 2],
}

impl Model {
    fn random(
        vocabulary: Vec<String>,
        ends: [&'static str; 2],
        layers: [String; 7],
        norms: [&str; 3],
    ) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut rows = |count| Vec::from_iter((0..count * WIDTH).map(|_| rng.f32() - 0.5));
        let mut tensors =
            BTreeMap::from(ends.map(|name| (name.to_owned(), rows(vocabulary.len()))));
        tensors.extend(layers.map(|name| (name, rows(WIDTH))));
        tensors.extend(norms.map(|name| (format!("{name}.weight"), vec![1.0; WIDTH])));
        Self { tensors, vocabulary, ends }
    }

    pub fn for_folder() -> Self {
        let layers = [
            "self_attn.q",
            "self_attn.k",
            "self_attn.v",
            "self_attn.o",
            "mlp.gate",
            "mlp.up",
            "mlp.down",
        ];
        Self::random(
            WORDS.map(String::from).into(),
            ["model.embed_tokens.weight", HEAD],
            layers.map(|layer| format!("model.layers.0.{layer}_proj.weight")),
            [
                "model.layers.0.input_layernorm",
                "model.layers.0.post_attention_layernorm",
                "model.norm",
            ],
        )
    }

    pub fn for_gguf() -> Self {
        let layers =
            ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
        Self::random(
            PIECES
                .map(String::from)
                .into_iter()
                .chain((0..256).map(|byte| format!("<0x{byte:02X}>")))
                .collect(),
            ["token_embd.weight", "output.weight"],
            layers.map(|layer| format!("blk.0.{layer}.weight")),
            ["blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"],
        )
    }

    /// It answers each of the tokens in `chain` with the next.
    pub fn saying(mut self, chain: &str) -> Self {
        self.tensors
            .values_mut()
            .filter(|values| values.len() > WIDTH)
            .for_each(|values| values.fill(0.0));
        let id = |text| self.vocabulary.iter().position(|token| token == text).unwrap();
        let ids = Vec::from_iter(chain.split(' ').map(id));
        for (channel, pair) in ids.windows(2).enumerate() {
            for (name, id) in self.ends.into_iter().zip(pair) {
                self.tensors.get_mut(name).unwrap()[id * WIDTH + channel] = 1.0;
            }
        }
        self
    }

    fn write(&self, start: impl FnOnce(Vec<Entry>) -> burn_quant::Result<Writer>) {
        let entry = |(name, values): (&String, &Vec<f32>)| {
            let shape = match values.len() / WIDTH {
                1 => vec![WIDTH],
                // Only a stack of experts has no `.weight`.
                rows if name.ends_with("_proj") => vec![rows / WIDTH, WIDTH, WIDTH],
                rows => vec![rows, WIDTH],
            };
            Entry::new(name, shape, Format::F32)
        };
        let mut writer = start(self.tensors.iter().map(entry).collect()).unwrap();
        self.tensors
            .values()
            .for_each(|values| writer.write(bytemuck::cast_slice(values)).unwrap());
        writer.finish().unwrap();
    }

    /// Writes the folder `model`, with `changes` to its `config.json`.
    pub fn folder(&self, changes: serde_json::Value) -> Scratch {
        let mut config = json!({
            "model_type": "llama", "vocab_size": WORDS.len(), "hidden_size": WIDTH, "intermediate_size": WIDTH,
            "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 512,
            "rms_norm_eps": 1e-5, "eos_token_id": 1,
        });
        config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let special = |id: usize| {
            json!({
                "id": id, "content": WORDS[id], "special": true, "single_word": false, "lstrip": false,
                "rstrip": false, "normalized": false,
            })
        };
        let tokenizer = json!({
            "added_tokens": ([0, 1, 2].map(special)),
            "pre_tokenizer": { "type": "WhitespaceSplit" },
            "model": { "type": "WordLevel", "unk_token": "e", "vocab": BTreeMap::from_iter(WORDS.into_iter().zip(0..)) },
        });
        let scratch = Scratch::new();
        scratch.put("model/config.json", config.to_string());
        scratch.put("model/tokenizer.json", tokenizer.to_string());
        self.write(|entries| Writer::safetensors(scratch.path("model/model.safetensors"), entries));
        scratch
    }

    /// Writes `model.gguf`, with `changes` to its metadata.
    pub fn gguf(&self, changes: &[(&str, Value)]) -> Scratch {
        let types = [2, 3, 3, 3, 1, 1, 1, 1, 1].into_iter().chain([6; 256]);
        let usual = [
            ("general.architecture", text("llama")),
            ("llama.block_count", Value::U32(1)),
            ("llama.context_length", Value::U32(512)),
            ("llama.embedding_length", Value::U32(WIDTH as u32)),
            ("llama.feed_forward_length", Value::U32(WIDTH as u32)),
            ("llama.attention.head_count", Value::U32(2)),
            ("llama.attention.layer_norm_rms_epsilon", Value::F32(1e-5)),
            ("tokenizer.ggml.model", text("llama")),
            ("tokenizer.ggml.tokens", Value::Array(Array::String(self.vocabulary.clone()))),
            ("tokenizer.ggml.scores", Value::Array(Array::F32(vec![0.0; self.vocabulary.len()]))),
            ("tokenizer.ggml.token_type", Value::Array(Array::I32(types.collect()))),
        ];
        let metadata: Metadata = usual
            .iter()
            .chain(changes)
            .map(|(key, value)| (key.to_string(), value.clone()))
            .collect();
        let scratch = Scratch::new();
        self.write(|entries| Writer::gguf(scratch.path("model.gguf"), &metadata, entries));
        scratch
    }
}

pub fn text(text: &str) -> Value {
    Value::String(text.to_owned())
}
