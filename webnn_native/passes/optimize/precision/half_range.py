"""For a runtime that is told to compute float32 in float16, and that rounds the constants itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ....ir.graph import Graph, Node, Value
from ....ir.weights import Weight
from ...legalize import accuracy
from ...rewriter import Rewriter
from ...target import Target

_HALF = np.finfo(np.float16)
# From here on a constant stands for infinity. A smaller one may be data, for an operator that stays in float32.
_LEAST_MASK = 1e9
# Apple's value for a mask. The Neural Engine's softmax mishandles an infinity, and this leaves room for a score.
HIDDEN_IN_FLOAT16 = -40000.0
_BEYOND_FLOAT16 = (accuracy.away_from_overflow, accuracy.below_ten_thousand)


def within_float16(target: Target) -> Target:
    """The guards for values near the ends of float32 go too. Their own constants would be infinite or 0."""
    kernels = {
        op: replace(support, guard=None) if support.guard in _BEYOND_FLOAT16 else support
        for op, support in target.kernels.items()
    }
    return replace(target, kernels=kernels, late_passes=(with_finite_masks, *target.late_passes))


def with_finite_masks(graph: Graph) -> Graph:
    """A mask of -3e38 must not become infinite, or 0 times it is NaN. Nor may an epsilon become 0."""
    b = Rewriter()

    def visit(node: Node) -> Sequence[Value] | None:
        if node.op not in ("add", "mul", "sub", "where") or node.data_type != "float32":
            return None
        return b.keep(node.with_inputs(tuple(_held(value, is_added=node.op == "add") for value in node.inputs)))

    return b.rewrite(graph, visit)


def _held(value: Value, is_added: bool) -> Value:
    if value.weight is None or value.data_type != "float32":
        return value
    array = value.weight.array()
    if is_added and array.size == 1 and 0 < array.item() < _HALF.smallest_subnormal:
        return Value.of(Weight.copying(np.full_like(array, _HALF.smallest_subnormal), "float32"))
    masks = np.isfinite(array) & (np.abs(array) >= _LEAST_MASK)
    if not masks.any():
        return value
    return Value.of(Weight.copying(np.where(masks, np.copysign(_HALF.max, array), array), "float32"))
