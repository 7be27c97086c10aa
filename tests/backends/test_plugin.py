"""The plug-in protocol, with plug-ins that are installed as packages are and that run real runtimes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.backends import registry

from ..importers.onnx.models import floats

FLOAT = {"data_types": ["float32"], "rank_range": {"min": 0, "max": 4}}


class ReadsOnnx:
    format = "onnx"
    option_names = ("fault",)

    def devices(self):
        return ["cpu"]

    def support_limits(self, device):
        return {"add": {"a": FLOAT, "b": FLOAT}, "matmul": {"a": FLOAT, "b": FLOAT}, "tanh": {}, "reshape": {}}

    def compile(self, path, *, options, **settings):
        from onnx.reference import ReferenceEvaluator

        ReadsOnnx.last_settings, fault = settings, options.get("fault")
        if fault in ("refuses", "breaks"):
            raise (webnn.NotSupportedError if fault == "refuses" else RuntimeError)("not today")
        evaluator, reused = ReferenceEvaluator(str(path)), {}

        def run(inputs):
            for name, array in zip(evaluator.output_names, evaluator.run(None, inputs)):
                np.copyto(reused.setdefault(name, np.empty_like(array)), array)
            return {} if fault == "forgets" else {name: a[:1] if fault else a for name, a in reused.items()}

        return run


class ReadsTflite(ReadsOnnx):
    format = "tflite"

    def devices(self):
        return ["npu"]

    def compile(self, path, **settings):
        from ai_edge_litert.interpreter import Interpreter

        runner = Interpreter(str(path)).get_signature_runner()
        return lambda inputs: runner(**inputs)


class ReadsGguf(ReadsOnnx):
    format = "gguf"


def install(folder, **targets):
    """What pip leaves behind for a package with these entry points."""
    (info := folder / "plugins_under_test-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins-under-test\nVersion: 1.0\n")
    lines = ["[webnn_native.backends]", *(f"{name} = {target}" for name, target in targets.items())]
    (info / "entry_points.txt").write_text("\n".join(lines))


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    (tmp_path / "broken_plugin.py").write_text("print('imported')\nraise OSError('libvendor.so is missing')")
    own = {name: f"{__name__}:Reads{name.title()}" for name in ("onnx", "gguf")}
    install(tmp_path, **own, lite=f"{__name__}:ReadsTflite", broken="broken_plugin:Backend")
    monkeypatch.syspath_prepend(tmp_path)


X, W = floats(2, 64), floats(64, 64) / 8


def build(context, last="tanh", batch=2):
    b = webnn.MLGraphBuilder(context)
    return b.build({"x": getattr(b, last)(b.input("x", [batch, 64]) @ W + 1, label="last")})


@pytest.mark.parametrize(("name", "device"), [("onnx", "cpu"), ("lite", "npu")])
def test_a_plugin_runs_a_graph(name, device):
    if name == "lite":
        pytest.importorskip("ai_edge_litert")
    context = webnn.create_context(backend=name, device=device, fallback=False)
    graph = build(context, batch="batch")
    for x in (X, floats(5, 64)):
        np.testing.assert_allclose(context.compute(graph, {"x": x})["x"], np.tanh(x @ W + 1), atol=1e-5)
    assert {(record.backend, record.device) for record in graph.placement} == {(name, device)}


def test_it_is_told_the_settings():
    build(webnn.create_context(backend="onnx", threads=3))
    assert ReadsOnnx.last_settings == {"device": "cpu", "precision": "exact", "threads": 3}
    with pytest.raises(TypeError, match="fault"):
        webnn.create_context(backend="onnx", backend_options={"flaut": 1})


def test_results_are_the_callers_though_the_plugin_reuses_its_memory():
    context = webnn.create_context(backend="onnx")
    graph = build(context)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: context.compute(graph, {"x": X * k})["x"], range(16)))
    np.testing.assert_allclose(results, [np.tanh(X * k @ W + 1) for k in range(16)], atol=1e-4)


def test_what_its_limits_lack_is_rewritten_or_falls_back():
    strict = webnn.create_context(backend="onnx", fallback=False)
    with pytest.raises(webnn.NotSupportedError, match=r"no sin.*last"):
        build(strict, "sin")
    b = webnn.MLGraphBuilder(strict)
    x = b.input("x", [1, 1, 1, 1, 2])
    assert strict.compute(b.build({"y": x + x}), {"x": [[[[[1, 2]]]]]})["y"].tolist() == [[[[[2, 4]]]]]
    assert strict.op_support_limits()["add"]["a"]["data_types"] == ["float32"]
    with pytest.warns(webnn.FallbackWarning, match="no sin"):
        graph = build(context := webnn.create_context(backend="onnx"), "sin")
    assert [record.backend == "onnx" for record in graph.placement] == [True, True, False]
    np.testing.assert_allclose(context.compute(graph, {"x": X})["x"], np.sin(X @ W + 1), atol=1e-5)


def test_it_may_refuse_a_file():
    context = webnn.create_context(backend="onnx", backend_options={"fault": "refuses"})
    with pytest.warns(webnn.FallbackWarning, match="not today"):
        graph = build(context)
    np.testing.assert_allclose(context.compute(graph, {"x": X})["x"], np.tanh(X @ W + 1), atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("breaks", "could not compile the graph: not today"),
        ("forgets", "failed: KeyError"),
        ("shortens", r"gave float32 \[1, 64\]"),
    ],
)
def test_its_faults_are_operation_errors(fault, message):
    context = webnn.create_context(backend="onnx", backend_options={"fault": fault})
    with pytest.raises(webnn.OperationError, match=f"onnx {message}"):
        context.compute(build(context), {"x": X})


def test_one_that_fails_to_load_is_unavailable():
    found = {info.name: info for info in webnn.available_backends()}
    assert (found["onnx"].available, found["onnx"].devices, found["lite"].devices) == (True, ("cpu",), ("npu",))
    for name, reason in [("broken", "libvendor.so is missing"), ("gguf", 'format must be "onnx" or "tflite"')]:
        assert not found[name].available
        assert reason in found[name].reason
        with pytest.raises(webnn.NotSupportedError, match=reason):
            webnn.create_context(backend=name)


def test_none_is_imported_unless_it_is_asked_for(tmp_path):
    code = "import webnn_native as w; w.create_context(device='cpu'); print('made'); w.create_context(backend='broken')"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["made", "imported"]


def test_none_replaces_a_built_in_backend(tmp_path, monkeypatch):
    (folder := tmp_path / "more").mkdir()
    install(folder, **dict.fromkeys(registry.BUILT_IN, f"{__name__}:ReadsOnnx"))
    monkeypatch.syspath_prepend(folder)
    for name in registry.BUILT_IN:
        assert registry.named_backend(name) is registry.all_backends()[name] is registry.built_in(name)
