"""Tensors stay on the GPU, which is shown by counting the copies across."""

import collections
import concurrent.futures
import gc
import os

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.runtime.buffer import Buffer, Device

from ...helpers import change_kernels, in_new_process, save_small_model
from ...runtime.test_buffers import FORKING
from .graphs import built, noise

_X = noise(3, 5)


@pytest.fixture
def copies(monkeypatch):
    counts = collections.Counter()

    def count(kind, name):
        real = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *arguments: counts.update([name]) or real(*arguments))

    for kind in Device.__subclasses__():
        count(kind, "upload")
        count(kind, "download")
    return counts


def _tensors(context, count, like=_X):
    return [context.create_tensor(like.shape, like.dtype, readable=True, writable=True) for _ in range(count)]


def test_a_chain_of_dispatches_never_crosses_to_the_host(gpu, copies):
    halve, shift = built(gpu, lambda b, x: x * 0.5, x=_X), built(gpu, lambda b, x: x + 1, x=_X)
    first, second = _tensors(gpu, 2)
    gpu.write_tensor(first, _X)
    expected = _X
    for step in range(10):
        gpu.dispatch(halve, {"x": first}, {"y": second})
        gpu.dispatch(shift, {"x": second}, {"y": first})
        expected = expected * 0.5 + 1
        if step == 0:
            assert copies.pop("upload") <= 2
    assert not copies
    np.testing.assert_allclose(gpu.read_tensor(first), expected, rtol=1e-6)
    gpu.write_tensor(first, _X)
    gpu.dispatch(halve, {"x": first}, {"y": second})
    np.testing.assert_array_equal(gpu.read_tensor(second, np.empty(15, np.float32)), _X.ravel() * 0.5)
    assert copies == {"upload": 1, "download": 2}


@pytest.mark.parametrize("shape", [(), (1, 3, 1, 5)])
def test_a_tensor_outlives_the_graph_that_wrote_it(gpu, shape):
    x = np.array(noise(*shape))
    given, result = _tensors(gpu, 2, x)
    gpu.write_tensor(given, x)
    with built(gpu, lambda b, x: x + 1, x=x) as graph:
        gpu.dispatch(graph, {"x": given}, {"y": result})
    gc.collect()
    np.testing.assert_array_equal(gpu.read_tensor(result), x + 1, strict=True)
    np.testing.assert_array_equal(gpu.read_tensor(given), x, strict=True)


def test_a_donated_buffer_stays_on_the_device(gpu, copies):
    x = noise(5, 5)
    executable = built(gpu, lambda b, x: b.transpose(x) + 1, x=x)._live()
    state = Buffer(x.copy())
    for _ in range(3):
        executable.dispatch({"x": state}, {"y": state})
    assert copies == {"upload": 1}
    np.testing.assert_allclose(state.read(), x.T + 3, atol=1e-6)


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_pieces_on_the_device_hand_on_their_buffers(gpu_backend, copies):
    context = webnn.create_context(backend=gpu_backend, device="gpu")
    change_kernels(context._candidates.first, lambda kernels: {op: s for op, s in kernels.items() if op != "floor"})

    def write(b, x):
        return b.neg(x) + b.floor(x * 3)

    graph = built(context, write, x=_X)
    assert [record.device for record in graph.placement] == ["gpu", "gpu", "cpu", "gpu"]
    np.testing.assert_array_equal(context.compute(graph, {"x": _X})["y"], np.floor(_X * 3) - _X)
    # The input and the floor go up, and the product and the result come down. The negation stays.
    assert copies == {"upload": 2, "download": 2}


def test_threads_build_and_dispatch_at_once(gpu):
    def work(number):
        graph, (first, second) = built(gpu, lambda b, x: x + number, x=_X), _tensors(gpu, 2)
        for _ in range(20):
            gpu.dispatch(graph, {"x": first}, {"y": second})
            first, second = second, first
        return gpu.read_tensor(first)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(work, range(1, 5)), 1):
            np.testing.assert_array_equal(result, np.full_like(_X, 20 * number))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_can_exit_and_is_told_why_it_cannot_run(gpu_backend, tmp_path, monkeypatch):
    # Mesa's exit handler waits for shaders that are still being saved, by a thread that the child does not have.
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    save_small_model(tmp_path / "model.onnx")
    assert "before this process was forked" in in_new_process(FORKING, tmp_path / "model.onnx", gpu_backend, "gpu")
