"""Fallback, on backends that have had kernels taken out of their tables."""

import numpy as np
import pytest

import webnn_native as webnn
from webnn_native.compile.partition import partition
from webnn_native.compile.pipeline import lower

from ..helpers import assert_as_reference, build, change_kernels, lowered_ops, needs, noise


@pytest.fixture(params=["onnxruntime", "tflite"])
def without(request):
    def context(*ops, **options):
        made = needs(request.param, **options)
        change_kernels(made._candidates.first, lambda kernels: {op: kernels[op] for op in kernels.keys() - ops})
        return made

    return context


def branches(b, x):
    """Two branches that each leave the backend, and a path round them."""
    first = b.relu(x, label="before")
    return b.abs(b.sin(first, label="left")) + b.abs(b.log(first + 1, label="right")) + first


def test_one_warning_and_a_reason_for_each_operator(without):
    context = without("sin", "cos", "log")
    with pytest.warns(webnn.FallbackWarning) as caught:
        graph = assert_as_reference(context, branches, noise(8))
    assert len(caught) == 1 and not caught[0].filename.endswith("graph.py")
    own = context._candidates.first.name
    for record in graph.placement:
        fell_back = record.label in ("left", "right")
        assert (record.backend != own, record.reason.startswith("fallback"), record.device) == (*[fell_back] * 2, "cpu")


@pytest.mark.filterwarnings("ignore::webnn_native.FallbackWarning")
def test_as_few_pieces_as_the_dependencies_allow(without):
    context = without("sin", "cos", "log")
    lowered = lower(build(context, branches, noise(8))[0]._live().source.graph, context._candidates.first.target)
    assert [piece.refused for piece in partition(lowered.graph, lowered.refused)] == [False, True, False]


def test_without_fallback_one_error_lists_them_all(without):
    with pytest.raises(webnn.NotSupportedError, match=r"sin \[left\].*log \[right\]"):
        build(without("sin", "cos", "log", fallback=False), branches, noise(8))


@pytest.mark.parametrize("splits", [120, list(range(1, 121))], ids=["by count", "by sizes"])
@pytest.mark.parametrize("native", [True, False])
def test_a_split_into_120(without, splits, native):
    context, x = without(*[] if native else ["split"], fallback=False), noise(2, 7260 if splits != 120 else 240)
    builder = webnn.MLGraphBuilder(context)
    parts = builder.split(builder.input("x", x.shape), splits, axis=1)
    graph = builder.build({f"y{index}": part for index, part in enumerate(parts)})
    assert lowered_ops(graph) == (["split"] if native else ["slice"] * 120)
    expected = np.split(x, splits if splits == 120 else np.cumsum(splits)[:-1], axis=1)
    for found, wanted in zip(context.compute(graph, {"x": x}).values(), expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_long_graph_is_cut_for_a_slow_compiler():
    def chain(b, x):
        skipped = b.neg(x)
        for step in range(20):
            x = b.tanh(x + step / 8)
        return x * skipped

    context = needs("onnxruntime")
    context._candidates.first.most_nodes = 8
    (graph, feeds), (whole, _) = (
        build(context, chain, noise(8)),
        build(reference := needs("reference"), chain, noise(8)),
    )
    np.testing.assert_allclose(context.compute(graph, feeds)["y"], reference.compute(whole, feeds)["y"], atol=1e-6)
    assert len(graph._live().program({}).executable.steps) == 6
    assert {record.backend for record in graph.placement if record.backend} == {"onnxruntime"}


def test_pieces_learn_dynamic_dimensions_that_their_operands_do_not_show():
    def built(context):
        b = webnn.MLGraphBuilder(context)
        x, z = b.input("x", ["n", 4]), b.input("z", ["m", 4])
        y = b.concat([x, z], 0)
        for _ in range(10):
            y = b.reshape(b.softmax(b.reshape(y, [y.shape[0] * 2, 2]), 1), y.shape) * 3
        return b.build({"y": b.slice(y, [0, 0], x.shape), "x": x * 2})

    context, reference = needs("onnxruntime"), needs("reference")
    context._candidates.first.most_nodes = 8
    graph, whole = built(context), built(reference)
    for n, m in (2, 3), (5, 1), (1, 0):
        feeds = {"x": noise(n, 4), "z": noise(m, 4)}
        np.testing.assert_allclose(context.compute(graph, feeds)["y"], reference.compute(whole, feeds)["y"], atol=1e-5)
    assert len(graph._live()._general.executable.steps) > 2
