"""A replay of a captured graph never answers with an earlier run's data."""

import concurrent.futures

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends.onnxruntime import capturable, replays

from .graphs import noise

_RUNS = replays.RUNS_BEFORE_CAPTURE + 3
_ENDINGS = {
    "arithmetic": lambda b, y, x: y,
    "reshape": lambda b, y, x: b.reshape(y, [y.shape[0], 2, 2]),
    "scatter": lambda b, y, x: y + b.scatter_nd(x, b.constant(np.array([[0, 1]], np.int32)), b.constant(noise(1))),
    "sizes": lambda b, y, x: y + b.expand(b.reduce_sum(x), y.shape),
}


def _graph(context, ending="arithmetic"):
    b = webnn.MLGraphBuilder(context)
    x = y = b.input("x", ["rows", 4])
    for seed in range(4):
        y = b.tanh(y @ b.constant(noise(4, 4, seed=seed))) + x
    return b.build({"y": _ENDINGS[ending](b, y, x)})


def _checker(context, ending="arithmetic"):
    reference = webnn.create_context(backend="reference")
    graph, exact = _graph(context, ending), _graph(reference, ending)

    def check(x, y=None):
        y = context.compute(graph, {"x": x})["y"] if y is None else y
        np.testing.assert_allclose(y, reference.compute(exact, {"x": x})["y"], atol=1e-3)
        return y

    return graph, check


@pytest.mark.parametrize("ending", _ENDINGS)
def test_new_data_after_many_runs_on_the_same(webgpu, calls, ending):
    _, check = _checker(webgpu(), ending)
    x = noise(3, 4)
    kept = [check(x) for _ in range(_RUNS)]
    calls.clear()
    for seed in range(1, 4):
        x[...] = noise(3, 4, seed=seed)
        check(x)
    assert calls == ({} if ending == "scatter" else {"upload": 3, "run_again": 3, "download": 3})
    check(noise(3, 4), kept[-1])


def test_a_command_that_is_not_recorded_is_found_out(webgpu, calls, monkeypatch):
    monkeypatch.setattr(capturable, "_COPYING", ())
    _, check = _checker(webgpu(), "scatter")
    for _ in range(_RUNS):
        check(np.zeros((3, 4), np.float32))
    assert calls.pop("run_again") == 2
    check(noise(3, 4))
    assert "run_again" not in calls


def test_more_shapes_than_are_kept_take_turns_between_threads(webgpu, calls):
    _, check = _checker(webgpu(), "sizes")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(check, (noise(1 + seed % 6, 4, seed=seed) for seed in range(60))))
    assert calls["run_again"] > 16


def test_tensors_are_replayed_only_as_they_were_recorded(webgpu, calls):
    context = webgpu()
    graph, check = _checker(context)
    for round in range(2):  # The second tensors may well get the memory of the first.
        tensors = [context.create_tensor([3, 4], "float32", readable=True, writable=True) for _ in range(3)]
        pairs = [(0, 1)] * _RUNS + [(1, 0), (0, 2), (2, 1), (0, 1)]
        for seed, (source, target) in enumerate(pairs):
            context.write_tensor(tensors[source], x := noise(3, 4, seed=seed + 100 * round))
            context.dispatch(graph, {"x": tensors[source]}, {"y": tensors[target]})
            check(x, context.read_tensor(tensors[target]))
        assert calls.pop("run_again") >= 2
        for tensor in tensors:
            tensor.destroy()


@pytest.mark.parametrize("wanted", [False, True])
def test_the_providers_own_option_only_turns_it_on_or_off(webgpu, calls, wanted):
    _, check = _checker(webgpu(backend_options={"provider_options": {"enableGraphCapture": wanted}}))
    for seed in range(_RUNS):
        check(noise(3, 4, seed=seed))
    assert ("run_again" in calls) == wanted
