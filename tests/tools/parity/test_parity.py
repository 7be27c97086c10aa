"""`parity` on graphs and models, with faults planted in the lowerings and the importer."""

import json
import runpy

import numpy as np
import pytest
from onnx import helper

import webnn_native as webnn
from webnn_native.backends.onnxruntime import optimizers
from webnn_native.cli import main
from webnn_native.formats.onnx import lowerings
from webnn_native.importers.onnx import operators
from webnn_native.testing import assert_parity
from webnn_native.tools.differences import Tolerance
from webnn_native.tools.parity import locate, parity

from ...helpers import build, floats, save_model

pytest.importorskip("onnxruntime")

ON_ONNX_RUNTIME = {"backends": ["onnxruntime"], "device": "cpu"}


@pytest.fixture
def reference():
    return webnn.create_context(backend="reference")


@pytest.fixture
def deep_model(tmp_path):
    """Twelve layers, of which only the eighth has a Softsign."""
    random, nodes, weights, x = np.random.default_rng(0), [], {}, "x"
    for layer in range(12):
        weights[f"w{layer}"] = random.normal(0, 0.4, (8, 8)).astype(np.float32)
        activation = "Softsign" if layer == 7 else "Tanh"
        nodes.append(helper.make_node("MatMul", [x, f"w{layer}"], [f"p{layer}"], f"layer{layer}/product"))
        nodes.append(helper.make_node(activation, [f"p{layer}"], [x := f"y{layer}"], f"layer{layer}/activation"))
    return save_model(tmp_path / "deep.onnx", nodes, {"x": ["batch", 8]}, {x: ["batch", 8]}, weights)


@pytest.fixture
def overflowing_model(tmp_path):
    nodes = [helper.make_node("Mul", ["x", "x"], ["square"]), helper.make_node("Div", ["square", "x"], ["y"])]
    np.savez(tmp_path / "inputs.npz", x=floats([300]))
    return [
        str(save_model(tmp_path / "m.onnx", nodes, {"x": [1]}, {"y": [1]})),
        "--inputs",
        str(tmp_path / "inputs.npz"),
    ]


@pytest.fixture
def wrong_softsign(monkeypatch):
    monkeypatch.setitem(lowerings.LOWERINGS, "softsign", lowerings.LOWERINGS["tanh"])


def command(capsys, *arguments):
    return main(["parity", *map(str, arguments), "--no-cache"]), capsys.readouterr()


def test_a_sound_model_passes_everywhere(deep_model):
    report = parity(webnn.load_onnx(deep_model))
    assert report.ok and report.first_mismatch is None
    assert "onnxruntime" in str(report) and "stock ONNX Runtime" in str(report) and "skipped" not in str(report)


@pytest.mark.parametrize("traced_bytes", [1, 100, locate.MAX_TRACED_BYTES])
def test_a_wrong_lowering_is_named(deep_model, wrong_softsign, monkeypatch, traced_bytes):
    monkeypatch.setattr(locate, "MAX_TRACED_BYTES", traced_bytes)
    found = parity(webnn.load_onnx(deep_model), **ON_ONNX_RUNTIME).first_mismatch
    assert (found.backend, found.op, found.label) == ("onnxruntime", "softsign", "layer7/activation")
    assert found.cause == "operator" and "input input: float32 [1, 8], from " in str(found)


def test_a_reproduction_fails_until_the_fault_is_mended(deep_model, wrong_softsign, monkeypatch, tmp_path):
    script = tmp_path / "fault.py"
    parity(webnn.load_onnx(deep_model), **ON_ONNX_RUNTIME).first_mismatch.save_reproduction(script)
    for status in (True, False):
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(script))
        assert exit.value.code is status
        monkeypatch.undo()


def test_a_fault_in_the_importer_shows_against_baseline(deep_model, monkeypatch):
    monkeypatch.setitem(operators.elementwise._SAME_OPERANDS, "Softsign", "tanh")
    found = parity(webnn.load_onnx(deep_model), **ON_ONNX_RUNTIME).first_mismatch
    assert (found.backend, found.op, found.label) == ("stock ONNX Runtime", "Softsign", "layer7/activation")


