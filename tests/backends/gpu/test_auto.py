"""What "auto" ends up with on a GPU. The runtimes are real, and their times are made up."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.autotune import takeover
from webnn_native.autotune.timing import Ranking
from webnn_native.backends.onnxruntime import backend

from .conftest import needs_gpu
from .graphs import built, noise

_X = noise(2, 8)


@pytest.fixture
def fastest(monkeypatch):
    """Takes the name of the backend that is to win, and makes a software GPU pass for a real one."""
    needs_gpu("onnxruntime"), needs_gpu("tflite")
    monkeypatch.setattr(backend, "only_software_gpu", lambda: False)

    def let_win(winner):
        def rank(runs, default, most_seconds):
            return Ranking(default, {name: 1 if name == winner else 3 if name else 2 for name in runs}, True)

        monkeypatch.setattr(takeover, "rank", rank)

    return let_win


def _warm_model(path, activation="tanh", **options):
    def layers(b, x):
        for seed in range(5):
            x = getattr(b, activation)(x @ b.constant(noise(8, 8, seed=seed) / 3))
        return x

    reference = webnn.create_context(backend="reference")
    (graph := built(reference, layers, x=_X)).export(path / "m.onnx")
    model = webnn.load(path / "m.onnx", webnn.create_context(**options))
    model.warmup({"x": _X})
    np.testing.assert_allclose(model.run({"x": _X})["y"], reference.compute(graph, {"x": _X})["y"], atol=0.01)
    return model


@pytest.mark.parametrize(
    ("winner", "device", "place"),
    [
        ("tflite on the GPU", None, ("tflite", "gpu")),
        ("tflite on the GPU", "gpu", ("tflite", "gpu")),
        ("onnxruntime on the CPU", None, ("onnxruntime", "cpu")),
        ("onnxruntime on the CPU", "gpu", ("onnxruntime", "gpu")),
    ],
)
def test_a_model_moves_to_the_fastest(fastest, tmp_path, winner, device, place):
    fastest(winner)
    assert {(r.backend, r.device) for r in _warm_model(tmp_path, device=device).placement} == {place}


def test_the_placement_still_follows_a_move_to_float32(fastest, tmp_path):
    fastest(None)
    model = _warm_model(tmp_path, "neg", precision="float16")
    assert np.isfinite(model.run({"x": _X * 1e6})["y"]).all()
    assert {(record.device, record.data_type) for record in model.placement} == {("gpu", "float32")}
