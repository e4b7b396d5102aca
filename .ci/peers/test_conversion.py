"""`burn-quant quantize` on small random models with real vocabularies, against llama.cpp's converter and its imatrix."""

import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from programs import LLAMA_CPP, MODELS, Refused, burn_quant, prompt_for, run
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SIZES = dict(hidden_size=64, intermediate_size=256, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=500.0)
# Each name starts with that of a vocabulary.
CASES = {
    "llama-bpe": ("llama", dict(rope_parameters=LLAMA3 | {"original_max_position_embeddings": 32}, head_dim=32)),
    "gpt-2": ("llama", dict(tie_word_embeddings=True, attention_bias=True, rope_scaling={"type": "linear", "factor": 4.0})),
    "llama-spm": ("mistral", dict(sliding_window=None)),
    "qwen2": ("qwen2", {}),
    "qwen2 qwen3": ("qwen3", dict(head_dim=32, tie_word_embeddings=True)),
    "qwen2 qwen3_moe": ("qwen3_moe", dict(head_dim=32, moe_intermediate_size=256, num_experts=6, num_experts_per_tok=3, norm_topk_prob=True)),
    "llama-spm mixtral": ("mixtral", dict(num_local_experts=4)),
}
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PROSE = Path(__file__).parents[2] / "LICENSE-APACHE"


def sentence_piece(folder, tokens, scores, types):
    proto = ModelProto()
    proto.trainer_spec.model_type, proto.trainer_spec.byte_fallback = 2, True
    for token, score, kind in zip(tokens, scores, types):
        proto.pieces.add(piece=token, score=score, type=kind)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())

    ids = {token: id for id, token in enumerate(tokens)}
    ranked = sorted(tokens, key=lambda token: -scores[ids[token]])
    halves = [(token[:at], token[at:]) for token in ranked for at in range(1, len(token))]
    inner = Tokenizer(models.BPE(ids, [(a, b) for a, b in halves if a in ids and b in ids], unk_token="<unk>", byte_fallback=True))
    inner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return inner


def byte_level(name, tokens, merges):
    ids = {token: id for id, token in enumerate(tokens) if not token.startswith("[PAD")}
    inner = Tokenizer(models.BPE(ids, [tuple(merge.split(" ")) for merge in merges], ignore_merges=name == "llama-bpe"))
    split = pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", "{1,3}" if name == "llama-bpe" else "")), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name == "gpt-2")
    inner.pre_tokenizer = to_bytes if name == "gpt-2" else pre_tokenizers.Sequence([split, to_bytes])
    inner.decoder = decoders.ByteLevel()
    return inner


def save_model(folder, case):
    """Its tokenizer is made from one of llama.cpp's vocabularies."""
    name = case.split()[0]
    fields = gguf.GGUFReader(MODELS / f"ggml-vocab-{name}.gguf").fields
    key = lambda key: fields[f"tokenizer.ggml.{key}"].contents()
    tokens, types, bos, eos = map(key, ["tokens", "token_type", "bos_token_id", "eos_token_id"])
    inner = sentence_piece(folder, tokens, key("scores"), types) if name == "llama-spm" else byte_level(name, tokens, key("merges"))
    inner.add_special_tokens([AddedToken(token, normalized=False) for token, kind in zip(tokens, types) if kind in (2, 3)])
    if name.startswith("llama"):
        inner.post_processor = processors.TemplateProcessing(f"{tokens[bos]} $A", special_tokens=[(tokens[bos], bos)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token=tokens[bos], eos_token=tokens[eos], clean_up_tokenization_spaces=False)
    tokenizer.chat_template = "{% for one in messages %}{{ one.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)

    kind, settings = CASES[case]
    torch.manual_seed(1)
    usual = dict(vocab_size=len(tokens), bos_token_id=bos, eos_token_id=eos, pad_token_id=None, max_position_embeddings=2048)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **usual, **SIZES, **settings))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=20, top_p=0.8)
    model.save_pretrained(folder)
    return inner


