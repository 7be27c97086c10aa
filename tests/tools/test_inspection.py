"""`inspect`, on models that run and on one that cannot."""

import argparse
import json

import onnx
import pytest

from webnn_native.backends.onnxruntime.directml import DirectMLBackend
from webnn_native.cli import inspect
from webnn_native.formats.onnx.table import CPU_TABLE
from webnn_native.passes.target import Target
from webnn_native.tools import inspection

from .models import parsed


@pytest.fixture
def inspected(tmp_path, capsys):
    def run(text, *arguments):
        model = parsed(text)
        onnx.helper.set_model_props(model, {"alphabet": "ab\x1b" * 100})
        onnx.save(model, tmp_path / "m.onnx")
        inspect.configure(parser := argparse.ArgumentParser())
        assert (
            inspect.run(parser.parse_args([str(tmp_path / "m.onnx"), "--json", str(tmp_path / "m.json"), *arguments]))
            == 0
        )
        return capsys.readouterr().out, json.loads((tmp_path / "m.json").read_text())

    return run


def test_it_lists_the_file_and_what_each_backend_would_do(inspected, monkeypatch):
    monkeypatch.setitem(inspection._ELSEWHERE, "directml", ("gpu", Target({"cast": CPU_TABLE["cast"]})))
    monkeypatch.setattr(DirectMLBackend, "missing", lambda *_: "absent")
    text = """(uint64[n,2] x) => (uint64[n,2] y, int64[2,?] z) <uint64[2] w = {1, 2}> {
        y = Mul(x, w) f = Cast<to=1>(x) z = NonZero(f) }"""
    shown, saved = inspected(text, "--dim", "n=3")
    assert saved["inputs"] == {"x": {"shape": [3, 2], "data_type": "uint64"}} and list(saved["outputs"]) == ["y", "z"]
    assert (saved["operators"], saved["weights"]) == ({"Mul": 1, "Cast": 1, "NonZero": 1}, {"uint64": 2})
    assert saved["on_host"] == {"NonZero": 1} and saved["metadata"] == {"alphabet": "ab\x1b" * 100}
    backends = {found["backend"]: found for found in saved["backends"]}
    assert backends["reference"]["counts"]["native"] == 2 and backends["directml"]["counts"]["fallback"] > 0
    assert "mul" in backends["directml"]["note"] and "alphabet" in shown and "\x1b" not in shown


def test_branches_are_counted_too(inspected):
    _, saved = inspected("""(bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] p) { w = Constant<value = float[2] {1, 2}>() p = Add(x, w) },
        else_branch = b () => (float[2] q) { q = Neg(x) }> }""")
    assert (saved["operators"], saved["weights"]) == ({"If": 1, "Constant": 1, "Add": 1, "Neg": 1}, {"float32": 2})


def test_a_model_that_cannot_run(inspected):
    shown, saved = inspected("(float[2] x) => (float[2] y) { h = mine.Magic(x) y = Relu(h) }")
    assert saved["operators"] == {"Magic": 1, "Relu": 1} and "Magic" in saved["obstacle"]
    assert "No backend can run it" in shown and saved["outputs"]["y"]["shape"] == [2]
