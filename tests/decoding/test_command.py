"""`webnn-native generate`."""

import json
import re

import pytest

from webnn_native.cli import main
from webnn_native.importers import hub

from . import models


@pytest.fixture
def generate(capsys):
    def run(*arguments):
        status = main(["generate", *map(str, arguments), "--no-cache"])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def model(tmp_path):
    (tmp_path / "onnx").mkdir()
    return models.from_genai(tmp_path / "onnx")


def tokens_in(text):
    return [int(number) for number in re.findall(r"w(\d+)", text)]


@pytest.mark.usefixtures("tokenizer")
def test_it_prints_the_text_and_the_speed(generate, model):
    status, text, _ = generate(model, "w3 w4", "--max-new-tokens", 6)
    assert (status, tokens_in(text)[:2]) == (0, [3, 4])
    models.assert_greedy(model, [3, 4], made := tokens_in(text)[2:])
    assert re.fullmatch(r"6 new tokens, at [\d.]+ tokens a second\.", text.splitlines()[-1])

    (model.parent / "genai_config.json").write_text(json.dumps({"model": {"eos_token_id": made[3]}}))
    assert tokens_in(generate(model, "w3 w4")[1])[2:] == made[: made.index(made[3])]


@pytest.mark.parametrize("name", ["owner/repo", "hf://owner/repo", "hf://owner/repo/tokenizer.json"])
def test_a_tokenizer_from_the_hub(generate, model, tokenizer, monkeypatch, name):
    files = {hub.HubName("owner/repo", None, "tokenizer.json"): tokenizer.rename(tokenizer.with_name("fetched"))}
    monkeypatch.setattr(hub, "download", files.__getitem__)
    assert generate(model, "w1", "--tokenizer", name, "--max-new-tokens", 1)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["w1", "--temperature", "-1"], "temperature"),
        (["w1", "--max-new-tokens", "0"], "--max-new-tokens"),
        (["w1", "--tokenizer", "missing.json"], "cannot read the tokenizer missing.json"),
    ],
)
@pytest.mark.usefixtures("tokenizer")
def test_bad_usage(generate, model, arguments, message):
    status, _, error = generate(model, *arguments)
    assert status == 2
    assert message in error


def test_without_a_tokenizer(generate, model):
    status, _, error = generate(model, "w1")
    assert status == 2
    assert "--tokenizer" in error
