//! The keys that any tool's config may have, because they change no weight's values.
//!
//! They come from the sources of transformers, GPTQModel, AutoGPTQ, AutoAWQ, auto-round,
//! compressed-tensors and ModelOpt.

const HARMLESS: &[&str] = &[
    // Who wrote it.
    "autoround_version",
    "meta",
    "method",
    "model_file_base_name",
    "model_name_or_path",
    "producer",
    "provider",
    "quant_method",
    "transformers_version",
    // How the codes were found.
    "amp",
    "batch_size",
    "cache_block_outputs",
    "damp_percent",
    "dataset",
    "enable_alg_ext",
    "enable_minmax_tuning",
    "enable_norm_bias_tuning",
    "enable_quanted_input",
    "enable_torch_compile",
    "global_compression_ratio",
    "gradient_accumulate_steps",
    "iters",
    "low_gpu_mem_usage",
    "lr",
    "minmax_lr",
    "model_seqlen",
    "module_name_preceding_first_block",
    "mse",
    "nsamples",
    "observer",
    "observer_kwargs",
    "pad_token_id",
    "quantization_status",
    "seqlen",
    "static_groups",
    "tokenizer",
    "train_bs",
    "true_sequential",
    // Which layers are quantized, or in which types. The tensors show that themselves.
    "block_name_to_quantize",
    "exclude_modules",
    "expert_dtype",
    "ignore",
    "ignored_layers",
    "lm_head",
    "modules_in_block_to_quantize",
    "modules_to_convert",
    "modules_to_not_convert",
    "quant_block_list",
    "regex_config",
    "scale_dtype",
    "supported_types",
    "to_quant_block_names",
    "zp_dtype",
    // Which of the tool's kernels run.
    "backend",
    "dequantize",
    "disable_exllama",
    "do_fuse",
    "exllama_config",
    "fuse_max_seq_len",
    "max_input_length",
    "modules_to_fuse",
    "run_compressed",
    "use_cuda_fp16",
    "use_exllama",
    "use_optimized_inference",
    // How it rounds the activations.
    "activation",
    "input_activations",
    "output_activations",
];

/// For activations, the KV cache, and bitsandbytes' kernels.
const HARMLESS_STARTS: [&str; 8] = [
    "act_",
    "activation_",
    "kv_cache_",
    "static_attention_",
    "static_kv_",
    "bnb_4bit_",
    "llm_int8_",
    "_load_in_",
];

pub fn is_harmless(key: &str) -> bool {
    HARMLESS.contains(&key) || HARMLESS_STARTS.iter().any(|start| key.starts_with(start))
}
