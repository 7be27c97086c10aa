"""An integer NPU behind an external delegate, which is `int8_delegate.c`."""

import ctypes
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn

from ..helpers import build, needs, noise, require_installed, run, save_model

X = noise(1, 4, 9, 9)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    require_installed("tflite")
    if sys.platform == "win32" or not shutil.which("cc"):
        pytest.skip("there is no C compiler for the delegate")
    path, source = tmp_path_factory.mktemp("delegate") / "libint8.so", Path(__file__).with_name("int8_delegate.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", path, "-lm"], check=True)
    return path


def on_the_npu(library, delegate_options=None, **options):
    given = {"delegate": library, "delegate_options": delegate_options or {}}
    return webnn.create_context(**{"backend": "tflite", "device": "npu", "backend_options": given} | options)


def convolutions_run(library):
    return ctypes.c_int.in_dll(ctypes.CDLL(str(library)), "convolutions_run").value


def quantized_network(b, x):
    def parameters(scale, zero_point):
        return b.constant(np.full([1] * 4, scale, np.float32)), b.constant(np.full([1] * 4, zero_point, np.int8))

    def rounded(x, *numbers):
        return b.dequantize_linear(b.quantize_linear(x, *parameters(*numbers)), *parameters(*numbers))

    def filter(*shape):
        return b.dequantize_linear(b.constant((noise(*shape) * 30).astype(np.int8)), *parameters(0.005, 0))

    hidden = b.conv2d(rounded(x, 0.03, 3), filter(8, 4, 3, 3), padding=[1, 1, 1, 1], label="first")
    dilated = b.conv2d(rounded(b.relu(hidden), 0.02, -128), filter(6, 8, 3, 3), dilations=[2, 2], label="dilated")
    return b.sin(rounded(dilated, 0.03, 0), label="float")


def devices_of(target):
    return {record.label: record.device for record in target.placement if record.label}


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
@pytest.mark.parametrize("device", ["npu", None])
def test_it_takes_the_convolutions_and_the_placement_says_so(library, device):
    context, before = on_the_npu(library, device=device), convolutions_run(library)
    graph, feeds = build(context, quantized_network, X)
    found = context.compute(graph, feeds)["y"]
    assert convolutions_run(library) - before == 2
    np.testing.assert_allclose(found, run(needs("reference"), quantized_network, X), atol=0.031)
    assert devices_of(graph) == {"first": "npu", "dilated": "npu", "float": "cpu"}
    assert {record.data_type for record in graph.placement if record.op == "conv2d"} == {"int8"}
    assert "does not take SIN" in graph.placement[-1].reason


def test_what_it_leaves_to_the_cpu_is_fallback(library):
    with pytest.warns(webnn.FallbackWarning, match="SIN"):
        run(on_the_npu(library), quantized_network, X)
    with pytest.raises(webnn.NotSupportedError, match="SIN"):
        run(on_the_npu(library, fallback=False), quantized_network, X)


def test_a_float_graph_goes_to_the_cpu(library):
    with pytest.warns(webnn.FallbackWarning, match="does not take"):
        graph, _ = build(on_the_npu(library), lambda b, x: b.conv2d(x, b.constant(noise(8, 4, 3, 3)), label="c"), X)
    assert devices_of(graph) == {"c": "cpu"}


def test_a_model_that_optimize_has_calibrated(library, tmp_path):
    nodes = [
        helper.make_node("Conv", ["x", "v"], ["h"], "first", pads=[1] * 4),
        helper.make_node("Relu", ["h"], ["r"]),
        helper.make_node("Conv", ["r", "w"], ["y"], "second"),
    ]
    weights = {"v": noise(16, 8, 3, 3), "w": noise(8, 16, 1, 1)}
    path = save_model(tmp_path / "m.onnx", nodes, {"x": [1, 8, 6, 6]}, {"y": [1, 8, 6, 6]}, weights)
    model, examples = webnn.load(path, needs("tflite")), [{"x": noise(1, 8, 6, 6, seed=seed)} for seed in range(4)]
    webnn.optimize(model, examples, precisions=["int8-static"], max_error=math.inf).save(tmp_path / "int8.onnx")
    delegated, before = (
        webnn.load(tmp_path / "int8.onnx", on_the_npu(library, fallback=False)),
        convolutions_run(library),
    )
    found, exact = (each.run(examples[0])["y"] for each in (delegated, model))
    assert convolutions_run(library) - before == 2
    assert np.linalg.norm(found - exact) < 0.05 * np.linalg.norm(exact)
    assert [record.device for record in delegated.placement if record.op == "conv2d"] == ["npu"] * 2


def test_auto_does_not_accept_zeros(library):
    context, before = on_the_npu(library, {"broken": "1"}, backend="auto"), convolutions_run(library)
    with pytest.warns(webnn.FallbackWarning):
        graph, feeds = build(context, quantized_network, X)
        found = context.compute(graph, feeds)["y"]
    assert convolutions_run(library) > before
    np.testing.assert_allclose(found, run(needs("reference"), quantized_network, X), atol=0.031)
    assert set(devices_of(graph).values()) == {"cpu"}


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_delegate_is_never_ignored(library, device):
    with pytest.raises(webnn.NotSupportedError, match='device="npu"'):
        on_the_npu(library, device=device, fallback=False)
    with pytest.raises(webnn.NotSupportedError, match=r"libnone\.so"):
        on_the_npu(library.with_name("libnone.so"), device=device, fallback=False)
