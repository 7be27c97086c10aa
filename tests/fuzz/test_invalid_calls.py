"""A valid call with one argument spoiled either still means something, or raises `TypeError` with its label."""

import contextlib
import inspect
import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import webnn_native as webnn
from webnn_native.ir.data_types import ALL, STORAGE
from webnn_native.ops import OPERATORS
from webnn_native.passes.rewriter import as_list

from .graphs import random_case

_CONTEXT = webnn.create_context(backend="reference")
_NUMBERS = st.sampled_from([-1, 0, 1, 2, 3, 9, 2**31 - 1, 2**31, 2**32, 2**64, 10**400, 0.5, 1e300, math.nan, math.inf])
_SCALARS = _NUMBERS | st.sampled_from([None, True, "", "n", "nhwc", b"2", 1j, object(), np.float32(2), np.int8(1), ...])
_JUNK = (
    _SCALARS
    | st.lists(_NUMBERS, max_size=9)
    | st.lists(_SCALARS | st.lists(_NUMBERS, max_size=2), max_size=4)
    | st.sampled_from([{}, {1: 2}, {1, 2}, np.ones((2, 2)), np.array(1), np.array([1, 2]), np.dtype("float64"), int])
)
_OPERANDS = st.tuples(st.lists(st.integers(1, 4), max_size=6), st.sampled_from(ALL))


def _arguments(builder, node):
    return node.arguments(lambda value: builder.input(f"x{len(builder._inputs)}", value.shape, value.data_type))


@settings(max_examples=settings.default.max_examples * 5)
@given(seed=st.integers(0, 2**32), data=st.data())
def test_a_spoiled_argument(seed, data):
    node = data.draw(st.sampled_from(random_case(random.Random(seed)).graph.nodes))
    for name in list(inspect.signature(getattr(webnn.MLGraphBuilder, node.op)).parameters)[1:-1]:
        builder = webnn.MLGraphBuilder(_CONTEXT)
        arguments = _arguments(builder, node)
        if isinstance(arguments.get(name), webnn.MLOperand) and data.draw(st.booleans()):
            spoiled = builder.input("other", *data.draw(_OPERANDS))
        elif isinstance(arguments.get(name), tuple) and arguments[name] and data.draw(st.booleans()):
            spoiled = list(arguments[name])
            spoiled[data.draw(st.integers(0, len(spoiled) - 1))] = data.draw(_SCALARS)
        else:
            spoiled = data.draw(_JUNK)
        try:
            results = getattr(builder, node.op)(**arguments | {name: spoiled}, label="mine")
        except TypeError as error:
            assert str(error).startswith(f"{node.op} [mine]: "), (name, spoiled)
            results = getattr(builder, node.op)(**arguments)  # The builder is as good as before.
        _runs_if_small(builder, as_list(results))


def _runs_if_small(builder, results):
    """What was accepted has the shape and type that the builder said."""
    sizes = [size for result in results for size in result.shape]
    if (
        not all(isinstance(size, int) and size < 40 for size in sizes)
        or max(math.prod(r.shape) for r in results) > 10**5
    ):
        return
    with contextlib.suppress(TypeError):  # A name that no input has.
        graph = builder.build({f"y{index}": result for index, result in enumerate(results)})
        found = _CONTEXT.compute(graph, {n: np.ones(d.shape, STORAGE[d.data_type]) for n, d in graph.inputs.items()})
        assert [(a.shape, a.dtype) for a in found.values()] == [(r.shape, STORAGE[r.data_type]) for r in results]


@pytest.mark.parametrize("op", OPERATORS)
def test_data_in_place_of_an_operand(op):
    method = getattr(webnn.MLGraphBuilder(_CONTEXT), op)
    required = [p for p in inspect.signature(method).parameters.values() if p.default is p.empty]
    with pytest.raises(TypeError, match=rf"^{op} \[mine\]: .* must be an MLOperand"):
        method(*[np.ones((2, 2), np.float32)] * len(required), label="mine")