def test_error_that_builds_up_is_told_from_a_wrong_operator(reference):
    def cancelling(b, x):
        return b.sub(b.add(x, b.constant(1000.0)), b.constant(1000.0), label="difference")

    found = parity(*build(reference, cancelling, floats([0.2, 0.7])), backends=["reference"], precision="float16")
    assert (found.first_mismatch.label, found.first_mismatch.cause) == ("difference", "accumulated")


def test_a_harmless_overflow_is_not_blamed(reference):
    def function(b, x, mask):
        shares = b.softmax(x + mask * -3e38, 0)
        return b.mul(shares * 600, shares * 600, label="too large") / 600

    graph, feeds = build(reference, function, floats([1, 1, 1]), floats([0, 0, 0]))
    found = parity(graph, feeds | {"x1": floats([0, 1, 1])}, backends=["reference"], precision="float16")
    assert found.first_mismatch.label == "too large"


def test_a_fault_that_needs_two_operators_is_found(reference, monkeypatch):
    """The runtime is let merge two quantisations, which it does only while the value between them is no output."""
    monkeypatch.setattr(optimizers, "ALWAYS_DISABLED", [])

    def function(b, x):
        for step in (0.5, 0.002):
            parameters = b.constant([step]), b.constant([0], "int8")
            x = b.dequantize_linear(b.quantize_linear(x, *parameters), *parameters, label=f"step {step}")
        return b.exp(x * 10)

    found = parity(*build(reference, function, floats([0.2, 0.24])), **ON_ONNX_RUNTIME).first_mismatch
    assert (found.label, found.cause) == ("step 0.002", "combination")


def test_a_wrong_integer_kernel_is_named(reference, monkeypatch):
    def function(b, x):
        def parameters(step, data_type):
            return b.constant([[[[step]]]]), b.constant([[[[0]]]], data_type)

        kernel = b.dequantize_linear(b.constant(np.full((2, 2, 1, 1), 9, np.int8)), *parameters(0.1, "int8"))
        y = b.conv2d(b.dequantize_linear(x, *parameters(0.1, "uint8")), kernel, label="stem")
        return b.quantize_linear(y, *parameters(0.2, "uint8"))

    graph, feeds = build(reference, function, np.arange(50, 68, dtype=np.uint8).reshape(1, 2, 3, 3))
    assert parity(graph, feeds, **ON_ONNX_RUNTIME).ok
    monkeypatch.setitem(lowerings.LOWERINGS, "_quantized", lambda e, input, **_: e.op("Add", input, input))
    assert parity(graph, feeds, **ON_ONNX_RUNTIME).first_mismatch.label == "stem"


def test_a_backend_that_raises_is_traced_too(deep_model, monkeypatch):
    monkeypatch.setitem(lowerings.LOWERINGS, "softsign", lambda e, input: e.op("Not", input))
    found = parity(webnn.load_onnx(deep_model), **ON_ONNX_RUNTIME).first_mismatch
    assert (found.label, found.cause) == ("layer7/activation", "failure")


def test_a_named_backend_has_to_run_something(reference):
    graph, feeds = build(reference, lambda b, x: b.relu(x), floats([1]))
    for found in webnn.available_backends():
        if not found.available:
            assert parity(graph, feeds, backends=[found.name]).first_mismatch.cause == "unavailable"
    on_the_cpu = parity(graph, feeds, backends=["reference"], device="npu")
    assert not on_the_cpu.ok and "ran nothing itself" in str(on_the_cpu)


def test_tolerances_can_be_set(deep_model, wrong_softsign):
    model = webnn.load_onnx(deep_model)
    assert parity(model, atol=2, **ON_ONNX_RUNTIME).ok
    assert not parity(model, rtol=1e-3, atol=0, **ON_ONNX_RUNTIME).ok


def test_expected_outputs(reference):
    graph, feeds = build(reference, lambda b, x: b.neg(x, label="last"), floats([1, 2]))
    assert parity(graph, feeds, expected={"y": [-1, -2]}).ok
    for wrong in ([-1, 2], [[-1, -2]], [-1, np.nan]):
        found = parity(graph, feeds, expected={"y": wrong}).first_mismatch
        assert (found.backend, found.label) == ("expected", "last")


