"""A bug of ours is raised as it is, and the verifier and the printer help to find it."""

from dataclasses import replace

import pytest

import webnn_native as webnn
from webnn_native.compile import pipeline
from webnn_native.ir.graph import Graph, Value
from webnn_native.ops.ir_builder import IRBuilder
from webnn_native.passes.analysis.verifier import MalformedGraph, verify
from webnn_native.passes.legalize.decompositions import DECOMPOSITIONS
from webnn_native.passes.optimize.fuse import activations

from ..helpers import build, needs, noise


@pytest.mark.parametrize("policy", ["onnxruntime", "auto", "fastest"])
@pytest.mark.parametrize("shape", [[4], ["n"]])
def test_a_bug_in_a_decomposition(monkeypatch, policy, shape):
    needs("onnxruntime")
    monkeypatch.setitem(DECOMPOSITIONS, "sigmoid", [lambda b, node: b.exp(no_such_argument=1)])
    builder = webnn.MLGraphBuilder(needs(policy))
    with pytest.raises(TypeError, match="no_such_argument"):
        graph = builder.build({"y": builder.sigmoid(builder.input("x", shape))})
        builder._context.compute(graph, {"x": noise(4)})


def test_a_bug_in_a_fusion(monkeypatch):
    monkeypatch.setattr(activations, "orders", lambda node: len(node))
    with pytest.raises(TypeError, match="has no len"):
        build(needs("tflite"), lambda b, x: x * x, noise(4))


def test_the_verifier_names_the_pass_that_broke_the_graph(monkeypatch):
    monkeypatch.setattr(pipeline, "channels_last", lambda graph: replace(graph, nodes=graph.nodes[::-1]))
    with pytest.raises(MalformedGraph, match="after channels_last, abs reads a value that is not defined"):
        build(needs("tflite"), lambda b, x: b.abs(b.relu(x)), noise(4))


def test_the_verifier_checks_results_and_outputs():
    b = IRBuilder()
    graph = b.finish({"y": b.relu(b.input("x", [4]))})
    verify(graph, "nothing")
    (node,), other = graph.nodes, Value((5,), "float32")
    for nodes, problem in (
        ([node], "nothing defines"),
        ([replace(node, outputs=(other,))], "should be"),
        ([node] * 2, "second"),
    ):
        with pytest.raises(MalformedGraph, match=problem):
            verify(Graph(graph.inputs, nodes, {"y": other}), "a pass")


def test_the_graph_is_dumped_after_each_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("WEBNN_NATIVE_DUMP", str(tmp_path / "dump"))
    build(needs("tflite"), lambda b, x: b.softsign(x + 2, label="two\nlines"), noise(4))
    texts = {path.stem.rpartition("-")[2]: path.read_text() for path in sorted((tmp_path / "dump").iterdir())}
    assert {"source", "simplify", "fuse", "legalize"} <= texts.keys() and "= div(" in texts["legalize"]
    assert texts["source"].splitlines() == [
        "%0: float32[4] = input 'x0'",
        "%1: float32[] = constant 2.0",
        "%2: float32[4] = add(a=%0, b=%1)  # add",
        "%3: float32[4] = softsign(input=%2)  # softsign [two\\nlines]",
        "output 'y' = %3",
    ]
