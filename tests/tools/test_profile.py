"""`profile`, with a clock that counts multiplications, so that no test depends on the machine's load."""

import json
import math

import pytest

from webnn_native.tools import operator_timer
from webnn_native.tools.profile import profile

from ..helpers import build, needs, noise


@pytest.fixture(autouse=True)
def counting_clock(monkeypatch):
    """Each part is still compiled and run."""
    timed = operator_timer.OperatorTimer._on_made_up_inputs

    def counted(self, executable, graph):
        timed(self, executable, graph)
        work = (
            math.prod(n.outputs[0].shape) * (n.inputs[0].shape[-1] if "mul" in n.op[1:] else 1) for n in graph.nodes
        )
        return 1e-9 * sum(work)

    monkeypatch.setattr(operator_timer.OperatorTimer, "_on_made_up_inputs", counted)
    monkeypatch.setattr(operator_timer, "_RUNS", 1)


def network(b, x):
    y = b.matmul(b.relu(x, label="first"), b.constant(noise(16, 256)), label="light")
    y = b.matmul(b.tanh(y), b.constant(noise(256, 256)), label="heavy\n")
    return b.softmax(b.reshape(y, [64, 32], label="view"), 1, label="last")


@pytest.mark.parametrize("precision", ["exact", "int8"])
@pytest.mark.parametrize("backend", ["reference", "onnxruntime", "tflite", "openvino"])
def test_the_heavy_product_comes_first_and_the_rows_add_up(backend, precision, tmp_path):
    report = profile(*build(needs(backend, precision=precision), network, noise(8, 16)))
    assert [(row.label, row.op) for row in report.rows[:2]] == [("heavy\n", "matmul"), ("light", "matmul")]
    assert {"first", "last", ""} <= {row.label for row in report.rows}
    report.save(tmp_path / "profile.json")
    saved = json.loads((tmp_path / "profile.json").read_text())
    assert (saved["backend"], saved["format_version"]) == (backend, 1)
    assert sum(row["seconds"] for row in saved["rows"]) == pytest.approx(saved["run"])
    assert "heavy\\n" in str(report) and "timed alone" in str(report)


def test_options_choose_another_context_and_it_draws(tmp_path):
    pytest.importorskip("matplotlib")
    report = profile(*build(needs("tflite"), network, noise(8, 16)), backend="reference")
    report.plot(tmp_path / "profile.svg")
    assert "on reference" in str(report) and "light" in (tmp_path / "profile.svg").read_text()
