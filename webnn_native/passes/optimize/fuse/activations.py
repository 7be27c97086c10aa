"""Swish, and GELU in both its forms."""

import itertools
import math
from collections.abc import Iterator

from ....ir.graph import Node, Value
from ....ops import MLOperand
from .matcher import Matcher, beside, orders, scalar


def swish(m: Matcher, node: Node) -> MLOperand | None:
    for x, gate in orders(node):
        if (sigmoid := m.made_by(gate, "sigmoid")) and sigmoid.inputs[0] is x:
            return m.b._swish(m.operand(x))
    return None


def gelu(m: Matcher, node: Node) -> MLOperand | None:
    """The gate is `erf(x / sqrt(2))`."""
    for x, scaled in _gated(m, node, "erf"):
        if x in (beside(m.made_by(scaled, "div"), math.sqrt(2)), beside(m.made_by(scaled, "mul"), math.sqrt(0.5))):
            return m.b.gelu(m.operand(x))
    return None


def gelu_tanh(m: Matcher, node: Node) -> MLOperand | None:
    """The gate is `tanh(sqrt(2 / pi) * (x + 0.044715 * x ** 3))`."""
    for x, scaled in _gated(m, node, "tanh"):
        total = beside(m.made_by(scaled, "mul"), math.sqrt(2 / math.pi))
        for linear, cubic in orders(m.made_by(total, "add") if total else None):
            cube = beside(m.made_by(cubic, "mul"), 0.044715)
            if linear is x and cube is not None and _is_cube(m, cube, x):
                return m.b._gelu_tanh(m.operand(x))
    return None


def _gated(m: Matcher, node: Node, op: str) -> Iterator[tuple[Value, Value]]:
    """`x` and `y`, where the node is the product of `x`, 0.5 and `op(y) + 1`, grouped in any way."""
    for inner, outer in orders(node):
        product = m.made_by(inner, "mul")
        for x, half, gate in itertools.permutations([*product.inputs, outer]) if product else ():
            shifted = beside(m.made_by(gate, "add"), 1) if scalar(half, x) == 0.5 else None
            if shifted is not None and (function := m.made_by(shifted, op)):
                yield x, function.inputs[0]


def _is_cube(m: Matcher, value: Value, x: Value) -> bool:
    squares = (m.made_by(square, "mul") for square, other in orders(m.made_by(value, "mul")) if other is x)
    return beside(m.made_by(value, "pow"), 3) is x or any(square and square.inputs == (x, x) for square in squares)