@pytest.fixture(scope="module", params=CASES)
def converted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer, ours, theirs = save_model(folder, request.param), folder / "ours.gguf", folder / "theirs.gguf"
    converter = MODELS.parent / "convert_hf_to_gguf.py"
    subprocess.run([sys.executable, converter, folder, "--outtype", "f32", "--outfile", theirs], check=True)
    burn_quant("quantize", folder, "--format", "none", ours)
    return request.param.split()[0], tokenizer, ours, theirs


def tensors(path):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def test_tensors_and_metadata_are_the_converter_s(converted):
    ours, theirs = (gguf.GGUFReader(path) for path in converted[2:])
    own = {tensor.name: tensor.data for tensor in ours.tensors}
    assert own.keys() == {tensor.name for tensor in theirs.tensors}
    for tensor in theirs.tensors:
        np.testing.assert_allclose(own[tensor.name], tensor.data, rtol=1e-6 if "rope" in tensor.name else 0)

    # Scores only need to rank alike, which the next test shows. The others do not reach the model.
    passed_over = ("GGUF.", "general.", "tokenizer.ggml.scores", "tokenizer.ggml.add_sep_token")
    for name, field in theirs.fields.items():
        if name.startswith(("general.architecture", "general.sampling")) or not name.startswith(passed_over):
            assert (ours.fields[name].types, ours.fields[name].contents()) == (field.types, field.contents()), name


@pytest.fixture(scope="module")
def logits_program(tmp_path_factory):
    program, source = tmp_path_factory.mktemp("logits") / "logits", MODELS.parent
    includes = [f"-I{source / 'include'}", f"-I{source / 'ggml/include'}"]
    libraries = [f"-L{LLAMA_CPP}", f"-Wl,-rpath,{LLAMA_CPP}", "-lllama"]
    subprocess.run(["cc", Path(__file__).with_name("logits.c"), *includes, *libraries, "-o", program], check=True)
    return program


def test_our_logits_are_those_of_transformers_and_llama_cpp(converted, logits_program, tmp_path):
    folder, out, prompt = converted[2].parent, tmp_path / "logits", " ".join(PROSE.read_text().split()[:40])
    # As llama.cpp does and transformers does not, we put a GGUF file's BOS before a template that has none.
    tokens, file_tokens = (prompt_for(model, prompt)[1] for model in (folder, converted[2]))
    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder)
        expected, of_file = (model(torch.tensor([ids])).logits[0, -1].numpy() for ids in (tokens, file_tokens))
    distance = lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b)

    def ours(model, *options):
        burn_quant("generate", "--model", model, *options, "--tokens", 0, "--logits", out, prompt)
        return np.fromfile(out, np.float32)

    def llama_cpp(model):
        run(logits_program, model, out, *file_tokens)
        return np.fromfile(out, np.float32)

    # Both we and llama.cpp hold keys and values in f16.
    assert distance(ours(folder, "--format", "none"), expected) < 3e-3
    for path in converted[2:]:
        assert distance(ours(path, "--format", "none"), llama_cpp(path)) < 3e-3
    packed = tmp_path / "packed.gguf"
    run(LLAMA_CPP / "llama-quantize", converted[3], packed, "Q4_0")
    assert distance(ours(packed), llama_cpp(packed)) < distance(llama_cpp(packed), of_file) / 4


