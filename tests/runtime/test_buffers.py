import os

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.runtime.buffer import Buffer
from webnn_native.runtime.executable import HostExecutable
from webnn_native.runtime.plan import Invocation, Plan

from ..helpers import assert_same, floats, in_new_process, needs, noise, require_installed, save_small_model


class Doubling(HostExecutable):
    """Writes into whatever memory it is allowed to, as a runtime does."""

    def run(self, inputs):
        return {"y": inputs["x"] * 2}

    def dispatch(self, inputs, outputs):
        result = inputs["x"].on_host() * 2
        if (buffer := self.writable(inputs, outputs).get("y")) and not buffer.is_blank:
            buffer.write(result)
        else:
            outputs["y"].hold(result)


def test_a_plan_overwrites_a_donated_input_only_after_its_last_use():
    steps = [Invocation(Doubling(), {"x": "b"}, {"y": "twice b"}), Invocation(Doubling(), {"x": "a"}, {"y": "twice a"})]
    plan = Plan({"a": "a", "b": "b"}, steps, {"p": "twice b", "q": "twice a", "old": "a", "again": "twice b"}, {})
    a, b, old, again = Buffer(floats([1])), Buffer(floats([10])), Buffer(), Buffer()
    plan.dispatch({"a": a, "b": b}, {"p": a, "q": b, "old": old, "again": again})
    assert [buffer.read().item() for buffer in (a, b, old, again)] == [20, 2, 1, 20]
    assert not np.shares_memory(a.on_host(), again.on_host())


def test_a_result_that_is_a_strided_view_is_made_contiguous():
    class Transposing(HostExecutable):
        def run(self, inputs):
            return {"y": inputs["x"].copy().T}

    Transposing().dispatch({"x": Buffer(noise(2, 3))}, {"y": (result := Buffer())})
    assert result.on_host().flags.c_contiguous
    assert_same(result.read(), noise(2, 3).T)


def test_donation_is_right_for_an_operator_that_cannot_work_in_place(context):
    builder, x = webnn.MLGraphBuilder(context), noise(40, 40)
    operand = builder.input("x", x.shape)
    graph = builder.build({"y": builder.transpose(operand), "z": operand + 1})
    state, other = Buffer(x.copy()), Buffer(np.zeros_like(x))
    for expected in (x, x.T):
        graph._live().dispatch({"x": state}, {"y": state, "z": other})
        assert_same(state.read(), expected.T)
        assert_same(other.read(), expected + 1)


def test_onnx_runtime_binds_a_tensor_once_and_sees_later_writes(monkeypatch):
    context, bound = needs("onnxruntime"), []
    binding = pytest.importorskip("onnxruntime").IOBinding
    real = binding.bind_input
    monkeypatch.setattr(binding, "bind_input", lambda *arguments: bound.append(real(*arguments)))
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({"y": builder.neg(builder.input("x", [2]))})
    x, other, y = (context.create_tensor([2], "float32", readable=True, writable=True) for _ in range(3))
    for number, tensor in enumerate((x, x, x, other)):
        context.write_tensor(tensor, [number, 1])
        context.dispatch(graph, {"x": tensor}, {"y": y})
        assert_same(context.read_tensor(y), [-number, -1])
    assert len(bound) == 2


FORKING = """
    import os, signal, sys, time, numpy as np, webnn_native as webnn
    context = webnn.create_context(backend=sys.argv[2], device=sys.argv[3], threads=2)
    model, feed = webnn.load_onnx(sys.argv[1], context), {"x": np.ones((900, 4), np.float32)}
    expected = model.run(feed)["y"]
    time.sleep(0.2)  # Until the runtime's threads sleep.
    for runs in (False, True):
        if not os.fork():
            signal.alarm(60)
            try:
                print(runs and np.array_equal(model.run(feed)["y"], expected))
            except webnn.OperationError as error:
                print(error)
            sys.exit(0)
        assert os.wait()[1] == 0
    assert np.array_equal(model.run(feed)["y"], expected)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_can_exit_and_can_run_onnx_runtime(tmp_path):
    require_installed("onnxruntime")
    save_small_model(tmp_path / "model.onnx")
    assert in_new_process(FORKING, tmp_path / "model.onnx", "onnxruntime", "cpu").split() == ["False", "True"]
