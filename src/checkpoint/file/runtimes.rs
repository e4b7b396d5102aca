//! What llama.cpp and transformers need of a file that they are to run.

use super::{Checkpoint, Entry, Metadata, Value};

/// ggml's names have 64 bytes, the last of which is zero.
const LONGEST_NAME: usize = 63;

/// Parts of the names of tensors that llama.cpp adds, convolves with or must have exact. A `^` marks
/// the start of a name. They are those that its `tensor_allows_quantization` spares.
const SPARED: &str = "_norm.weight ffn_gate_inp.weight ffn_gate_tid2eid.weight engram_gate.weight \
    altup laurel per_layer_model_proj ^position_embd.weight ^token_types.weight ssm_conv1d \
    shortconv.conv.weight conv2d_spatial.weight ^a.conv1d. conv_dw ^a.gen.wav.quant. \
    indexer.k_proj.weight indexer.q_proj.weight attn_rel_b.weight .position_embd sam.pos_embd \
    sam.neck. sam.net_ .rel_pos .patch_embd .patch_merger a.rvq.codebook mm.a.code_embd";

/// The same, as `time_mix_PART.weight`.
const SPARED_IN_RWKV: &str = "first w0 w1 w2 v0 v1 v2 a0 a1 a2 g1 g2 decay_w1 decay_w2 lerp_fused";

fn spared_in(architecture: &str) -> &'static str {
    match architecture {
        "limite" => "attn_gate.weight attn_ve_gate.weight mudd_",
        "inkling2" | "inkling2_loop" => {
            "_conv.weight _clip.weight _res_query.weight attn_rel_bias.weight .loop_"
        }
        "zaya1" => "ffn_router_ cca_conv_grp",
        "metis16" => "^depth_mem_ ^cont_ stream_embd attn_pass_lora ffn_exp_embd hc_",
        "kimi-k31" => "indexer.attn_q_b indexer.attn_k indexer.proj",
        "glm5-next" => {
            "hc_ indexer.attn_q_b indexer.attn_k indexer.proj indexer_compressor_gate \
            indexer_compressor_ape ssm_f_a.weight ssm_f_b.weight ssm_g_a.weight ssm_g_b.weight \
            ssm_beta.weight attn_kv_a_mqa.weight attn_k_b.weight attn_v_b.weight"
        }
        "xing4_0" => "hc_",
        "vllm-decision2" => "^decision.",
        _ => "",
    }
}

fn architecture(metadata: &Metadata) -> Option<&str> {
    metadata.get("general.architecture")?.as_str()
}

/// Whether llama.cpp needs a tensor of two axes or more as it is.
pub fn llama_cpp_spares(metadata: &Metadata, entry: &Entry) -> bool {
    let (name, architecture) = (&entry.name, architecture(metadata));
    let has = |part: &str| {
        part.strip_prefix('^').map_or_else(|| name.contains(part), |start| name.starts_with(start))
    };
    let mixing = name.split_once("time_mix_").and_then(|(_, rest)| rest.strip_suffix(".weight"));
    // ggml does not count leading axes of length one.
    architecture.is_some() && (!name.ends_with("weight") || entry.matrix()[0] == 1)
        || [SPARED, spared_in(architecture.unwrap_or_default())]
            .iter()
            .flat_map(|parts| parts.split_whitespace())
            .any(has)
        || SPARED_IN_RWKV.split(' ').any(|part| mixing == Some(part))
}

/// Whether a scale beside this weight would be applied. llama.cpp does so only where a model's own code asks.
pub fn takes_tensor_scale(metadata: &Metadata, entry: &Entry) -> bool {
    const LAYERS: [&str; 7] =
        ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"];
    let layer = entry.name.strip_suffix(".weight").and_then(|path| path.rsplit('.').next());
    layer.is_some_and(|layer| match architecture(metadata) {
        None => true,
        Some("llama" | "qwen2" | "qwen3") => LAYERS.contains(&layer),
        Some(_) => false,
    })
}

/// Why llama.cpp cannot open a GGUF file.
pub fn llama_cpp_objections(metadata: &Metadata, entries: &[Entry]) -> Vec<String> {
    let long = entries.iter().find(|entry| entry.name.len() > LONGEST_NAME);
    let alignment = metadata.get("general.alignment");
    let objections = [
        long.map(|entry| format!("the name {:?} is longer than {LONGEST_NAME} bytes", entry.name)),
        architecture(metadata).is_none().then(|| "it has no general.architecture".to_owned()),
        alignment
            .filter(|given| !matches!(given, Value::U32(bytes) if bytes.is_power_of_two()))
            .map(|_| "its general.alignment is no power of two in a u32".to_owned()),
    ];
    objections
        .into_iter()
        .flatten()
        .map(|why| format!("llama.cpp cannot open the file: {why}"))
        .collect()
}

/// What a tensor is to transformers, which only gives linear layers to bitsandbytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Module {
    Linear,
    /// GPT-2's layer, whose float weight is `[inputs, outputs]` and whose quantized one is not.
    Conv1d,
    /// One of a mixture's, which it stacks into one parameter.
    Expert,
    Other,
}

/// The layer's path, and the last part of that.
fn layer_of(entry: &Entry) -> Option<(&str, &str)> {
    let path = entry.name.strip_suffix(".weight")?;
    Some((path, path.rsplit('.').next()?))
}

impl Checkpoint {
    /// One for each entry.
    pub(crate) fn transformers_modules(&self) -> Vec<Module> {
        // Other models give these names to linear layers, so the shapes must decide.
        let has_inputs_first = |entry: &Entry| match (layer_of(entry), &entry.shape[..]) {
            (Some((_, "c_attn" | "c_fc")), &[rows, cols]) => rows < cols,
            (Some((path, "c_proj")), &[rows, cols]) => path.ends_with("mlp.c_proj") && rows > cols,
            _ => false,
        };
        let has_conv1d = self.entries.iter().any(has_inputs_first);
        let is_model = self.entries.iter().any(|entry| layer_of(entry).is_some());
        let module = |entry: &Entry| match layer_of(entry) {
            _ if !is_model => Module::Linear,
            Some(_) if entry.shape.len() != 2 => Module::Other,
            Some((_, "c_attn" | "q_attn" | "c_fc" | "c_proj")) if has_conv1d => Module::Conv1d,
            // A mixture's router is a parameter, and no layer.
            Some((_, "gate" | "router" | "relative_attention_bias")) | None => Module::Other,
            Some((path, _)) if path.split('.').any(|part| part == "experts") => Module::Expert,
            Some(_) => Module::Linear,
        };
        self.entries.iter().map(module).collect()
    }
}
