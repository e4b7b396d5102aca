"""Chat templates against transformers, and GGUF's tokenizers against llama.cpp's recorded tokens."""

import gguf
import pytest
import words
from programs import MODELS, Refused, prompt_for

QUESTION = ' Why is "the sky" <b>blue</b>, & não 青?\nSay it\'s so. '


@pytest.mark.parametrize("path", sorted(MODELS.glob("templates/*.jinja")), ids=lambda path: path.stem)
def test_a_template_gives_the_text_of_transformers(path, tmp_path):
    tokenizer = words.tokenizer()
    tokenizer.chat_template = path.read_text()
    tokenizer.save_pretrained(tmp_path)
    try:
        expected = tokenizer.apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
        )
    except Exception as error:
        pytest.skip(f"transformers cannot apply it: {error}")
    assert prompt_for(tmp_path, QUESTION)[0] == expected


@pytest.mark.parametrize("inputs", sorted(MODELS.glob("*.gguf.inp")), ids=lambda path: path.stem)
def test_a_tokenizer_gives_the_tokens_of_llama_cpp(inputs, tmp_path):
    fields = gguf.GGUFReader(inputs.with_suffix("")).fields
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
    for name, field in fields.items():
        if name.startswith("tokenizer.ggml.") or name == "general.name":
            writer.add_key_value(name, field.contents(), *field.types[:2])
    writer.add_add_bos_token(False)
    writer.add_chat_template("{{ messages[0].content }}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    # The texts on either side of a control token are tokenized apart, so one prompt holds them all.
    texts = inputs.read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = inputs.with_suffix(".out").read_text().splitlines()
    end = (fields.get("tokenizer.ggml.eos_token_id") or fields["tokenizer.ggml.seperator_token_id"]).contents()
    marker = fields["tokenizer.ggml.tokens"].contents(end)
    expected = [token for line in lines for token in [*map(int, line.split()), end]]
    try:
        _, tokens = prompt_for(tmp_path / "vocabulary.gguf", "".join(text + marker for text in texts))
    except Refused as refusal:
        assert "burn-quant" in str(refusal)
        pytest.skip(str(refusal))
    assert tokens == expected
