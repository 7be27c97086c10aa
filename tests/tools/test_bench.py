"""`bench` beside the baseline runtimes. Nothing here depends on how long anything takes."""

import hashlib
import json
import os

import numpy as np
import onnx
import pytest

import webnn_native as webnn
from webnn_native.cli import main
from webnn_native.formats.onnx import lowerings
from webnn_native.tools.bench import measure, starts
from webnn_native.tools.isolated import Crashed, in_new_process

from ..helpers import build, floats, needs, noise, require_installed, save_small_model
from ..importers.checkpoint.files import write_folder, write_gguf
from .models import model_of, parsed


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
    assert not report.ok and "relu" in report.results[0].fault
    monkeypatch.chdir(model._source.path.parent)
    assert main(["bench", "m.onnx", "--backend", "onnxruntime", "--device", "cpu", "--runs", "1", "--no-cache"]) == 1


def test_a_near_tie_is_no_fault():
    graph, feeds = build(needs("reference"), lambda b, x: b.arg_max(x * 1.0, 0), floats([1, 1.0001]))
    assert webnn.bench(graph, feeds, backends=["reference"], runs=1, precision="float16").ok


def test_a_quantised_form_is_judged_against_its_original(tmp_path):
    def saved(name, step):
        def function(b, x):
            parameters = b.constant([[step]]), b.constant([[0]], "int8")
            return (
                b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters) if step > 0 else x
            ) @ b.constant(noise(64, 32))

        build(needs("reference"), function, noise(16, 64))[0].export(tmp_path / name)
        return webnn.load(tmp_path / name, needs("reference"))

    models = [saved("coarse.onnx", 0.5), saved("exact.onnx", 0.0)]
    report = webnn.bench(models, backends=["reference"], precisions=["exact", "float16"], runs=1)
    rows = {(row.model, row.precision): row for row in report.results}
    coarse = rows["coarse.onnx", "exact"]
    assert len(rows) == 4 and report.ok and "coarse.onnx is taken for a form of exact.onnx" in str(report)
    assert coarse.error == 0 and coarse.accuracy >= coarse.figures["y"]["channel"]
    assert coarse.figures["y"]["channel"] == pytest.approx(0.5 / 12**0.5, rel=0.25)  # That of uniform rounding.
    assert rows["exact.onnx", "exact"].accuracy == 0 < rows["exact.onnx", "float16"].accuracy < 0.01


def test_a_row_with_a_process_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr(starts, "in_new_process", in_new_process)
    monkeypatch.setattr(measure, "baseline_runtime_for", lambda _: None)
    text = """(float[batch, 1] x) => (float[batch, 1] y) <int64[2] wide = {1, 1000000}, int64[1] axes = {1}>
        { all = Expand(x, wide) more = Abs(all) y = ReduceMax(more, axes) }"""
    onnx.save(parsed(text), path := tmp_path / "m.onnx")
    report = webnn.bench(webnn.load(path, needs("reference")), backends=["reference"], runs=6, batch=2)
    report.save(tmp_path / "b.json")
    (row,), (record,) = report.results, json.loads((tmp_path / "b.json").read_text())["models"]
    assert record["hash"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert row.median_interval[0] <= row.median <= min(row.median_interval[1], row.p90) and row.p90 <= row.p99
    assert row.cold_start > row.build > 0 and row.warm_start > 0 and row.peak_memory > 0
    assert (row.batch, row.on_device, list(row.costs)) == (2, 1, ["run"]) and row.throughput > 0


def test_a_process_that_dies_is_an_error():
    with pytest.raises(Crashed, match="status 7"):
        in_new_process(os._exit, 7)


def test_the_reference_is_timed_only_if_it_is_named(model, monkeypatch):
    require_installed("onnxruntime")
    monkeypatch.setattr(measure, "contenders", lambda *_: [("reference", "cpu"), ("onnxruntime", "cpu")])
    assert [row.backend for row in webnn.bench(model, runs=1).results] == ["onnxruntime"]


def test_a_batch_that_the_model_refuses_leaves_its_own():
    text = "(float[n, 4] x) => (float[4] y) <int64[1] flat = {4}> { y = Reshape(x, flat) }"
    (row,) = webnn.bench(model_of(text), backends=["reference"], runs=1).results
    assert row.batch == 1 and row.throughput == pytest.approx(1 / row.median)


@pytest.mark.parametrize(
    "write", [write_folder, lambda path: write_gguf(path.with_suffix(".gguf"))], ids=["folder", "gguf"]
)
def test_a_language_model_gets_its_first_token_and_its_pace(tmp_path, write):
    model = webnn.load(write(tmp_path / "tiny"), needs("reference"))
    report = webnn.bench(model, backends=["reference"], runs=2)
    (row,) = report.results
    assert row.first_token > 0 and row.tokens_per_second > 0 and set(row.costs) == {"run", "first token", "token"}
    assert "tokens/s" in str(report) and "same top class 100%" in str(report)
