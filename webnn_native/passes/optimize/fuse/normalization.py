"""Layer normalisation and RMS normalisation, over the last axis."""

import math

from ....ir.graph import Node, Value
from ....ops import MLOperand
from .matcher import Matcher, beside, orders, scalar


def layer_normalization(m: Matcher, node: Node) -> MLOperand | None:
    """`(x - mean) / sqrt(variance + epsilon)`, and the constant scale and bias that follow it."""
    affine: dict[str, MLOperand] = {}
    current: Node | None = node
    for op, role, before in (("add", "bias", "mul"), ("mul", "scale", "div")):
        if current is not None and current.op == op:
            if (pair := _with_parameter(current)) is None:
                return None
            affine[role], current = m.operand(pair[1]), m.made_by(pair[0], before)
    if (found := _over_root_mean_square(m, current)) is None:
        return None
    centered, epsilon = found
    difference = m.made_by(centered, "sub")
    if difference is None or _mean_of(m, difference.inputs[1]) is not (x := difference.inputs[0]):
        return None
    scale, bias = affine.get("scale"), affine.get("bias")
    return m.b.layer_normalization(m.operand(x), scale=scale, bias=bias, axes=[x.rank - 1], epsilon=epsilon)


def rms_norm(m: Matcher, node: Node) -> MLOperand | None:
    """`x / sqrt(mean(x ** 2) + epsilon)`, and the constant scale that follows it."""
    pair = _with_parameter(node) if node.op == "mul" else None
    if pair is None:
        return None
    found = _over_root_mean_square(m, m.made_by(pair[0], "div", "mul"))
    return found and m.b._rms_norm(m.operand(found[0]), m.operand(pair[1]), found[1])


def _with_parameter(node: Node) -> tuple[Value, Value] | None:
    return next(((x, p) for x, p in orders(node) if p.weight is not None and p.shape == x.shape[-1:] != ()), None)


def _over_root_mean_square(m: Matcher, node: Node | None) -> tuple[Value, float] | None:
    """`x` and `epsilon`, if the node is `x / sqrt(mean(x ** 2) + epsilon)`."""
    for x, factor in orders(node):
        divisor = factor if node and node.op == "div" else _inverse_of(m, factor)
        root = divisor and m.made_by(divisor, "sqrt")
        for mean, constant in orders(m.made_by(root.inputs[0], "add") if root else None):
            epsilon, squares = scalar(constant, mean), _mean_of(m, mean)
            if epsilon is not None and math.isfinite(epsilon) and squares is not None:
                product = m.made_by(squares, "mul")
                if beside(m.made_by(squares, "pow"), 2) is x or (product and product.inputs == (x, x)):
                    return x, epsilon
    return None


def _inverse_of(m: Matcher, value: Value) -> Value | None:
    node = m.made_by(value, "reciprocal", "div")
    return node.inputs[-1] if node and (node.op == "reciprocal" or scalar(*node.inputs) == 1) else None


def _mean_of(m: Matcher, value: Value) -> Value | None:
    mean = m.made_by(value, "reduce_mean")
    return mean.inputs[0] if mean and mean.options == {"axes": (value.rank - 1,), "keep_dimensions": True} else None
