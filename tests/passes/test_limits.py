"""Whatever `op_support_limits` claims builds without fallback, runs, and agrees with the reference."""

import functools

import pytest

import webnn_native as webnn
from webnn_native.ops import OPERATORS
from webnn_native.tools.parity import cases


@functools.cache
def _context_and_limits(backend):
    context = webnn.create_context(backend=backend, device="cpu", threads=1, fallback=False)
    return context, context.op_support_limits()


@pytest.mark.parametrize("op", OPERATORS)
def test_each_claimed_type_and_rank(backend, op):
    context, limits = _context_and_limits(backend)
    by_type = [cases.samples(op, data_type, limits) for data_type in cases.claimed_types(op, limits)]
    assert by_type and all(by_type)
    samples = [sample for batch in by_type for sample in batch]
    for role, claimed in limits[op].items():
        values = [v for s in samples for own, v in zip(s.node.roles, s.node.inputs) if own == role]
        if values:
            assert {value.data_type for value in values} == set(claimed["data_types"]), role
            assert {value.rank for value in values} >= {*claimed["rank_range"].values()}, role
    assert cases.check(context, samples, half=False) is None
