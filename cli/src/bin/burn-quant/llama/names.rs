//! The names of tensors and layers, in GGUF files and on Hugging Face.

/// GGUF's name for a part, and the model's. `N` stands for a block's number.
const NAMES: [(&str, &str); 18] = [
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("blk.N.attn_norm", "model.layers.N.input_layernorm"),
    ("blk.N.attn_q", "model.layers.N.self_attn.q_proj"),
    ("blk.N.attn_k", "model.layers.N.self_attn.k_proj"),
    ("blk.N.attn_v", "model.layers.N.self_attn.v_proj"),
    ("blk.N.attn_output", "model.layers.N.self_attn.o_proj"),
    ("blk.N.attn_q_norm", "model.layers.N.self_attn.q_norm"),
    ("blk.N.attn_k_norm", "model.layers.N.self_attn.k_norm"),
    ("blk.N.ffn_norm", "model.layers.N.post_attention_layernorm"),
    ("blk.N.ffn_gate", "model.layers.N.mlp.gate_proj"),
    ("blk.N.ffn_up", "model.layers.N.mlp.up_proj"),
    ("blk.N.ffn_down", "model.layers.N.mlp.down_proj"),
    ("blk.N.ffn_gate_inp", "model.layers.N.moe.gate"),
    ("blk.N.ffn_gate_exps", "model.layers.N.moe.experts.gate_proj"),
    ("blk.N.ffn_up_exps", "model.layers.N.moe.experts.up_proj"),
    ("blk.N.ffn_down_exps", "model.layers.N.moe.experts.down_proj"),
];

/// The patterns and replacements that turn the names of a mixture's parts into the model's: those of
/// Mixtral, of Qwen3, of MLX, and of llama.cpp's files that have gate and up as one.
pub const MIXTURES: [(&str, &str); 7] = [
    (r"\.(?:block_sparse_moe|mlp)\.(gate\.|experts\.)", ".moe.$1"),
    (r"\.(?:block_sparse_moe|mlp)\.switch_mlp\.", ".moe.experts."),
    (r"(\.experts\.\d+)\.w1\.", "$1.gate_proj."),
    (r"(\.experts\.\d+)\.w2\.", "$1.down_proj."),
    (r"(\.experts\.\d+)\.w3\.", "$1.up_proj."),
    (r"^blk\.(\d+)\.ffn_gate_up_exps\.", "model.layers.$1.moe.experts.gate_up_proj."),
    (r"(\.experts\.\w+_proj)$", "$1.weight"),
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

/// GGUF's name for one of the model's layers. An expert's is that of its stack, and its number.
pub fn to_gguf(layer: &str) -> Option<String> {
    if let Some((stack, expert)) =
        layer.rsplit_once('.').filter(|(stack, _)| stack.contains(".experts."))
    {
        return Some(format!("{}.{expert}", to_gguf(stack)?));
    }
    let block = layer.split('.').nth(2).unwrap_or_default();
    let (gguf, _) = NAMES.into_iter().find(|(_, own)| own.replace('N', block) == layer)?;
    Some(gguf.replace('N', block))
}
