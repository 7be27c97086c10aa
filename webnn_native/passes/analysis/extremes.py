"""Where a mask, which is an infinity or a number near the ends of float32, can get to."""

from collections.abc import Sequence

import numpy as np

from ...ir.data_types import FLOATS
from ...ir.graph import Node, Value

_LEAST_EXTREME = 1e20
_MAX_READ_BYTES = 1 << 20  # A larger constant is not read, and so may hold anything.

# Their results are bounded, or are a network's own activations, which get so far only once it has diverged.
_MODERATE = frozenset(
    {"conv2d", "conv_transpose2d", "gemm", "matmul", "_conv2d_dynamic", "_matmul_dynamic", "_matmul_packed"}
    | {"batch_normalization", "instance_normalization", "layer_normalization", "_attention", "_rms_norm"}
    | {"dequantize_linear", "gru", "lstm", "sigmoid", "softmax", "tanh"}
)
_WITH_A_POLE = frozenset({"div", "exp", "log", "pow", "reciprocal", "reduce_log_sum", "tan"})


def may_be_extreme(value: Value, nodes: Sequence[Node]) -> bool:
    """Whether an input, a constant or a pole can put a mask into `value`, which one of `nodes` makes."""
    pending = {value}
    for node in reversed(nodes):
        if pending.isdisjoint(node.outputs):
            continue
        pending.difference_update(node.outputs)
        # The origin tells of an operator that has been decomposed.
        if node.op not in _MODERATE and node.origin.op not in _MODERATE:
            if _makes_extremes(node):
                return True
            pending.update(x for x in node.inputs if x.weight is None and x.data_type in FLOATS)
        if not pending:
            return False
    return True


def _makes_extremes(node: Node) -> bool:
    if node.op in _WITH_A_POLE and not (node.op == "div" and node.inputs[1].weight is not None):
        return True
    if node.op == "pad" and abs(node.options["value"]) >= _LEAST_EXTREME:
        return True
    weights = [x.weight for x in node.inputs if x.weight is not None and x.data_type in FLOATS]
    return any(w.nbytes > _MAX_READ_BYTES or (np.abs(w.array()) >= np.float32(_LEAST_EXTREME)).any() for w in weights)
