"""Checks what `op_support_limits` claims for Core ML against the reference.

Run as a module, it checks every claim on each device that is named.
"""

import sys

import numpy as np

import webnn_native as webnn
from webnn_native.formats.mil.table import CORE_ML_TARGET
from webnn_native.ir.data_types import FLOATS, INTEGER_RANGE, STORAGE
from webnn_native.ops import OPERATORS
from webnn_native.passes.legalize.limits import supported_samples
from webnn_native.tools.parity.replay import rebuild

from . import simulation

_POSITIVE_INPUT = ("log", "sqrt", "reduce_log_sum")


def _data(rng, node, role, value):
    if value.data_type in FLOATS:
        unsigned = role == "variance" or node.op in _POSITIVE_INPUT or (node.op, role) == ("pow", "a")
        unsigned |= node.op == "cast" and node.outputs[0].data_type.startswith("u")
        return rng.uniform(0.25, 1.5, value.shape) * (1 if unsigned else rng.choice([-1, 1], value.shape))
    lowest, highest = INTEGER_RANGE[value.data_type]
    if role == "indices" or role == "condition" or node.op.startswith("logical"):
        return rng.integers(max(lowest, -9), 3, value.shape)
    # Large enough for a detour through float16 to show, and within the limits that keep int32 exact.
    exact = node.op not in ("mul", "pow", "prelu", "reduce_product", "reduce_sum_square") and "sum" not in node.op
    limit = 4096 if exact and node.op != "reduce_l1" else 1 if node.op == "reduce_product" else 5
    return rng.integers(max(lowest, -limit), min(highest, limit), value.shape, endpoint=True)


def check(context, graph, seed=0):
    (node,), rng = graph.nodes, np.random.default_rng(seed)
    roles = dict(zip(node.inputs, node.roles))
    feeds = {
        name: np.asarray(_data(rng, node, roles.get(value), value), STORAGE[value.data_type])
        for name, value in graph.inputs.items()
    }
    reference = webnn.create_context(backend="reference")
    actual, expected = (each.compute(rebuild(each, graph), feeds) for each in (context, reference))
    what = f"{node.op} of {[(value.data_type, value.shape) for value in node.inputs]} with {dict(node.options)}"
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            tolerance = 4e-3 if wanted.dtype == np.float16 else 1e-5
            np.testing.assert_allclose(actual[name], wanted, tolerance, tolerance, err_msg=what, strict=True)
        else:
            np.testing.assert_array_equal(actual[name], wanted, err_msg=what, strict=True)


def count_faults(device):
    context, faults, count = simulation.context(device), 0, 0
    for op in OPERATORS:
        for graph in supported_samples(op, CORE_ML_TARGET):
            count += 1
            try:
                check(context, graph)
            except Exception as error:
                faults += 1
                print(f"{op}: {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
    print(f"{count - faults} of {count} claims hold on the {device.upper()}")
    return faults


if __name__ == "__main__":
    raise SystemExit(sum(map(count_faults, sys.argv[1:] or ["cpu"])) > 0)
