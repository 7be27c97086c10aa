"""A small decoder on the backends that need numbers for dimensions."""

import pytest

import webnn_native as webnn

from ..backends.coreml.conftest import core_ml, coremltools, mac  # noqa: F401
from ..backends.gpu.conftest import gpu, gpu_backend  # noqa: F401
from ..importers.onnx.models import floats
from . import models
from .models import engine_of

each_form = pytest.mark.parametrize("make", [models.written_out, models.from_genai, models.with_encoder])


def assert_greedy_up_to_ties(path, ids, tokens, inputs):
    """float16 cannot tell apart two logits that are within a few of its steps."""
    rows = models.baseline_logits(path, ids + tokens[:-1], inputs)[len(ids) - 1 :]
    assert all(row.max() - row[token] <= 2**-8 * abs(row).max() for row, token in zip(rows, tokens, strict=True))


def generated(context, path, in_float16=False):
    inputs = {"encoder_hidden_states": floats(1, 7, 64)} if "encoder" in path.read_text("latin-1") else None
    model = webnn.load(models.in_float16(path) if in_float16 else path, context)
    decoder, ids = webnn.Decoder(model, max_length=100), models.prompt(9)
    check = assert_greedy_up_to_ties if in_float16 else models.assert_greedy
    check(path, ids, list(decoder.generate(ids, max_new_tokens=12, inputs=inputs)), inputs)
    decoder.reset(4)
    check(path, ids[:4], list(decoder.generate([], max_new_tokens=3)), inputs)
    assert len(engine_of(decoder).step.compiled._by_shape._entries) <= 2
    return decoder


@each_form
def test_on_a_gpu_the_cache_stays_there(gpu, gpu_backend, tmp_path, make):  # noqa: F811
    # Wine cannot compile DirectML's float32 arithmetic on a multiple of 4 elements.
    decoder = generated(gpu, make(tmp_path), in_float16=gpu_backend == "directml")
    assert {record.device for record in decoder.placement} == {"gpu", None}
    cache = engine_of(decoder)._cache.buffers(range(1))
    assert all(buffer.device is not None and buffer.host_memory() is None for buffer in cache.values())


@pytest.mark.usefixtures("core_ml")
def test_on_core_ml(tmp_path):
    context = webnn.create_context(backend="coreml", device="cpu", fallback=False)
    decoder = generated(context, models.from_genai(tmp_path))
    assert {record.backend for record in decoder.placement} == {"coreml", None}
