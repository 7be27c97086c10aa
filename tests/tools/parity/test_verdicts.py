"""`parity` passes only what it has checked: faults are planted in a backend, beside healthy models that are hard."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.autotune.tolerances import QUANTIZED
from webnn_native.backends.onnxruntime.session import Session
from webnn_native.formats.onnx import lowerings
from webnn_native.tools.differences import Tolerance
from webnn_native.tools.parity.baseline import Baseline

from ...helpers import build, floats, needs, noise
from ..models import model_of

pytest.importorskip("onnxruntime")

ON_ONNX_RUNTIME = {"backends": ["onnxruntime"], "device": "cpu", "threads": 1}


def graph_of(function, *arrays):
    return build(needs("reference"), function, *arrays)


def plant(monkeypatch, op, other):
    monkeypatch.setitem(lowerings.LOWERINGS, op, lowerings.LOWERINGS[other])


def classifier(b, x):
    parameters = b.constant([[0.1]]), b.constant([[0]], "uint8")
    return b.arg_max(b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters), 1, label="class")


def scores(runner_up):
    x = np.zeros((2, 1000), np.float32)
    x[:, 500], x[:, 501] = 20, runner_up
    return x


@pytest.mark.parametrize("labels", [[500, 501], [500.0, 501.0], [500, 1000], [500, -500]])
def test_a_label_next_to_the_right_one_is_wrong(labels):
    report = webnn.parity(*graph_of(classifier, scores(19)), expected={"y": labels}, **ON_ONNX_RUNTIME)
    assert (report.first_mismatch.backend, report.first_mismatch.label) == ("expected", "class")


def test_a_near_tie_is_reported_as_one():
    report = webnn.parity(*graph_of(classifier, scores(19.9)), expected={"y": [500, 501]}, **ON_ONNX_RUNTIME)
    assert report.ok and "near tie in arg_max [class]" in str(report)


def test_a_tie_that_float16_breaks_the_other_way_is_no_fault():
    def function(b, x):
        return b.gather(b.constant([10.0, 20.0]), b.arg_max(x * 1.0, 0, label="best"))

    report = webnn.parity(*graph_of(function, floats([1, 1.0001])), backends=["reference"], precision="float16")
    assert report.ok and "near tie in arg_max [best]" in str(report)


def test_a_tie_excuses_only_what_follows_from_it():
    b = webnn.MLGraphBuilder(needs("reference"))
    x = b.input("x", [2])
    graph = b.build({"best": b.arg_max(x * 1.0, 0), "lost": x * 0.2 + 1000 - 1000})
    report = webnn.parity(graph, {"x": [1, 1.0001]}, backends=["reference"], precision="float16")
    assert (report.first_mismatch.op, report.first_mismatch.cause) == ("sub", "accumulated")


def test_a_wrong_label_is_named(monkeypatch):
    plant(monkeypatch, "arg_max", "arg_min")
    found = webnn.parity(*graph_of(classifier, scores(19.9)), **ON_ONNX_RUNTIME).first_mismatch
    assert (found.label, found.cause) == ("class", "operator")


@pytest.mark.parametrize(
    ("change", "symptom"),
    [(np.transpose, "its shape is [3, 2]"), (lambda y: y.astype(np.float64), "it is float64")],
)
def test_the_right_values_in_the_wrong_form(monkeypatch, change, symptom):
    run = Session.run
    monkeypatch.setattr(Session, "run", lambda *a: {name: change(y) for name, y in run(*a).items()})
    report = webnn.parity(*graph_of(lambda b, x: b.abs(x), np.ones((2, 3), np.float32)), **ON_ONNX_RUNTIME)
    assert not report.ok and symptom in str(report)


def test_a_fault_behind_a_faint_output(monkeypatch):
    graph, feeds = graph_of(lambda b, x: b.softsign(x, label="hidden") * 1e-8, noise(9))
    assert webnn.parity(graph, feeds, **ON_ONNX_RUNTIME).ok
    plant(monkeypatch, "softsign", "tanh")
    assert webnn.parity(graph, feeds, **ON_ONNX_RUNTIME).first_mismatch.label == "hidden"


def test_outputs_that_are_all_nan_check_nothing():
    report = webnn.parity(*graph_of(lambda b, x: b.sqrt(x), floats([-1, -2])), **ON_ONNX_RUNTIME)
    assert not report.ok and "nothing was checked" in str(report)


def test_one_wild_element_does_not_hide_in_an_average():
    expected = noise(100_000)
    actual = expected + 0.1 * noise(100_000, seed=1)
    assert not Tolerance(QUANTIZED).compare(actual, expected).wrong
    actual[7] += 20
    assert Tolerance(QUANTIZED).compare(actual, expected).place == (7,)
    assert Tolerance(QUANTIZED).compare(actual, expected).wrong


def layers(b, x):
    y = x @ b.constant(noise(64, 64) / 8)
    return (y + b.softsign(y, label="small part") * 0.25) @ b.constant(noise(64, 32) / 8)


@pytest.mark.parametrize("precision", ["bfloat16", "int8", "int4"])
def test_a_low_precision_passes_on_every_backend(backend, precision):
    report = webnn.parity(*graph_of(layers, noise(8, 64)), backends=[backend], device="cpu", precision=precision)
    assert report.ok, report
    assert backend != "reference" or "within the steps of its precision" in str(report)


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_low_precision_does_not_hide_a_smaller_fault(monkeypatch, precision):
    plant(monkeypatch, "softsign", "tanh")
    found = webnn.parity(*graph_of(layers, noise(8, 64)), precision=precision, **ON_ONNX_RUNTIME).first_mismatch
    assert (found.label, found.cause) == ("small part", "operator")


def test_a_dynamically_quantized_product_may_be_one_kernel(backend):
    def function(b, x):
        steps, scale, zero_point = b._dynamic_quantize(x)
        weights = b.constant((noise(512, 64) * 30).clip(-127, 127).astype(np.int8))
        sums = b._matmul_integer(steps, weights, zero_point, b.constant(0, "int8"))
        return b.cast(sums, "float32") * (scale * b.constant(np.full(64, 0.01, np.float32)))

    x = np.round(noise(64, 512).clip(-2, 2) * 127.5) / 127.5  # Half of them are ties.
    report = webnn.parity(*graph_of(function, x), backends=[backend], device="cpu")
    assert report.ok, report


def test_a_model_that_magnifies_rounding_is_healthy():
    graph, feeds = graph_of(lambda b, x, w: b.sin(x @ w * 30), noise(16, 512), noise(512, 16))
    report = webnn.parity(graph, feeds, **ON_ONNX_RUNTIME)
    assert report.ok and "no more than rounding moves it" in str(report)
    assert not webnn.parity(graph, feeds, atol=1e-5, **ON_ONNX_RUNTIME).ok


def test_an_index_out_of_range_is_a_finding():
    model = model_of("(int64[n] ids) => (float[n] y) <float[3] table = {1, 2, 3}> { y = Gather(table, ids) }")
    assert webnn.parity(model, {"ids": [2, -1]}, **ON_ONNX_RUNTIME).ok
    report = webnn.parity(model, {"ids": [99999]}, **ON_ONNX_RUNTIME)
    assert report.first_mismatch.cause == "outside" and "rejects these inputs" in str(report)


def test_a_model_that_is_cut_is_compared_with_baseline():
    model = model_of("(float[2] a, float[2] b) => (float[2] y) { h = Neg(a) y = Add(h, b) }", outputs=["h"])
    assert [found.status for found in webnn.parity(model, **ON_ONNX_RUNTIME)._comparisons] == ["ok", "ok"]


def rounded(b, x, step):
    parameters = (
        b.constant(np.full((1,) * len(x.shape), step, np.float32)),
        b.constant(np.zeros((1,) * len(x.shape), np.int8)),
    )
    return b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters)


def deep_and_quantised(b, x):
    for layer in range(6):
        x = b.tanh(rounded(b, x @ b.constant(noise(64, 64, seed=layer) / 6), 0.04))
    return x


@pytest.mark.parametrize(("off_by", "is_right"), [(0, True), (0.1, False)])
def test_a_quantised_model_is_judged_against_its_float_meaning(off_by, is_right):
    """The offset is so large that a share of the output's size would excuse anything."""
    graph, feeds = graph_of(lambda b, x: deep_and_quantised(b, x) + 100, noise(64, 64))
    meaning = feeds["x0"]
    for layer in range(6):
        meaning = np.tanh((meaning @ (noise(64, 64, seed=layer) / 6)).clip(-5.12, 5.08))
    report = webnn.parity(
        graph, feeds, expected={"y": meaning + 100 + off_by * noise(64, 64, seed=9)}, **ON_ONNX_RUNTIME
    )
    assert report.ok == is_right and "unstable" not in str(report) and ("float meaning" in str(report)) != is_right
    assert report._comparisons[-1].accuracy == pytest.approx(off_by / meaning.std(), rel=0.1, abs=1e-4)


