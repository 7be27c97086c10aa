import json

import pytest

from .models import VOCABULARY


@pytest.fixture
def tokenizer(tmp_path):
    """A tokenizer.json in which the word for each token is w and its number."""
    pytest.importorskip("tokenizers")
    model = {"type": "WordLevel", "vocab": {f"w{token}": token for token in range(VOCABULARY)}, "unk_token": "w0"}
    content = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    return tmp_path / "tokenizer.json"
