import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.backends.onnxruntime import providers

from ...helpers import save_model
from .conftest import needs_gpu
from .graphs import noise


@pytest.fixture
def provider():
    with webnn.create_context(backend=needs_gpu("onnxruntime"), device="gpu", fallback=False) as context:
        yield context


def _graph(context):
    """It needs sizes as a shape, as a bound of a slice, and as data."""
    b = webnn.MLGraphBuilder(context)
    x, picks = b.input("x", ["batch", "length", 3]), b.input("picks", [3], "int32")
    batch, length, _ = x.shape
    rows = b.reshape(b.transpose(x, permutation=[1, 0, 2]), [length, batch, 3, 1])
    return b.build(
        {"rows": b.slice(rows, [1, 0, 0, 0], [length - 1, batch, 3, 1]), "picked": b.gather(x, picks, axis=1)}
    )


def test_one_session_serves_every_shape_with_nothing_left_to_the_cpu(provider, monkeypatch):
    sessions, real = [], providers.Session
    monkeypatch.setattr(providers, "Session", lambda *arguments: sessions.append(arguments[0]) or real(*arguments))
    reference = webnn.create_context(backend="reference")
    graph, exact = _graph(provider), _graph(reference)
    for shape in (1, 2, 3), (3, 7, 3), (5, 3, 3):
        feeds = {"x": noise(*shape), "picks": np.array([-99, 1, 99], np.int32)}
        np.testing.assert_equal(provider.compute(graph, feeds), reference.compute(exact, feeds))
    (prepared,) = sessions
    assert prepared.options.get_session_config_entry("session.disable_cpu_ep_fallback") == "1"
    assert {record.device for record in graph.placement} - {None} == {"gpu"}


def test_tensors_of_any_shape_are_dispatched_in_that_session(provider):
    b = webnn.MLGraphBuilder(provider)
    x = b.input("x", ["rows", "columns"])
    graph = b.build({"y": b.expand(b.reshape(x, [*x.shape, 1]), [*x.shape, 3])})
    for shape in (1, 3), (5, 7):
        given = provider.create_tensor(shape, "float32", writable=True)
        result = provider.create_tensor([*shape, 3], "float32", readable=True)
        provider.write_tensor(given, noise(*shape))
        provider.dispatch(graph, {"x": given}, {"y": result})
        np.testing.assert_array_equal(provider.read_tensor(result), np.stack([noise(*shape)] * 3, -1))


def test_auto_takes_a_named_batch_to_the_gpu(gpu_backend, tmp_path):
    context = webnn.create_context()
    if context._candidates.first.name != gpu_backend or not context._candidates.first.is_software:
        pytest.skip("auto takes another backend, or may find a real GPU slower than the CPU for so small a model")
    weights = noise(5, 7)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    path = save_model(tmp_path / "model.onnx", nodes, {"x": ["batch", 5]}, {"y": ["batch", 7]}, {"w": weights})
    model = webnn.load_onnx(path, context)
    for _ in range(20):
        np.testing.assert_allclose(model.run({"x": noise(3, 5)})["y"], noise(3, 5) @ weights, atol=1e-5)
    assert [record.device for record in model.placement] == ["gpu"]
