"""The tools on models that are not one graph."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.formats.onnx import lowerings

from ..helpers import noise
from .models import model_of

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")

ON_ONNX_RUNTIME = {"backends": ["onnxruntime"], "device": "cpu", "threads": 1}
FEEDS = {"x": noise(20)}
SELECTING = """(float[n] x) => (float[?] y, int64[1,?] places) <int64[1] flat = {-1}> {
    kept = Relu(x) places = NonZero(kept) indices = Reshape(places, flat) chosen = Gather(x, indices)
    y = Softsign(chosen) }"""
LOOPING = """(float[n] x) => (float[n] y) <float limit = {50}, bool yes = {1}> {
    start = Abs(x)
    y = Loop("", yes, start) <body = step (int64 i, bool going, float[n] v) => (bool more, float[n] next) {
        s = Softsign(v) next = Add(v, s) total = ReduceSum<keepdims=0>(next) more = Less(total, limit) }> }"""
RANDOM = "(float[n] x) => (float[n] y) { r = RandomNormalLike(x) s = Softsign(x) y = Add(r, s) }"
OTHER_TYPES = """(float[n] x) => (seq(float[?]) parts, string[n] text, double[n] wide) {
    s = Softsign(x) parts = SequenceConstruct(s, x) wide = Cast<to=11>(s) whole = Cast<to=7>(x)
    text = Cast<to=8>(whole) }"""
each_model = pytest.mark.parametrize("text", [SELECTING, LOOPING, RANDOM, OTHER_TYPES], ids=range(4))


@each_model
def test_parity_passes_and_names_a_planted_fault(text, monkeypatch):
    report = webnn.parity(model_of(text), FEEDS, **ON_ONNX_RUNTIME)
    assert report.ok and "ran on the host" in str(report), report
    assert report._comparisons[-1].status == "ok" or text is RANDOM
    monkeypatch.setattr("webnn_native.compile.model.runs_models_as_written", lambda _: False)
    monkeypatch.setitem(lowerings.LOWERINGS, "softsign", lowerings.LOWERINGS["tanh"])
    found = webnn.parity(model_of(text), FEEDS, **ON_ONNX_RUNTIME).first_mismatch
    assert (found.op, found.cause) == ("softsign", "operator")


def test_an_output_that_follows_from_the_last_bits_is_not_compared_with_baseline():
    text = """(float[8,512] x, float[512,8] w) => (float[8,8] y) <float big = {100000}> {
        p = MatMul(x, w) q = Mul(p, big) y = Sin(q) }"""
    report = webnn.parity(model_of(text), **ON_ONNX_RUNTIME)
    assert [found.status for found in report._comparisons] == ["ok", "skipped"] and "not be compared" in str(report)


def test_a_model_that_is_all_on_the_host_is_compared_with_baseline():
    report = webnn.parity(model_of("(double[n] x) => (double[n] y) { y = Sqrt(x) }"), {"x": [2.0]}, **ON_ONNX_RUNTIME)
    assert [found.status for found in report._comparisons] == ["ok", "ok"]


@pytest.mark.parametrize("text", [SELECTING, OTHER_TYPES], ids=range(2))
def test_bench(text):
    report = webnn.bench(model_of(text), FEEDS, runs=1, **ON_ONNX_RUNTIME)
    (result,) = report.results
    assert result.error < 1e-6 and 0 < result.fallback_share < 1 and "did not run" not in str(report)


@pytest.mark.parametrize("text", [SELECTING, LOOPING], ids=range(2))
def test_profile(text):
    report = webnn.profile(model_of(text), FEEDS, backend="onnxruntime", device="cpu", threads=1)
    assert {"host", "softsign"} <= {row.op for row in report.rows}
    assert np.isclose(sum(row.seconds for row in report.rows), report._setting["run"])


def test_bench_leaves_a_random_output_out_of_the_error():
    report = webnn.bench(model_of(RANDOM), FEEDS, runs=1, **ON_ONNX_RUNTIME)
    assert report.ok and (report.results[0].random_outputs, report.results[0].accuracy) == (["y"], 0)
    assert "count in no error" in str(report)
