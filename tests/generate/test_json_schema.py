"""`json_schema`. The model's weights are random, so only the mask makes its text JSON."""

import functools
import json
import random

import pytest

import webnn_native as webnn

from . import models
from .damage import damaged
from .test_tokenizers import SENTENCEPIECE

SCHEMA = {
    "type": "object",
    "properties": {
        "the name": {"type": "string", "maxLength": 4},
        "age": {"type": "integer", "minimum": 3, "maximum": 90},
        "café": {"type": "array", "items": {"$ref": "#/$defs/kind"}, "maxItems": 2},
    },
    "required": ["the name", "age", "café"],
    "additionalProperties": False,
    "$defs": {"kind": {"enum": ["日本", "</s>", None]}},
}

HOT = {"temperature": 50, "max_new_tokens": 1900}


def assert_fits(text):
    found = json.loads(text)
    assert list(found) == SCHEMA["required"]
    assert len(found["the name"]) <= 4
    assert 3 <= found["age"] <= 90
    assert set(found["café"]) <= {"日本", "</s>", None}


def test_the_text_fits(chat):
    prompts = ["a", "the", [{"role": "user", "content": "Who?"}]]
    for seed in range(8):
        options = {"json_schema": json.dumps(SCHEMA) if seed % 2 else SCHEMA, "temperature": seed / 4, "seed": seed}
        texts = chat.generate_batch(prompts, **options)
        assert texts == ["".join(chat.stream(prompt, **options)) for prompt in prompts]
        for text in texts:
            assert_fits(text)


def test_with_sentencepiece(model, tmp_path):
    chat = webnn.LanguageModel(model, tokenizer=models.save_gguf(tmp_path / "t.gguf", SENTENCEPIECE))
    for seed in range(4):
        assert_fits(chat.generate("abc", json_schema=SCHEMA, temperature=1, seed=seed))


def test_with_a_vocabulary_that_has_no_space(model, tmp_path):
    letters = {"type": "BPE", "vocab": {letter: token for token, letter in enumerate('a1{}":')}, "merges": []}
    content = {"version": "1.0", "added_tokens": [], "decoder": {"type": "Fuse"}, "model": letters}
    models.write_json(tmp_path / "tokenizer.json", content)
    chat = webnn.LanguageModel(model, tokenizer=tmp_path)
    assert chat.generate("a", json_schema={"const": {"a": 1}}) == '{"a":1}'
    with pytest.raises(webnn.OperationError, match="json_schema"):
        chat.generate("a", json_schema={"type": "null"})


def test_a_number_ends_at_an_end_token(chat):
    schema = {"type": "integer", "minimum": 1, "maximum": 999}
    lengths = {len(str(json.loads(chat.generate("a", json_schema=schema, temperature=9, seed=n)))) for n in range(40)}
    assert lengths == {1, 2, 3}


def test_json_that_is_cut_short_is_an_error(chat, model):
    assert chat.generate("a", json_schema={"const": 7}, max_new_tokens=1) == "7"
    for count in (0, 5):
        with pytest.raises(webnn.OperationError, match="raise max_new_tokens"):
            chat.generate("a", json_schema=SCHEMA, max_new_tokens=count)
    with pytest.raises(webnn.OperationError, match="raise max_length"):
        list(webnn.LanguageModel(model, max_length=9).stream("a", json_schema=SCHEMA))
    with pytest.raises(webnn.OperationError, match="a stop string"):
        chat.generate("a", json_schema=SCHEMA, stop="age")


def nested(count, wrap):
    return functools.reduce(lambda inner, _: wrap(inner), range(count), {})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ("{", "not JSON"),
        ({"const": {1}}, "not JSON"),
        (False, "cannot be used"),
        ({"type": "text"}, "cannot be used"),
        ({"$ref": "other.json"}, "cannot be used"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "cannot be used"),
        (nested(5000, lambda inner: {"items": inner}), "at most"),
        (nested(40, lambda inner: {"anyOf": [inner, inner]}), "at most"),
        ({"properties": dict.fromkeys(range(6000), True)}, "at most"),
        ({"enum": [{"id": 2**60 + 1}]}, "exact only"),
        ({"type": "integer", "minimum": 2**60 + 1}, "exact only"),
        ("[" * 10**5, "at most"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "schema",
)
def test_a_bad_schema_is_refused_before_the_first_piece(chat, schema, message):
    with pytest.raises(ValueError, match=message):
        chat.stream("a", json_schema=schema)


def test_a_long_chain_of_references(chat):
    parts = {str(number): {"$ref": f"#/$defs/{number + 1}"} for number in range(4900)} | {"4900": {"type": "null"}}
    assert chat.generate("a", json_schema={"$ref": "#/$defs/0", "$defs": parts}) == "null"


def test_an_object_has_only_the_properties_that_it_lists(chat):
    def generate(schema):
        return json.loads(chat.generate("a", json_schema=schema, temperature=5, seed=0))

    first, second = ({"type": "object", "properties": {name: {"const": 1}}, "required": [name]} for name in "ab")
    assert generate({"type": "array", "items": first, "minItems": 9, "maxItems": 9}) == [{"a": 1}] * 9
    assert generate({"allOf": [first, second], "maxProperties": 2}) == {"a": 1, "b": 1}
    assert generate(first | {"anyOf": [second], "maxProperties": 2}) == {"a": 1, "b": 1}


def test_a_map(chat):
    values = {"type": "integer", "minimum": 2**53 - 2, "maximum": 2**63 - 1}
    free = {"type": "object", "additionalProperties": values, "minProperties": 1, "maxProperties": 1}
    found = json.loads(webnn.LanguageModel(chat.model, max_length=2000).generate("a", json_schema=free, **HOT, seed=0))
    assert len(found) == 1 and all(2**53 - 2 <= value < 2**63 for value in found.values())
    pair = {"patternProperties": {"^[ab]$": {"const": 1}}, "additionalProperties": False, "minProperties": 2}
    outcomes = set()
    for seed in range(12):
        try:
            text = chat.generate("a", json_schema=free | pair | {"maxProperties": 2}, **HOT, seed=seed)
            outcomes.add(len(json.loads(text)))
        except webnn.OperationError as error:
            assert "repeated a key" in str(error)
            outcomes.add("refused")
    assert outcomes == {2, "refused"}


def test_a_damaged_schema_gives_json_or_an_error_of_ours(chat):
    rng, texts = random.Random(0), []
    for _ in range(80):
        try:
            texts.append(chat.generate("a", json_schema=damaged(SCHEMA, rng), max_new_tokens=70))
        except (TypeError, ValueError, webnn.OperationError) as error:
            assert "json" in str(error).lower()
    assert len(list(map(json.loads, texts))) > 5
