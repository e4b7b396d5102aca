"""Small random models: our logits, adapters and NF4 files against transformers and PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
import words
from programs import burn_quant
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

PROMPT = " ".join(np.random.default_rng(1).choice(words.WORDS[3:], 40))
SIZES = dict(hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)


def save_random(folder, model_type, **settings):
    torch.manual_seed(1)
    usual = dict(vocab_size=len(words.WORDS), bos_token_id=0, eos_token_id=1, pad_token_id=None, initializer_range=0.1)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **usual, **settings)).save_pretrained(folder)
    words.tokenizer().save_pretrained(folder)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def their_logits(model):
    for module in model.modules():
        # bitsandbytes' AVX-512 kernel cannot take a layer of one output.
        module.support_avx512bf16_for_cpu = False
    with torch.no_grad():
        return model.eval()(torch.tensor([words.tokenizer().encode(PROMPT)])).logits[0, -1].numpy()


def our_logits(folder, *options, precision=("--format", "none")):
    path = folder / "logits"
    burn_quant("generate", "--model", folder, *precision, "--tokens", 0, "--logits", path, *options, PROMPT)
    return np.fromfile(path, np.float32)


def distance(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


# Our cache holds keys and values in f16.
CLOSE = 3e-3


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"tie_word_embeddings": True},
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
        {"rope_parameters": None, "rope_theta": 50.0, "rms_norm_eps": 0.01},
    ],
    ids=str,
)
def test_a_config_means_the_same(changes, tmp_path):
    save_random(tmp_path, "llama", **SIZES)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert distance(our_logits(tmp_path), their_logits(load(tmp_path))) < CLOSE


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_rslora": True},
        {"alpha_pattern": {"q_proj": 40, "layers.0.self_attn.q_proj": 1, r"1\.mlp\..*": 20}, "rank_pattern": {"v_proj": 2}},
        {"target_modules": ["q_proj", "lm_head"]},
    ],
    ids=str,
)
def test_an_adapter_goes_from_peft_and_back(options, tmp_path):
    base, theirs, ours, text = (tmp_path / name for name in ("base", "theirs", "ours", "text"))
    save_random(base, "llama", **SIZES)
    usual = dict(r=4, lora_alpha=6, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(load(base), peft.LoraConfig(**usual | options)).save_pretrained(theirs)
    text.write_text(f"{PROMPT} " * 10)
    burn_quant("finetune", "--model", base, "--format", "none", "--adapter", theirs, "--out", ours, "--steps", 1, text)

    for adapter in (theirs, ours):
        expected = their_logits(peft.PeftModel.from_pretrained(load(base), adapter))
        assert distance(their_logits(load(base)), expected) > 10 * CLOSE
        assert distance(our_logits(base, "--adapter", adapter), expected) < CLOSE


def shapes(folder):
    """A quant_state is JSON, whose length means nothing."""
    tensors = load_file(folder / "model.safetensors")
    return {name: None if ".quant_state." in name else tensor.shape for name, tensor in tensors.items()}


@pytest.mark.parametrize("format", ["nf4", "nf4:double"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", SIZES),
        ("gpt2", dict(n_embd=64, n_layer=2, n_head=4)),
        ("mixtral", SIZES | dict(num_local_experts=4)),
        ("qwen2_moe", SIZES | dict(num_experts=4, moe_intermediate_size=64, shared_expert_intermediate_size=64)),
    ],
)
def test_transformers_reads_nf4_as_it_would_have_written_it(model_type, settings, format, tmp_path):
    base, theirs, ours = (tmp_path / name for name in ("base", "theirs", "ours"))
    save_random(base, model_type, **settings)
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=format != "nf4"
    )
    load(base, quantization_config=nf4).save_pretrained(theirs)
    ours.mkdir()
    (ours / "config.json").write_bytes((theirs / "config.json").read_bytes())
    burn_quant("quantize", base, ours / "model.safetensors", "--format", format)

    assert shapes(ours) == shapes(theirs)
    floats, ours, theirs = (their_logits(load(folder)) for folder in (base, ours, theirs))
    # Under rounded scales we choose the codes afresh, and bitsandbytes does not.
    assert distance(ours, theirs) <= (0 if format == "nf4" else distance(theirs, floats) / 2)


QWEN3_MOE = SIZES | dict(head_dim=32, moe_intermediate_size=64, num_experts=6, num_experts_per_tok=3)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", SIZES | dict(num_local_experts=4)),
        ("qwen3_moe", QWEN3_MOE | dict(norm_topk_prob=False, mlp_only_layers=[1])),
        ("qwen3_moe", QWEN3_MOE | dict(norm_topk_prob=True, decoder_sparse_step=2, attention_bias=True)),
    ],
)
def test_a_mixture_means_the_same_with_its_experts_apart_or_stacked(model_type, settings, original_names, tmp_path):
    save_random(tmp_path, model_type, **settings)
    model = load(tmp_path)
    model.save_pretrained(tmp_path, save_original_format=original_names)
    assert any("gate_up_proj" in name for name in shapes(tmp_path)) != original_names
    assert distance(our_logits(tmp_path), their_logits(model)) < CLOSE


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("llama", SIZES, []),
        ("llama", SIZES | dict(tie_word_embeddings=True), ["--calibrate", "--calibration-tokens", 256]),
        ("qwen2", SIZES, ["--format", "int4:group=32:zero"]),
        ("qwen3", SIZES | dict(head_dim=32), ["--format", "int8:group=row"]),
        ("qwen3_moe", QWEN3_MOE, []),
        ("mixtral", SIZES | dict(num_local_experts=4), []),
    ],
    ids=str,
)
def test_transformers_runs_our_packed_groups(model_type, settings, options, tmp_path):
    base, packed = tmp_path / "base", tmp_path / "packed"
    save_random(base, model_type, **settings)
    burn_quant("quantize", base, *options, packed)
    assert transformers.AutoTokenizer.from_pretrained(packed).encode(PROMPT) == transformers.AutoTokenizer.from_pretrained(base).encode(PROMPT)
    theirs = their_logits(load(packed))
    assert distance(our_logits(packed, "--exact", precision=()), theirs) < CLOSE < distance(theirs, their_logits(load(base)))
