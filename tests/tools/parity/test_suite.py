"""The built-in suite, also on a backend that crashes, hangs and miscounts."""

import json
import os
import threading

from webnn_native.cli import main
from webnn_native.tools.parity import cases, worker
from webnn_native.tools.parity.suite import run_suite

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
    assert saved["ok"] and saved["format_version"] == 1 and saved["machine"]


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