def test_steps_that_go_the_other_way_do_not_make_a_model_unstable():
    baseline = Baseline(
        *graph_of(
            lambda b, x: deep_and_quantised(b, rounded(b, x @ b.constant(np.eye(64)), 0.5)),
            np.round(noise(64, 64) * 4) / 4,
        ),
        None,
        None,
    )
    assert not np.allclose(baseline._rounded_otherwise["y"], baseline.outputs["y"], atol=0.1)
    assert not baseline.is_unstable("y")


@pytest.mark.parametrize(("spoiled", "is_right"), [(slice(40, None), True), (slice(40), False)])
def test_a_quantised_model_is_judged_on_its_real_tokens(spoiled, is_right):
    b = webnn.MLGraphBuilder(needs("reference"))
    mask, x = b.input("attention_mask", [1, 64]), b.input("x", [1, 64, 64])
    graph = b.build({"y": deep_and_quantised(b, x + b.reshape(mask, [1, 64, 1]))})
    feeds = {"attention_mask": floats([np.arange(64) < 40]), "x": noise(1, 64, 64)}
    (y := graph._context.compute(graph, feeds)["y"])[0, spoiled] *= 0.5
    assert webnn.parity(graph, feeds, expected={"y": y}, **ON_ONNX_RUNTIME).ok == is_right
