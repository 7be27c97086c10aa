"""A language model's step on the GPU providers: its kernels, its copies and its answers."""

import collections

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native.autotune import select
from webnn_native.autotune.timing import Ranking
from webnn_native.backends.onnxruntime import backend, providers

from ...importers.checkpoint import files
from .conftest import needs_gpu

_PROMPT = (files.IDS * 2)[:40]  # Long enough for the attention that works in tiles.


@pytest.fixture
def checkpoint(tmp_path):
    return files.write_folder(tmp_path / "model")


@pytest.fixture
def operators(monkeypatch):
    """Those of each session with attention in it, before the runtime fuses any."""
    sessions, real = [], providers.Session

    def start(prepared, *rest):
        if "GroupQueryAttention" in (ops := [n.op_type for n in onnx.load_from_string(prepared.model).graph.node]):
            sessions.append(ops)
        return real(prepared, *rest)

    monkeypatch.setattr(providers, "Session", start)
    return sessions


def _layer(ops):
    first, second = (index for index, op in enumerate(ops) if op == "GroupQueryAttention")
    return collections.Counter(op for op in ops[first:second] if op != "Reshape")


def _logits(decoder, prompt=_PROMPT, tokens=files.IDS[:8]):
    decoder.reset()
    return np.array([decoder.feed(ids).copy() for ids in (prompt, *([token] for token in tokens))])


def _decoder(path, context=None, max_length=200):
    return webnn.Decoder(webnn.load(path, context or webnn.create_context(backend="reference")), max_length=max_length)


@pytest.mark.parametrize(("precision", "error"), [("exact", 1e-5), ("float16", 0.02)])
def test_a_token_is_one_replay_of_fused_kernels(webgpu, checkpoint, operators, calls, precision, error):
    decoder, exact = _decoder(checkpoint, webgpu(precision=precision)), _decoder(checkpoint)
    for prompt in _PROMPT, _PROMPT[3:7]:
        expected = _logits(exact, prompt)
        np.testing.assert_allclose(_logits(decoder, prompt), expected, atol=error * np.abs(expected).max())
    calls.clear()
    decoder.feed([1])
    assert calls == {"upload": 2, "run_again": 1, "download": 1}  # The id and its position go in.
    layer = _layer(operators[0])
    assert (
        layer.total() <= 16
        and layer.total() - layer["Cast"] == 13
        and (layer["MatMul"], layer["SimplifiedLayerNormalization"]) == (5, 2)
    )
    types = {r.data_type for r in decoder.placement if r.op == "matmul" and "down_proj" not in r.label}
    assert types == {precision.replace("exact", "float32")}


def test_replays_follow_a_cache_that_grows_and_is_cut_back(webgpu, checkpoint):
    results = []
    for decoder in _decoder(checkpoint, webgpu(), 600), _decoder(checkpoint, None, 600):
        grown = _logits(decoder, (files.IDS * 9)[:247], files.IDS[:16])
        decoder.reset(258)
        results.append([*grown, decoder.feed([5]).copy(), decoder.feed([6, 7]).copy(), decoder.feed([8])])
    np.testing.assert_allclose(*results, atol=2e-4)


@pytest.mark.parametrize(
    ("precision", "kind"), [("int8", "F32"), ("int4", "F32"), ("exact", "Q4_0"), ("exact", "Q8_0")]
)
def test_integer_weights_stay_packed(webgpu, tmp_path, operators, precision, kind):
    path = files.write_gguf(tmp_path / "m.gguf", kind)
    found = _logits(_decoder(path, webgpu(precision=precision)), _PROMPT[:5], [1])
    expected = _logits(_decoder(path, webnn.create_context(backend="reference", precision=precision)), _PROMPT[:5], [1])
    assert np.linalg.norm(found - expected) < (1e-4 if precision == "exact" else 0.05) * np.linalg.norm(expected)
    assert (_layer(operators[0])["MatMulNBits"], operators[0].count("MatMul")) == (5, 0)


@pytest.mark.parametrize("length", [12, 40])
def test_the_whole_model_on_a_padded_batch(webgpu, checkpoint, length):
    ids = np.reshape((files.IDS * 3)[: 2 * length], (2, length))
    context = webgpu()
    model, exact = (webnn.load(checkpoint, c) for c in (context, webnn.create_context(backend="reference")))
    inputs = files.inputs_for(model, ids)
    inputs["attention_mask"][0, :5] = inputs["attention_mask"][1, -3:] = 0
    for found in model.run(inputs), context.compute(model.build(inputs=inputs), inputs):
        np.testing.assert_allclose(found["logits"], exact.run(inputs)["logits"], atol=1e-4)


def test_on_directml(directml, checkpoint, operators, calls):
    # Wine cannot compile DirectML's float32 arithmetic on a multiple of 4 elements.
    decoder = _decoder(checkpoint, webnn.create_context(backend=directml, precision="float16", fallback=False))
    expected = _logits(_decoder(checkpoint), _PROMPT[:9], [1, 2])
    np.testing.assert_allclose(_logits(decoder, _PROMPT[:9], [1, 2]), expected, atol=0.02 * np.abs(expected).max())
    calls.clear()
    decoder.feed([1])
    layer = _layer(operators[0])
    assert calls == {"upload": 2, "download": 1} and layer["RotaryEmbedding"] == 2
    assert layer.total() - layer["Cast"] - layer["Sigmoid"] <= 16  # The runtime fuses the sigmoid with its product.


@pytest.mark.parametrize("faster", ["cpu", "gpu"])
def test_auto_leaves_a_decoder_on_the_faster_device(checkpoint, monkeypatch, faster):
    needs_gpu("onnxruntime")

    def rank(runs, *_):
        seconds = {name: 1 if name.endswith(faster.upper()) else 2 for name in runs}
        return Ranking(min(seconds, key=seconds.get), seconds, True)

    monkeypatch.setattr(select, "rank", rank)
    monkeypatch.setattr(backend, "only_software_gpu", lambda: False)
    decoder = _decoder(checkpoint, webnn.create_context())
    np.testing.assert_allclose(_logits(decoder, [1, 2], [3]), _logits(_decoder(checkpoint), [1, 2], [3]), atol=1e-4)
    assert {record.device for record in decoder.placement} == {faster, None}
