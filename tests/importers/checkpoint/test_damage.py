"""A damaged checkpoint loads and runs, or gives one of our errors."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import webnn_native as webnn

from .files import CONFIG, IDS, last_logits, write_folder, write_gguf

NUMBERS = st.sampled_from([0, -1, 1, 3, 2**31, 10**30, 10**400, 0.5, 1e-40, float("nan"), float("inf")])
NAMES = st.sampled_from([
    "rope_type", "type", "factor", "short_factor", "long_factor", "yarn", "longrope", "llama3", "dynamic", "rope_theta",
    "low_freq_factor", "high_freq_factor", "original_max_position_embeddings", "sliding_attention", "gemma3",
    "gemma3_text", "phi3", "qwen3", "gpt2", "smollm3",
])  # fmt: skip
VALUES = st.recursive(
    NUMBERS | NAMES | st.booleans() | st.none(),
    lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner),
    max_leaves=5,
)
SETTINGS = st.sampled_from([*CONFIG, "rope_scaling", "rope_parameters", "layer_types", "head_dim", "sliding_window"])


def load_and_run(path):
    with contextlib.suppress(webnn.OperationError, webnn.NotSupportedError):
        assert last_logits(webnn.load(path, webnn.create_context(backend="reference")), IDS[:2]).ndim == 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("checkpoint"), shards=2)
    return write_gguf(folder / "model.gguf", "Q4_0").parent


@contextlib.contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


@given(changes=st.dictionaries(SETTINGS, VALUES, min_size=1, max_size=2))
def test_settings(folder, changes):
    with holding(folder / "config.json", json.dumps(CONFIG | changes).encode()):
        load_and_run(folder)


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors.index.json", "part-0.safetensors"])
@given(
    changes=st.dictionaries(st.integers(0, 1500), st.sampled_from(b'\0\1\2\x09\x7f\xff"09-{'), max_size=3),
    cut=st.none() | st.integers(0, 4000),
)
def test_headers(folder, name, changes, cut):
    content = bytearray((folder / name).read_bytes())
    for place, byte in changes.items():
        content[place % len(content)] = byte
    with holding(folder / name, content[:cut]):
        load_and_run(folder / name if name.endswith(".gguf") else folder)