def test_llama_cpp_tokenizes_both_as_the_folder_does(converted, tmp_path):
    name, tokenizer, *files = converted
    text = PROSE.read_text() + (MODELS / f"ggml-vocab-{name}.gguf.inp").read_text()
    (tmp_path / "text").write_text(text)
    for path in files:
        ids = run(LLAMA_CPP / "llama-tokenize", "-m", path, "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
        assert json.loads(ids) == tokenizer.encode(text).ids


def test_a_calibrated_file_runs_and_importance_matrices_pass_both_ways(converted, tmp_path):
    name, _, _, source = converted
    out, ours, theirs = (tmp_path / f"{file}.gguf" for file in ("out", "ours", "theirs"))
    calibration = ["--calibration-text", PROSE, "--calibration-tokens", 256, "--save-imatrix", ours]
    burn_quant("quantize", source.parent, "--bits", 6, *calibration, out)
    assert "pp8" in run(LLAMA_CPP / "llama-bench", "-m", out, "-p", 8, "-n", 2, "-r", 1)
    run(LLAMA_CPP / "llama-quantize", "--imatrix", ours, source, out, "IQ2_XS")

    # We calibrate on the model in Q8_0, so llama.cpp gets the same weights.
    burn_quant("quantize", source, out, "--format", "Q8_0")
    run(LLAMA_CPP / "llama-imatrix", "-m", out, "-f", PROSE, "-c", 128, "--chunks", 2, "--no-ppl", "-o", theirs)
    assert "output error" in burn_quant("quantize", source, out, "--format", "Q4_0", "--imatrix", theirs)
    # Where a window starts with BOS, llama.cpp drops a token for it and we move the text along.
    if not name.startswith("llama"):
        own = tensors(ours)
        for tensor, sums in tensors(theirs).items():
            if tensor.endswith((".in_sum2", ".counts")):
                assert np.linalg.norm(own[tensor] - sums) <= 0.02 * np.linalg.norm(sums), tensor


def test_a_distilled_file_runs(converted, tmp_path):
    out, calibration = tmp_path / "out.gguf", ["--calibration-text", PROSE, "--calibration-tokens", 128]
    assert "loss_after=" in burn_quant("quantize", converted[3].parent, "--format", "Q4_0", "--distill", *calibration, out)
    assert "pp8" in run(LLAMA_CPP / "llama-bench", "-m", out, "-p", 8, "-n", 2, "-r", 1)


def test_text_after_a_marker_has_the_folder_s_tokens(tmp_path):
    tokenizer = save_model(tmp_path, "llama-spm")
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    burn_quant("quantize", tmp_path, "--format", "Q8_0", tmp_path / "out.gguf")
    text = PROSE.read_text().replace("License", "</s>License</s> ") + (MODELS / "ggml-vocab-llama-spm.gguf.inp").read_text()
    for start in ("", "Start", "</s>"):
        (tmp_path / "text").write_text(start + text)
        ids = run(LLAMA_CPP / "llama-tokenize", "-m", tmp_path / "out.gguf", "-f", tmp_path / "text", "--ids", "--no-escape", "--log-disable")
        assert json.loads(ids) == tokenizer.encode(start + text).ids
    assert "pp8" in run(LLAMA_CPP / "llama-bench", "-m", tmp_path / "out.gguf", "-p", 8, "-n", 2, "-r", 1)


@pytest.mark.parametrize("kind, settings", [("qwen2", dict(head_dim=32)), ("qwen3", dict(attention_bias=True))])
def test_what_llama_cpp_could_not_load_is_refused(kind, settings, tmp_path, monkeypatch):
    monkeypatch.setitem(CASES, "qwen2", (kind, settings))
    save_model(tmp_path, "qwen2")
    with pytest.raises(Refused, match=next(iter(settings))):
        burn_quant("quantize", tmp_path, "--format", "Q8_0", tmp_path / "out.gguf")


@pytest.mark.parametrize("case", ["llama-bpe", "qwen2", "qwen2 qwen3", "qwen2 qwen3_moe"])
def test_llama_cpp_applies_the_scales_of_small_nvfp4_weights(case, logits_program, tmp_path):
    save_model(tmp_path, case)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    for name, parameter in model.named_parameters():
        if "proj" in name:
            parameter.data /= 30
    model.save_pretrained(tmp_path)
    path, out = tmp_path / "out.gguf", tmp_path / "logits"
    burn_quant("quantize", tmp_path, "--format", "format:NVFP4", path)
    # A mixture gets another format in their place.
    assert ("blk.0.attn_q.scale" in tensors(path)) == ("moe" not in case)
    run(logits_program, path, out, *prompt_for(path, "One two three")[1])
    theirs = np.fromfile(out, np.float32)
    burn_quant("generate", "--model", path, "--tokens", 0, "--logits", out, "One two three")
    assert np.linalg.norm(np.fromfile(out, np.float32) - theirs) < 0.02 * np.linalg.norm(theirs)
