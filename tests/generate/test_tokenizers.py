"""Tokenizers from GGUF files, damaged files, and the way from tokens back to text."""

import json
import random

import pytest

import webnn_native as webnn
from webnn_native.generate.detokenizer import Detokenizer
from webnn_native.generate.gguf_tokenizer import _PRE_TOKENIZERS, describe_tokenizer
from webnn_native.generate.tokenizer import Tokenizer, find_tokenizer

from . import models
from .damage import damaged

TEXT = " It's the café:\r\n\n  1234 🦙日本 HelloWorld "
PIECES = {"▁": -9, "a": -9, "b": -9, "c": -9, "bc": -1, "ab": -2, "▁a": -3, "▁ab": -4}
SENTENCEPIECE = {
    "general.architecture": "llama",
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "<|end|>"],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * len(PIECES), 4],
    "tokenizer.ggml.scores": [*[0.0] * 259, *map(float, PIECES.values()), 0.0],
}


def from_keys(keys):
    return Tokenizer(json.dumps(describe_tokenizer(keys, "test.gguf")), "test.gguf")


def spelled(keys, text):
    tokenizer = from_keys(keys)
    return " ".join(map(tokenizer.spelling, tokenizer.encode(text)))


def test_a_gguf_file_has_the_tokenizer_template_and_end_token(chat, model, tmp_path):
    other = webnn.LanguageModel(model, tokenizer=models.save_gguf(tmp_path / "t.gguf", models.GGUF_KEYS))
    for prompt in (TEXT.replace(":", ""), [{"role": "user", "content": "the end"}]):
        assert other._encode(prompt, "") == chat._encode(prompt, "")
    assert other._ends == {models.TOKENS.index(models.END)}


def test_a_gguf_file_needs_nothing_beside_it(chat, folder, tmp_path):
    sizes = {"context_length": 50, "embedding_length": 32, "feed_forward_length": 32, "block_count": 1}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_rms_epsilon": 1e-6}
    keys = models.GGUF_KEYS | {f"llama.{key}": value for key, value in sizes.items()} | {"general.sampling.temp": 0.5}
    alone = webnn.LanguageModel(models.save_gguf(tmp_path / "model.gguf", keys, folder))
    options = {"prompt": [{"role": "user", "content": "the end"}], "max_new_tokens": 9, "seed": 0}
    assert alone.generate(**options) == chat.generate(**options, temperature=0.5) != chat.generate(**options)
    with pytest.raises(ValueError, match="max_length is 50"):
        alone.generate("x" * 50)


def test_sentencepiece_merges_by_score():
    assert spelled(SENTENCEPIECE, "abc abé") == "<s> ▁a bc ▁ab <0xC3> <0xA9>"
    bare = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_bos_token": False}
    assert spelled(SENTENCEPIECE | bare, "ab<|end|> a") == "ab <|end|> ▁a"
    assert spelled(SENTENCEPIECE | bare | {"general.architecture": "phi3"}, "ab<|end|>\n a") == "ab <|end|> a"


@pytest.mark.parametrize(
    ("name", "wanted"), [("gpt-2", "1234"), ("smollm", "1 2 3 4"), ("qwen2", "1 2 3 4"), ("smaug-bpe", "123 4")]
)
def test_pre_tokenizers_split_numbers_in_their_own_ways(name, wanted):
    keys = {"model": "gpt2", "pre": name, "tokens": [*"1234", "12", "123", "1234"], "merges": ["1 2", "12 3", "123 4"]}
    assert spelled({f"tokenizer.ggml.{key}": value for key, value in keys.items()}, "1234") == wanted


@pytest.mark.parametrize("name", [*_PRE_TOKENIZERS, None])
def test_text_comes_back_in_whole_characters(name):
    tokenizer = from_keys(models.GGUF_KEYS | {"tokenizer.ggml.pre": name} if name else SENTENCEPIECE)
    assert "".join(map(Detokenizer(tokenizer, ()).add, tokenizer.encode(TEXT))) == TEXT


@pytest.mark.parametrize("key", ["model", "pre"])
def test_an_unknown_tokenizer_is_refused_by_name(key):
    with pytest.raises(webnn.NotSupportedError, match=r"'novel' is not implemented.*tokenizer="):
        from_keys(models.GGUF_KEYS | {f"tokenizer.ggml.{key}": "novel"})


def test_stop_strings_are_held_back(model):
    tokenizer, rng = find_tokenizer(model), random.Random(0)
    for _ in range(500):
        text, *stops = ("".join(rng.choices("theé ", k=count)) for count in (30, 2, 3, 4))
        detokenizer, pieces = Detokenizer(tokenizer, (), stops), []
        for token in tokenizer.encode(text):
            pieces.append("" if detokenizer.is_stopped else detokenizer.add(token))
        end = min((text.index(stop) for stop in stops if stop in text), default=None)
        assert "".join(pieces) + detokenizer.finish(is_cut=True) == text[:end]


@pytest.mark.parametrize("keys", [models.GGUF_KEYS, SENTENCEPIECE])
def test_damaged_keys_give_a_tokenizer_or_an_error_of_ours(keys):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        key = rng.choice(list(keys))
        try:
            from_keys(keys | {key: damaged(keys[key], rng)}).encode(TEXT)
        except (webnn.WebNNError, ValueError):
            refused += 1
    assert 20 < refused < 140


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "generation_config.json"])
def test_damaged_files_give_a_text_or_an_error_of_ours(model, folder, name):
    models.write_json(folder / "generation_config.json", {"do_sample": True, "top_k": 5, "eos_token_id": [1, 2]})
    rng, content, refused = random.Random(0), json.loads((folder / name).read_text()), 0
    for _ in range(50):
        models.write_json(folder / name, damaged(content, rng))
        try:
            webnn.LanguageModel(model, tokenizer=folder).generate([{"role": "user", "content": TEXT}], max_new_tokens=2)
        except (webnn.WebNNError, ValueError) as error:
            assert not isinstance(error, UnicodeError)
            refused += 1
    assert 3 < refused < 47
