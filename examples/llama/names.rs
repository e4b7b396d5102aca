//! The names of tensors and layers, in GGUF files and on Hugging Face.

/// GGUF's name for a part, and Hugging Face's, which the model has. `N` stands for a block's number.
const NAMES: [(&str, &str); 12] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("blk.N.attn_norm", "model.layers.N.input_layernorm"),
    ("blk.N.attn_q", "model.layers.N.self_attn.q_proj"),
    ("blk.N.attn_k", "model.layers.N.self_attn.k_proj"),
    ("blk.N.attn_v", "model.layers.N.self_attn.v_proj"),
    ("blk.N.attn_output", "model.layers.N.self_attn.o_proj"),
    ("blk.N.ffn_norm", "model.layers.N.post_attention_layernorm"),
    ("blk.N.ffn_gate", "model.layers.N.mlp.gate_proj"),
    ("blk.N.ffn_up", "model.layers.N.mlp.up_proj"),
    ("blk.N.ffn_down", "model.layers.N.mlp.down_proj"),
];

pub const HEAD: &str = "lm_head.weight";
pub const TABLE: &str = "model.embed_tokens.weight";
pub const ROPE_FACTORS: &str = "rope_freqs.weight";

/// The patterns and replacements that turn GGUF's names into the model's.
pub fn from_gguf() -> impl Iterator<Item = (String, String)> {
    NAMES.into_iter().map(|(gguf, own)| {
        let pattern = format!(r"^{}\.", regex::escape(gguf).replace('N', r"(\d+)"));
        (pattern, own.replace('N', "${1}") + ".")
    })
}

/// GGUF's name for one of the model's layers.
pub fn to_gguf(layer: &str) -> Option<String> {
    let block = layer.split('.').nth(2).unwrap_or_default();
    let (gguf, _) = NAMES.into_iter().find(|(_, own)| own.replace('N', block) == layer)?;
    Some(gguf.replace('N', block))
}
