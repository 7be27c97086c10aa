"""`precision="float16"` on the providers that compute in the types they are given."""

import numpy as np
import pytest

import webnn_native as webnn

from ...helpers import save_small_model
from .graphs import built, noise, small_network


def _types(graph):
    return {record.op: record.data_type for record in graph.placement if record.backend}


@pytest.fixture
def half(webgpu):
    context = webgpu(precision="float16")
    if not context._candidates.first.target.halved:
        pytest.skip("this GPU has no float16")
    return context


def test_the_arithmetic_is_in_float16_and_only_when_asked(half, webgpu):
    x, results = noise(1, 3, 8, 8), {}
    for name, context in {"float16": half, "float32": webgpu()}.items():
        graph = built(context, small_network, x=x)
        results[name] = context.compute(graph, {"x": x})["y"]
        assert set(_types(graph).values()) == {name} and results[name].dtype == np.float32
    np.testing.assert_array_equal(results["float16"], results["float16"].astype(np.float16))
    np.testing.assert_allclose(results["float16"], results["float32"], atol=0.05)


@pytest.mark.parametrize("op", ["reduce_sum", "reduce_sum_square", "reduce_mean", "layer_normalization", "softmax"])
def test_sums_do_not_overflow(half, op):
    def write(b, x):
        return getattr(b, op)(x @ b.constant(noise(4, 4096) * 20 + 50), *[1] * (op == "softmax"))

    x, reference = np.array([[1, 2, 1, 0]], np.float32), webnn.create_context(backend="reference")
    graph = built(half, write, x=x)
    result, expected = (
        half.compute(graph, {"x": x})["y"],
        reference.compute(built(reference, write, x=x), {"x": x})["y"],
    )
    np.testing.assert_allclose(result, expected, atol=0.02 * np.abs(expected).max())
    assert op == "softmax" or _types(graph)["matmul"] == "float16"


@pytest.mark.parametrize("first_runs", [0, 3])
def test_a_matmul_that_overflows_goes_over_to_float32(half, first_runs):
    x, weights = noise(8, 64), noise(64, 8, seed=1)
    graph = built(half, lambda b, x: x @ b.constant(weights) / 1000, x=x)
    for _ in range(first_runs):
        half.compute(graph, {"x": x})
    assert _types(graph)["matmul"] == "float16"
    np.testing.assert_allclose(half.compute(graph, {"x": x * 1e4})["y"], x @ weights * 10, atol=1e-3)
    assert _types(graph)["matmul"] == "float32" and "not in float16" in graph.placement[0].reason


def test_a_sum_that_stops_growing_is_caught(half):
    x = np.ones((64, 1 << 14), np.float32)
    graph = built(half, lambda b, x: x @ b.constant(np.ones((1 << 14, 4), np.float32)), x=x)
    np.testing.assert_array_equal(half.compute(graph, {"x": x})["y"], np.full((64, 4), 1 << 14))


def test_a_mask_beyond_float16_stays_finite(half):
    x, mask = noise(2, 8), np.array([0, 0, -3e38, 0], np.float32)
    graph = built(half, lambda b, x, mask: x @ b.constant(noise(8, 4)) + mask, x=x, mask=mask)
    assert (half.compute(graph, {"x": x, "mask": mask})["y"][:, 2] == mask[2]).all()
    assert _types(graph) == {"matmul": "float16", "add": "float32"}


def test_optimize_searches_it(half, webgpu, tmp_path):
    save_small_model(tmp_path / "m.onnx")
    model, examples = webnn.load(tmp_path / "m.onnx", webgpu()), [{"x": noise(3, 4, seed=seed)} for seed in range(4)]
    fast = webnn.optimize(model, examples, max_error=0.01, precisions=["float16"], backends=["onnxruntime"])
    fast.run(examples[0])
    assert 0 < fast.optimization.error < 0.01 and "float16" in _types(fast).values()
