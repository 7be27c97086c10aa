"""The built-in suite, also on a backend that crashes, hangs and miscounts."""

import json
import os
import threading
from pathlib import Path

import pytest

from webnn_native.cli import main
from webnn_native.formats.onnx import lowerings
from webnn_native.tools.parity import cases, networks, worker
from webnn_native.tools.parity.networks import NETWORKS, check_network
from webnn_native.tools.parity.suite import BackendResult, SuiteReport, run_suite

from ...helpers import require_installed

_serve = worker._serve


def _serve_badly(pipe, arguments):
    """Runs in the worker process."""
    run_nodes = cases.run_nodes

    def faulty(context, nodes, given, wanted):
        case = nodes[0].op, nodes[0].data_type
        if case == ("abs", "int32"):
            os._exit(134)
        if case == ("ceil", "float16"):
            threading.Event().wait()
        results, placement = run_nodes(context, nodes, given, wanted)
        return {value: array + (case == ("neg", "int8")) for value, array in results.items()}, placement

    cases.run_nodes = faulty
    _serve(pipe, arguments)


def test_it_prints_operators_by_backends(backend, tmp_path, capsys):
    arguments = ["--backend", backend, "--device", "cpu", "--operator", "gather", "--operator", "conv2d"]
    assert main(["parity", *arguments, "--json", str(tmp_path / "suite.json")]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line}
    assert rows["operator"] == [f"{backend},", "cpu"] and rows["conv2d"] == ["ok", "(2)"]
    saved = json.loads((tmp_path / "suite.json").read_text())
    assert saved["ok"] and saved["format_version"] == 2 and saved["machine"]


def test_a_crash_costs_one_case(monkeypatch):
    monkeypatch.setattr(worker, "_serve", _serve_badly)
    report = run_suite(["reference"], {"device": "cpu"}, ["abs", "neg"])
    faults = {(c.op, c.data_type): c.status for c in report._results[0].cases if c.status != "ok"}
    assert faults == {("abs", "int32"): "crashed", ("neg", "int8"): "wrong"}
    assert not report.ok and "8 of 10 cases agree" in str(report) and "status 134" in str(report)


def test_a_hang_costs_one_case(monkeypatch):
    monkeypatch.setattr(worker, "_serve", _serve_badly)
    with worker.Worker("reference", {}) as hanging:
        _, limits = hanging.describe().content
        with monkeypatch.context() as impatient:
            impatient.setattr(worker, "TIMEOUT_SECONDS", 0.1)
            assert hanging.check("ceil", "float16", limits, 0).status == "crashed"
        assert hanging.check("ceil", "float32", limits, 0).status == "ok"


def test_a_backend_that_is_missing_fails():
    report = run_suite(["reference"], {"device": "npu"}, ["abs"])
    assert not report.ok and "NPU" in str(report)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_is_checked_placed_and_timed(name, monkeypatch):
    require_installed("tflite")
    monkeypatch.setattr(networks, "_SECONDS_TIMED", 0)
    found = check_network(name, "tflite", {"device": "cpu", "threads": 1})
    assert (found.status, found.detail) == ("ok", None) and found.build > 0 and found.median > 0
    assert all(place.startswith("tflite cpu") for place in found.ran_on)


def test_a_network_that_is_wrong_or_ran_elsewhere_fails(monkeypatch):
    require_installed("onnxruntime")
    assert check_network("decoder", "reference", {"device": "npu"}).status == "elsewhere"
    monkeypatch.setitem(lowerings.LOWERINGS, "relu", lowerings.LOWERINGS["tanh"])
    found = check_network("convolutional", "onnxruntime", {"device": "cpu", "threads": 1})
    assert found.status == "wrong" and "relu" in found.detail
    assert not SuiteReport([BackendResult("onnxruntime", "cpu", [], None, [found])], [], {}).ok


def test_the_saved_report_has_no_personal_paths(tmp_path):
    failure = r"cannot load '/srv/jo doe/libnpu.so' or C:\Users\Jo Doe\npu.dll: " + str(Path.home())
    SuiteReport([BackendResult("tflite", "npu", [], failure)], [], {}).save(tmp_path / "suite.json")
    text = (tmp_path / "suite.json").read_text()
    assert "libnpu.so" in text and "npu.dll" in text and "doe" not in text.lower() and str(Path.home()) not in text
