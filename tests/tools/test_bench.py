"""`bench` beside the baseline runtimes. Nothing here depends on how long anything takes."""

import json

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.formats.onnx import lowerings

from ..helpers import build, needs, noise, require_installed, save_small_model


@pytest.fixture
def model(tmp_path):
    save_small_model(tmp_path / "m.onnx")
    return webnn.load(tmp_path / "m.onnx", needs("reference"))


@pytest.mark.parametrize(("runtime", "name"), [("onnxruntime", "stock ONNX Runtime"), ("tflite", "stock LiteRT")])
def test_the_baseline_runtime_has_a_row_outside_the_results(model, tmp_path, runtime, name):
    require_installed(runtime)
    if runtime == "tflite":
        model.build({"batch": 2}).export(tmp_path / "m.tflite")
        model = webnn.load(tmp_path / "m.tflite", needs("reference"))
    report = webnn.bench(model, backends=["reference"], runs=1)
    report.save(tmp_path / "bench.json")
    saved = json.loads((tmp_path / "bench.json").read_text())
    baseline, (ours,) = saved["stock"], saved["results"]
    assert [result.backend for result in report.results] == ["reference"] and saved["format_version"] == 2
    assert (baseline["backend"], baseline["speed"], baseline["within_tolerance"]) == (name, 1, True) and baseline[
        "error"
    ] < 1e-5
    assert np.isclose(ours["speed"], baseline["median"] / ours["median"])
    assert f"as fast as {name}" in str(report) and "error: the largest difference" in str(report)


def test_a_graph_has_no_baseline_row_and_a_low_precision_has_its_own_tolerance():
    graph, feeds = build(needs("reference"), lambda b, x: x @ b.constant(noise(64, 64)), noise(4, 64))
    report = webnn.bench(graph, feeds, backends=["reference"], runs=1, precision="int4")
    assert report.results[0].error > 0.01 and "stock" not in str(report) and "beyond" not in str(report)


def test_a_wrong_answer_is_pointed_out(model, monkeypatch):
    require_installed("onnxruntime")
    monkeypatch.setitem(lowerings.LOWERINGS, "relu", lowerings.LOWERINGS["tanh"])
    report = webnn.bench(model, backends=["onnxruntime"], device="cpu", runs=1)
    assert "onnxruntime is beyond the tolerance" in str(report)
