"""Dynamic dimensions on "auto" with an accelerator, for which a real CPU runtime stands in."""

import threading

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.autotune import takeover
from webnn_native.autotune.candidates import Candidates
from webnn_native.autotune.timing import Ranking
from webnn_native.backends.base import Settings
from webnn_native.backends.onnxruntime.backend import OnnxRuntimeBackend

from ..helpers import in_new_process, needs, noise, save_small_model


class Accelerator(OnnxRuntimeBackend):
    def __init__(self, device="npu", takes_names=False):
        super().__init__("cpu", Settings(threads=1, precision="exact"))
        self.device, self.takes_dynamic_dimensions = device, takes_names
        self.built, self.may_finish = [], threading.Event()
        self.may_finish.set()

    def compile(self, graph):
        self.may_finish.wait(60)
        self.built.append(next(iter(graph.inputs.values())).shape)
        return super().compile(graph)


@pytest.fixture
def load(tmp_path):
    weights = save_small_model(tmp_path / "m.onnx")

    def on(accelerator):
        context = needs("onnxruntime")
        context._candidates = Candidates("auto", [[accelerator], context._candidates.chains[0]], False, None)
        model = webnn.load_onnx(tmp_path / "m.onnx", context)

        def device_for(batch):
            found = model.run({"x": noise(batch, 4)})["y"]
            np.testing.assert_allclose(found, np.maximum(noise(batch, 4) @ weights, 0), atol=1e-5)
            return model.placement[0].device

        return model, device_for

    return on


def builds_end():
    for thread in threading.enumerate():
        if thread.name == "webnn-compile":
            thread.join(60)


def test_a_shape_that_comes_again_moves_without_a_wait(load):
    model, device_for = load(accelerator := Accelerator())
    accelerator.may_finish.clear()
    assert [device_for(2) for _ in range(4)] == ["cpu"] * 4 and "once it comes again" in model.placement[0].reason
    accelerator.may_finish.set()
    builds_end()
    assert device_for(2) == "npu" and "built for this shape" in model.placement[0].reason
    assert (device_for(3), device_for(2), accelerator.built) == ("cpu", "npu", [(2, 4)])


def test_shapes_that_never_repeat_cause_no_build(load):
    _, device_for = load(accelerator := Accelerator())
    assert {device_for(batch) for batch in range(1, 30)} == {"cpu"}
    builds_end()
    assert accelerator.built == []


def test_warmup_builds_ahead_of_time(load):
    model, device_for = load(Accelerator())
    model.warmup({"x": noise(5, 4)})
    assert device_for(5) == "npu"


def test_one_that_fails_leaves_the_general_build_serving(load):
    def fail(graph):
        raise webnn.OperationError("out of order")

    model, device_for = load(accelerator := Accelerator())
    accelerator.compile = fail
    with pytest.warns(webnn.FallbackWarning, match="out of order"):
        model.warmup({"x": noise(5, 4)})
    assert device_for(5) == "cpu" and "out of order" in model.placement[0].reason


def test_a_bug_in_a_background_build_surfaces(load):
    _, device_for = load(accelerator := Accelerator())
    accelerator.compile = lambda graph: len(1)
    with pytest.raises(TypeError, match="has no len"):
        for _ in range(3):
            device_for(2)
            builds_end()


@pytest.mark.parametrize("takes_names", [False, True])
@pytest.mark.parametrize(
    ("slowdown", "is_software", "device"),
    [(0.9, False, "gpu"), (1.1, False, "cpu"), (3, False, "cpu"), (3, True, "gpu")],
)
def test_a_gpu_is_kept_unless_it_is_slower(load, monkeypatch, takes_names, slowdown, is_software, device):
    def rank(runs, default, most_seconds):
        on_gpu = default if takes_names else "onnxruntime on the GPU"
        return Ranking(default, {name: slowdown if name == on_gpu else 1 for name in runs}, True)

    monkeypatch.setattr(takeover, "rank", rank)
    accelerator = Accelerator("gpu", takes_names)
    accelerator.is_software = is_software
    model, device_for = load(accelerator)
    model.warmup({"x": noise(1, 4)})
    assert device_for(1) == device


def _chain_of_adds(context):
    b = webnn.MLGraphBuilder(context)
    y = b.input("x", ["rows", 4])
    for number in range(5):
        y = b.relu(y + number)
    return b.build({"y": y})


@pytest.mark.parametrize(
    ("seconds", "winner"),
    [((3, 2, 1), "rival"), ((2, 3, 1), "rival"), ((3, 1, 2), "first"), ((1, 3, 2), "onnxruntime")],
)
def test_the_fastest_of_the_cpu_and_two_ways_to_the_gpu_ends_up_serving(monkeypatch, seconds, winner):
    first, rival, context = Accelerator("gpu", takes_names=True), Accelerator("gpu"), needs("onnxruntime")
    first.name, rival.name = "first", "rival"
    times = dict(zip(("onnxruntime", "first", "rival"), seconds))
    serving = ["first"]

    def rank(runs, default, most_seconds):
        found = {name: times[name.partition(" ")[0] or serving[0]] for name in runs}
        serving[0] = min(found, key=found.get).partition(" ")[0] or serving[0]
        return Ranking(default, found, True)

    monkeypatch.setattr(takeover, "rank", rank)
    context._candidates = Candidates("auto", [[first], context._candidates.chains[0]], False, None, rivals=[[rival]])
    graph, x = _chain_of_adds(context), np.abs(noise(2, 4))
    for _ in range(8):
        np.testing.assert_allclose(context.compute(graph, {"x": x})["y"], x + 10, rtol=1e-6)
        builds_end()
    assert {record.backend for record in graph.placement} - {None} == {winner}
    assert rival.built == [(2, 4)]


def test_a_process_exits_during_a_background_build():
    code = """
        import threading
        from webnn_native.autotune.background import in_background
        future = in_background(threading.Event().wait)
        print("done")
    """
    assert in_new_process(code) == "done\n"
