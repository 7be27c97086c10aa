"""Rotary position embedding: `x * cos + concat(-second half, first half) * sin`."""

import numpy as np

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ir.graph import Node, Value
from ....ops import MLOperand
from .matcher import Matcher, orders, scalar

_MAX_STEPS_BACK = 16


def rotary(m: Matcher, node: Node) -> MLOperand | None:
    if node.data_type not in FLOATS or node.outputs[0].rank != 4:
        return None
    for straight, turned in orders(node):
        for x, cos in orders(m.made_by(straight, "mul")):
            for swapped, sin in orders(m.made_by(turned, "mul")):
                if x.shape == node.outputs[0].shape and _is_half_turn(m, swapped, x):
                    return _rewritten(m, x, cos, sin)
    return None


def _rewritten(m: Matcher, x: Value, cos: Value, sin: Value) -> MLOperand | None:
    b, (batch, _, length, width) = m.b, x.shape
    half = dims.number(width) // 2
    shape = (1,) * (4 - cos.rank) + cos.shape
    if sin.shape != cos.shape or shape[1:] != (1, length, width) or shape[0] not in (1, batch):
        return None
    # What is made from the angles alone is the same in every layer, and so is computed once.
    if m.has_kernel("_rotary") and _has_equal_halves(m, cos) and _has_equal_halves(m, sin):
        rows = shape[0] * length
        tables = [b.slice(b.reshape(m.operand(table), [rows, width]), [0, 0], [rows, half]) for table in (cos, sin)]
        positions = b.expand(b.reshape(b._arange(rows), [shape[0], length]), [batch, length])
        return b._rotary(m.operand(x), positions, tables[0], tables[1])
    first, second = b.split(m.operand(x), 2, axis=3)
    signed = m.operand(sin) * np.repeat([-1.0, 1.0], half)
    return m.operand(x) * m.operand(cos) + b.concat([second, first], 3) * signed


def _is_half_turn(m: Matcher, value: Value, x: Value) -> bool:
    joined, width = m.made_by(value, "concat"), x.shape[3]
    if joined is None or joined.options["axis"] != 3 or len(joined.inputs) != 2 or not isinstance(width, int):
        return False
    negated = m.made_by(joined.inputs[0], "neg")
    return negated is not None and _is_half(m, negated.inputs[0], x, 1) and _is_half(m, joined.inputs[1], x, 0)


def _is_half(m: Matcher, value: Value, x: Value, index: int) -> bool:
    node, half = m.made_by(value, "slice", "split"), value.shape[3]
    if node is None or node.inputs[0] is not x or (*value.shape[:3], 2 * half) != x.shape:
        return False
    if node.op == "split":
        return len(node.outputs) == 2 and node.outputs[index] is value
    return node.options["starts"] == (0, 0, 0, index * half) and node.options["strides"] == (1, 1, 1, 1)


def _has_equal_halves(m: Matcher, value: Value) -> bool:
    """Whether the two halves of the last axis are sure to be the same, as they are when both turn by one angle."""
    for _ in range(_MAX_STEPS_BACK):
        if value.weight is not None:
            first, second = np.split(value.weight.array(), 2, axis=-1)
            return np.array_equal(first, second)
        if (node := m.producers.get(value)) is None or not node.inputs:
            return False
        source, last = node.inputs[0], value.rank - 1
        if node.op == "concat":
            return node.options["axis"] == last and node.inputs == (source, source)
        keeps_rows = (
            node.op in ("cast", "cos", "expand", "reshape", "sin", "slice")
            or (node.op == "mul" and scalar(node.inputs[1], source) is not None)
            or (node.op == "gather" and node.options["axis"] < source.rank - 1)
            or (node.op == "transpose" and node.options["permutation"][last] == last)
        )
        if not keeps_rows or source.shape[-1:] != value.shape[-1:]:
            return False
        value = source
    return False