@pytest.mark.parametrize(
    "arguments",
    [
        {"backends": "tflite"},
        {"backends": []},
        {"backends": ["nothing"]},
        {"backend": "tflite"},
        {"rtol": -1},
        {"atol": float("nan")},
        {"expected": {"z": [1]}},
        {"expected": "outputs.npz"},
        {"precision": "half"},
        {"backend_options": {"unknown": 1}},
    ],
)
def test_bad_arguments(reference, arguments):
    with pytest.raises(TypeError):
        parity(*build(reference, lambda b, x: b.neg(x), floats([1])), **arguments)


def test_named_and_empty_dimensions(reference):
    b = webnn.MLGraphBuilder(reference)
    x = b.input("x", ["n", 3])
    graph = b.build({"rows": b.relu(x), "total": b.reduce_sum(x, axes=[0])})
    assert_parity(graph)
    assert_parity(graph, {"x": np.zeros((0, 3))})


def test_assert_parity_shows_the_report(deep_model, wrong_softsign):
    with pytest.raises(AssertionError, match=r"softsign \[layer7/activation\]"):
        assert_parity(webnn.load_onnx(deep_model), **ON_ONNX_RUNTIME)


def test_labels_stay_text(reference, tmp_path, capsys):
    label = '\x1b[2J\n"""); raise SystemExit(7) # {é}'
    graph, feeds = build(reference, lambda b, x: b.mul(x, x, label=label), floats([300]))
    report = parity(graph, feeds, backends=["reference"], precision="float16")
    report.save(tmp_path / "report.json")
    report.first_mismatch.save_reproduction(tmp_path / "fault.py")
    with pytest.raises(SystemExit) as exit:
        runpy.run_path(str(tmp_path / "fault.py"))
    assert exit.value.code is True
    assert "\x1b" not in str(report) + capsys.readouterr().out
    assert json.loads((tmp_path / "report.json").read_text())["first_mismatch"]["label"] == label


def test_the_reference_in_float16_rounds_every_result():
    context = webnn.create_context(backend="reference", precision="float16")
    graph, feeds = build(context, lambda b, x: x + 1 - x, floats([2048]))
    assert context.compute(graph, feeds)["y"].tolist() == [0]
    assert {record.data_type for record in graph.placement} == {"float16"}


@pytest.mark.parametrize(
    ("actual", "expected", "wrong"),
    [
        (floats([np.nan, np.inf, 1.00001]), floats([np.nan, np.inf, 1]), 0),
        (floats([1, -np.inf, np.nan]), floats([np.nan, np.inf, 1]), 3),
        (floats([-3e38, -3e38, 1.1]), floats([-3e38, -3e38, 1]), 1),
        (np.int64([2**62 + 1, 5]), np.int64([2**62, 5]), 1),
    ],
)
def test_what_counts_as_a_difference(actual, expected, wrong):
    assert Tolerance().compare(actual, expected).wrong == wrong


def test_the_command_names_the_node_that_overflows(overflowing_model, tmp_path, capsys):
    saving = ["--json", tmp_path / "run.json", "--reproduction", tmp_path / "fault.py"]
    status, shown = command(capsys, *overflowing_model, "--backend", "reference", "--precision", "float16", *saving)
    assert status == 1 and "Mul" in shown.out and "from 300 to 300" in shown.out
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["format_version"] == 2 and saved["machine"] and saved["first_mismatch"]["op"] == "mul"
    assert (tmp_path / "fault.npz").exists()
    assert command(capsys, *overflowing_model)[0] == 0


def test_the_command_with_expected_outputs(overflowing_model, tmp_path, capsys):
    for name, value, status in (("y", 300, 0), ("y", 301, 1), ("other", 300, 2)):
        np.savez(tmp_path / "expected.npz", **{name: floats([value])})
        assert command(capsys, *overflowing_model, "--expected", tmp_path / "expected.npz")[0] == status


@pytest.mark.parametrize(
    "arguments", [["absent.onnx"], ["--rtol", "1"], ["--operator", "nothing"], ["--backend", "no"]]
)
def test_bad_usage(capsys, arguments):
    status, shown = command(capsys, *arguments)
    assert status == 2 and shown.err.count("\n") == 1
