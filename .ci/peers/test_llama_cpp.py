"""Small random models that `burn-quant quantize` wrote, in llama.cpp."""

import gguf
import numpy as np
import pytest
from programs import LLAMA_CPP, burn_quant, run

WIDTH, VOCABULARY, CONTEXT = 256, 64, 64
SQUARE, UP, DOWN = (WIDTH, WIDTH), (2 * WIDTH, WIDTH), (WIDTH, 2 * WIDTH)


def each(names, shape, block=""):
    return {f"{block}{name}.weight": shape for name in names.split()}


def norms(names):
    return {f"{name}.{part}": (WIDTH,) for name in names.split() for part in ("weight", "bias")}


ARCHITECTURES = {
    "bert": (
        {"tokenizer.ggml.token_type_count": 2, "bert.attention.causal": False, "bert.pooling_type": 1},
        each("token_types", (2, WIDTH))
        | each("position_embd", (CONTEXT, WIDTH))
        | each("attn_q attn_k attn_v attn_output", SQUARE, "blk.0.")
        | {"blk.0.ffn_up.weight": UP, "blk.0.ffn_down.weight": DOWN}
        | norms("token_embd_norm blk.0.attn_output_norm blk.0.layer_output_norm"),
    ),
    "mamba": (
        {
            "mamba.ssm.conv_kernel": 32,
            "mamba.ssm.inner_size": 2 * WIDTH,
            "mamba.ssm.state_size": 32,
            "mamba.ssm.time_step_rank": 32,
        },
        each("output_norm blk.0.attn_norm", (WIDTH,))
        | each("ssm_conv1d ssm_dt", (2 * WIDTH, 32), "blk.0.")
        | {f"blk.0.{name}": (2 * WIDTH,) for name in ("ssm_conv1d.bias", "ssm_dt.bias", "ssm_d")}
        | {
            "blk.0.ssm_in.weight": (4 * WIDTH, WIDTH),
            "blk.0.ssm_x.weight": (96, 2 * WIDTH),
            "blk.0.ssm_a": (2 * WIDTH, 32),
            "blk.0.ssm_out.weight": DOWN,
        },
    ),
    "rwkv6": (
        {"rwkv6.wkv.head_size": 64, "rwkv6.time_mix_extra_dim": 32, "rwkv6.time_decay_extra_dim": 64},
        each("output", (VOCABULARY, WIDTH))
        | norms("token_embd_norm output_norm blk.0.attn_norm blk.0.attn_norm_2 blk.0.time_mix_ln")
        | each("time_mix_lerp_x channel_mix_lerp_k channel_mix_lerp_r", (1, 1, WIDTH), "blk.0.")
        | each("key value receptance gate output", SQUARE, "blk.0.time_mix_")
        | {
            "blk.0.time_mix_w1.weight": (160, WIDTH),
            "blk.0.time_mix_w2.weight": (5, WIDTH, 32),
            "blk.0.time_mix_lerp_fused.weight": (5, 1, 1, WIDTH),
            "blk.0.time_mix_first.weight": (WIDTH // 64, 64),
            "blk.0.time_mix_decay.weight": (1, 1, WIDTH),
            "blk.0.time_mix_decay_w1.weight": (64, WIDTH),
            "blk.0.time_mix_decay_w2.weight": (WIDTH, 64),
            "blk.0.channel_mix_key.weight": UP,
            "blk.0.channel_mix_value.weight": DOWN,
            "blk.0.channel_mix_receptance.weight": SQUARE,
        },
    ),
}


def write_float_model(path, architecture):
    settings, shapes = ARCHITECTURES[architecture]
    writer, rng = gguf.GGUFWriter(path, architecture), np.random.default_rng(1)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(2 * WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(4 if architecture == "bert" else 0)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    for key, value in settings.items():
        (writer.add_bool if isinstance(value, bool) else writer.add_uint32)(key, value)
    for name, shape in (each("token_embd", (VOCABULARY, WIDTH)) | shapes).items():
        writer.add_tensor(name, rng.normal(0, 0.05, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def left_float(path):
    tensors = gguf.GGUFReader(path).tensors
    return {tensor.name for tensor in tensors if tensor.tensor_type == gguf.GGMLQuantizationType.F32}


@pytest.mark.parametrize("options", ["--format Q4_0", "--format Q4_K", "--format IQ4_XS", "--bits 9"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_it_runs_and_spares_what_llama_quantize_spares(architecture, options, tmp_path):
    source, ours, theirs = (tmp_path / f"{name}.gguf" for name in ("float", "ours", "theirs"))
    write_float_model(source, architecture)
    burn_quant("quantize", source, ours, *options.split())
    run(LLAMA_CPP / "llama-quantize", source, theirs, "Q4_0")
    assert left_float(theirs) <= left_float(ours) < left_float(source)

    work = "-embd 1 -n 0" if architecture == "bert" else "-n 2"
    assert "pp8" in run(LLAMA_CPP / "llama-bench", "-m", ours, "-p", 8, "-r", 1, *work.split())
