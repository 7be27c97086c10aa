"""Each shared decomposition, run by the reference's kernels, gives what the operator's own kernel gives."""

import contextlib
import random

import numpy as np
import pytest

from webnn_native import kernels
from webnn_native.ir.graph import Value
from webnn_native.ir.weights import Weight
from webnn_native.ops import OPERATORS
from webnn_native.ops.ir_builder import IRBuilder
from webnn_native.passes.legalize.decompositions import DECOMPOSITIONS
from webnn_native.passes.legalize.ranks import at_other_rank
from webnn_native.passes.legalize.types import at_other_type
from webnn_native.passes.rewriter import Rewriter, as_list

from ..fuzz import calls
from ..fuzz.graphs import Maker
from ..fuzz.oracle import Unspecified


def _rewritten(rewrite, node, inputs, layout="nchw"):
    """The results of the nodes that `rewrite` makes, or None if it does not apply."""
    b = Rewriter()
    b.origin, b.layout = node.origin, layout
    try:
        results = rewrite(b, node)
    except TypeError:
        return None
    if results is None:
        return None
    arrays = dict(zip(node.inputs, inputs))

    def read(value):
        return arrays[value] if value.weight is None else value.weight.array()

    for made in b.nodes:
        arrays.update(zip(made.outputs, kernels.evaluate(made, [read(value) for value in made.inputs])))
    return [np.asarray(read(result._value)) for result in as_list(results)]


@pytest.fixture(scope="module")
def random_calls():
    """By operator: nodes, each with its inputs and the estimates of its results."""
    found = {}
    for seed in range(14):
        for index, call in enumerate(calls.CALLS):
            maker = Maker(random.Random(seed * 1000 + index), named=False)
            with contextlib.suppress(TypeError, Unspecified):
                call(maker)
            for node in maker._nodes:
                known = [maker._known[v] if v.weight is None else None for v in node.inputs]
                inputs = [v.weight.array() if k is None else k.array for v, k in zip(node.inputs, known)]
                found.setdefault(node.op, []).append((node, inputs, [maker._known[v] for v in node.outputs]))
    return found


def _check(rewrite, samples):
    applied = 0
    for node, inputs, estimates in samples:
        # The legaliser widens float16 before it decomposes, so that nothing overflows in between.
        if rewrite is not at_other_type and any(value.data_type == "float16" for value in node.inputs):
            continue
        for layout in ("nchw", "nhwc") if "conv" in node.op or "pool" in node.op else ("nchw",):
            if (results := _rewritten(rewrite, node, inputs, layout)) is not None:
                applied += 1
                assert all(wanted.admits(result) for wanted, result in zip(estimates, results, strict=True)), node
    return applied


def test_the_random_calls_reach_every_operator(random_calls):
    assert random_calls.keys() == set(OPERATORS)


@pytest.mark.parametrize("op", [op for op in OPERATORS if op in DECOMPOSITIONS])
def test_decompositions(random_calls, op):
    assert sum(_check(rewrite, random_calls[op]) for rewrite in DECOMPOSITIONS[op]) or op == "expand"


@pytest.mark.parametrize("rewrite", [at_other_type, at_other_rank])
def test_other_types_and_ranks(random_calls, rewrite):
    assert sum(_check(rewrite, samples) for samples in random_calls.values()) > 100


def _private_calls():
    rng = np.random.default_rng(0)
    x, packed = rng.normal(size=(3, 20)).astype(np.float32), rng.integers(0, 256, (5, 2, 8), np.uint8)
    scales = rng.uniform(0.1, 1, (5, 2)).astype(np.float32)
    yield "_swish", {"input": x}
    yield "_last_positions", {"input": np.int32([4, 1, 4, 0]), "count": 6}
    yield "_dynamic_quantize", {"input": x}
    yield "_top_k", {"input": x, "k": 2, "axis": 0, "largest": False}
    yield "_top_k", {"input": np.int32([[-(2**31), 4, 4, 2**31 - 1]]), "k": 3, "axis": 1, "largest": False}
    for zero_points in ({}, {"zero_points": packed[:, 0, :1].copy()}):
        yield "_matmul_packed", {"a": x, "b": packed, "scales": scales, "bits": 4, "accuracy_level": 0, **zero_points}
    for stored in (np.uint8, np.int8):
        factors = {"a": packed[0], "b": packed[:, 1].T.astype(stored, order="C")}
        yield (
            "_matmul_integer",
            factors | {"a_zero_point": np.array(9, np.uint8), "b_zero_point": np.arange(5, dtype=stored)},
        )


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize(("op", "arguments"), list(_private_calls()))
def test_private_decompositions(op, arguments, constant):
    b = IRBuilder()
    arrays = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
    operands = {
        name: b.operand(Value.of(Weight.copying(array, array.dtype.name)))
        if constant and index
        else b.input(name, array.shape, array.dtype)
        for index, (name, array) in enumerate(arrays.items())
    }
    getattr(b, op)(**arguments | operands)
    (node,) = b.nodes
    inputs = [arrays[role] for role in node.roles]
    outcomes = [found for rewrite in DECOMPOSITIONS[op] if (found := _rewritten(rewrite, node, inputs)) is not None]
    assert outcomes
    for results in outcomes:
        for result, expected in zip(results, kernels.evaluate(node, inputs), strict=True):
            np.testing.assert_allclose(
                result, expected, rtol=1e-5 * (expected.dtype.kind == "f"), atol=1e-5, strict=True
            )
