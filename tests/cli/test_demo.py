import json
from pathlib import Path

import pytest

from webnn_native.cli import demo

from ..helpers import save_sentence_encoder


@pytest.fixture
def ranked(command, monkeypatch):
    pytest.importorskip("tokenizers")
    words = {"type": "WordLevel", "vocab": {"tax": 0, "cat": 1, "dog": 2}, "unk_token": "tax"}
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    Path("tokenizer.json").write_text(json.dumps(content))
    save_sentence_encoder("model.onnx")
    monkeypatch.setattr(demo, "download", lambda name: Path(Path(name.file).name))
    return lambda options: command(f"demo cat dog cat --device cpu {options}")


def test_it_ranks_and_then_optimizes(ranked):
    status, printed = ranked("")
    assert status == 0 and printed.index("1.000") < printed.index("dog") < printed.index("times as fast")
    assert "Its ranking is the same" in printed and "skip_padding=True" in printed


@pytest.mark.parametrize("options", ["--precision exact", "--backend reference"])
def test_it_keeps_to_what_the_user_named(ranked, options):
    status, printed = ranked(options)
    assert status == 0 and "1.000" in printed and "optimize" not in printed
