"""What "auto" and "fastest" decide."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.autotune import select
from webnn_native.autotune.timing import Ranking
from webnn_native.backends.onnxruntime.backend import OnnxRuntimeBackend
from webnn_native.formats.onnx import lowerings

from ..helpers import assert_same, build, needs, noise

ORT, TFLITE = "onnxruntime on the CPU", "tflite on the CPU"


@pytest.fixture(autouse=True)
def two_runtimes():
    needs("onnxruntime"), needs("tflite")


@pytest.fixture
def clock(monkeypatch):
    """Sets the time that each candidate takes, and counts the rankings."""
    seconds, rankings = {}, []

    def rank(runs, default, drop, handicaps, threads):
        rankings.append(handicaps)
        times = dict(sorted(((name, seconds.get(name, 9.0)) for name in runs), key=lambda item: item[1]))
        return Ranking(next(iter(times)), times, seconds.get("certain", True))

    monkeypatch.setattr(select, "rank", rank)
    return seconds, rankings


def relu_on(context):
    graph, feeds = build(context, lambda b, x: b.relu(x), noise(64))
    assert_same(context.compute(graph, feeds)["y"], np.maximum(noise(64), 0))
    return graph.placement[0]


def test_the_placement_shows_real_times():
    record = relu_on(needs("fastest"))
    assert f"fastest: {record.backend} on the CPU" in record.reason and record.reason.count(" ms") >= 2


@pytest.mark.parametrize(("winner", "name"), [(ORT, "onnxruntime"), (TFLITE, "tflite")])
def test_the_faster_one_wins_and_is_remembered(clock, tmp_path, winner, name):
    seconds, rankings = clock
    seconds[winner] = 0.002
    first, second = (relu_on(needs("fastest", cache_dir=tmp_path)) for _ in range(2))
    assert (first.backend, second.backend, len(rankings)) == (name, name, 1)
    assert f"{winner} 2 ms" in second.reason and "remembered" in second.reason
    relu_on(needs("fastest", cache_dir=tmp_path, threads=1))
    assert len(rankings) == 2


def test_one_that_disagrees_cannot_win(clock, monkeypatch):
    from webnn_native.formats.tflite import lowerings

    clock[0][TFLITE] = 0.001
    monkeypatch.setitem(lowerings._LOWERINGS, "relu", lowerings._LOWERINGS["abs"])
    record = relu_on(needs("fastest"))
    assert record.backend != "tflite" and f"{TFLITE} gave another answer" in record.reason


def test_one_that_fails_is_left_out(monkeypatch):
    monkeypatch.setitem(lowerings.LOWERINGS, "relu", lambda e, input: e.op("NoSuchOperator", input))
    assert f"{ORT} could not run it" in relu_on(needs("fastest")).reason


def test_auto_takes_the_next_when_one_fails_to_compile(monkeypatch):
    def fail(self, graph):
        raise webnn.OperationError("out of order")

    monkeypatch.setattr(OnnxRuntimeBackend, "compile", fail)
    with pytest.warns(webnn.FallbackWarning, match="out of order"):
        assert relu_on(needs("auto")).backend == "tflite"
    with pytest.raises(webnn.OperationError, match="out of order"):
        relu_on(needs("onnxruntime"))


def test_a_doubtful_choice_is_not_remembered(clock, tmp_path):
    clock[0]["certain"] = False
    assert all("remembered" not in relu_on(needs("fastest", cache_dir=tmp_path)).reason for _ in range(2))
    assert len(clock[1]) == 2


def test_dynamic_dimensions_are_autotuned_at_the_first_run_with_the_cost_of_new_shapes(clock):
    seconds, rankings = clock
    seconds[TFLITE], context = 0.001, needs("fastest")
    builder = webnn.MLGraphBuilder(context)
    graph = builder.build({"y": builder.relu(builder.input("x", ["n"]))})
    assert context.compute(graph, {"x": noise(0)})["y"].shape == (0,) and not rankings
    for length in (64, 3, 64):
        assert_same(context.compute(graph, {"x": noise(length)})["y"], np.maximum(noise(length), 0))
        assert graph.placement[0].backend == "tflite"
    assert len(rankings) == 1 and rankings[0][TFLITE] > 0


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_lower_precision_is_not_taken_for_a_wrong_answer(clock, precision):
    graph, _ = build(needs("fastest", precision=precision), lambda b, x: x @ noise(64, 64), noise(4, 64))
    assert "another answer" not in graph.placement[0].reason
