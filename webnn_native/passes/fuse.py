"""Recognises operators that exporters write out as arithmetic, so that a backend can use its own kernel for them."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..ir.graph import Graph, Node, Origin, Value
from ..ops import MLOperand
from .dead_code import prune
from .rewriter import Rewriter
from .support import Table


class Fused(NamedTuple):
    graph: Graph
    # For each operator that went into a fused one: that one's name, and the operator whose result it gives.
    parts: dict[Origin, tuple[str, Origin]]


def fuse(graph: Graph, table: Table) -> Fused:
    b = Rewriter()
    matcher = _Matcher(graph, b)
    replacements: dict[Node, list[Node]] = {}
    parts: dict[Origin, tuple[str, Origin]] = {}
    # From the end, so that a pattern is met at its last node first, and is taken whole.
    for node in reversed(graph.nodes):
        for pattern in _PATTERNS.get(node.op, ()) if node.origin not in parts else ():
            b.origin, b._nodes, matcher.seen = node.origin, [], [node]
            if pattern(matcher, node) is not None:
                replacements[node] = [*b._nodes[:-1], replace(b._nodes[-1], outputs=node.outputs)]
                parts |= {part.origin: (b._nodes[-1].op, node.origin) for part in matcher.seen}
                break
    nodes = [new for node in graph.nodes for new in replacements.get(node, (node,))]
    fused = prune(Graph(graph.inputs, nodes, graph.outputs))
    kept = {node.origin for node in fused.nodes} - {node.origin for node in replacements}
    return Fused(fused, {origin: part for origin, part in parts.items() if origin not in kept})


class _Matcher:
    def __init__(self, graph: Graph, b: Rewriter) -> None:
        self.b = b
        self.seen: list[Node] = []
        self._producers = {value: node for node in graph.nodes for value in node.outputs}

    def made_by(self, value: Value, op: str) -> Node | None:
        node = self._producers.get(value)
        if node is None or node.op != op:
            return None
        self.seen.append(node)
        return node

    def beside(self, node: Node | None, number: float) -> Value | None:
        """The other operand of a binary node, if the second is `number`, or either is where order does not matter."""
        for other, constant in _orders(node):
            found = _scalar(constant, other)
            if found is not None and math.isclose(
                found, number, rel_tol=1e-3 if other.data_type == "float16" else 1e-6
            ):
                return other
        return None


def _orders(node: Node | None) -> Iterator[tuple[Value, Value]]:
    if node is not None:
        yield node.inputs[0], node.inputs[1]
        if node.op in ("add", "mul"):
            yield node.inputs[1], node.inputs[0]


def _scalar(constant: Value, beside: Value) -> float | None:
    if constant.weight is None or any(size != 1 for size in constant.shape) or constant.rank > beside.rank:
        return None
    return float(constant.weight.array().item())


def _swish(m: _Matcher, node: Node) -> MLOperand | None:
    for x, gate in _orders(node):
        if (sigmoid := m.made_by(gate, "sigmoid")) and sigmoid.inputs[0] is x:
            return m.b._swish(m.b._operand(x))
    return None


def _gelu(m: _Matcher, node: Node) -> MLOperand | None:
    """The product of `x`, 0.5 and `erf(x / sqrt(2)) + 1`, grouped in any way."""
    for inner, outer in _orders(node):
        del m.seen[1:]
        if (product := m.made_by(inner, "mul")) is None:
            continue
        for x, half, gate in itertools.permutations([*product.inputs, outer]):
            del m.seen[2:]
            if _scalar(half, x) != 0.5 or (shifted := m.beside(m.made_by(gate, "add"), 1)) is None:
                continue
            if erf := m.made_by(shifted, "erf"):
                scaled = erf.inputs[0]
                if x in (
                    m.beside(m.made_by(scaled, "div"), math.sqrt(2)),
                    m.beside(m.made_by(scaled, "mul"), math.sqrt(0.5)),
                ):
                    return m.b.gelu(m.b._operand(x))
    return None


def _layer_normalization(m: _Matcher, node: Node) -> MLOperand | None:
    """`(x - mean) / sqrt(variance + epsilon)` over the last axis, and the constant scale and bias that follow it."""
    affine: dict[str, Value] = {}
    current: Node | None = node
    for op, role, before in (("add", "bias", "mul"), ("mul", "scale", "div")):
        if current is not None and current.op == op:
            pair = next(
                ((y, p) for y, p in _orders(current) if p.weight is not None and p.shape == y.shape[-1:] != ()), None
            )
            if pair is None:
                return None
            affine[role], current = pair[1], m.made_by(pair[0], before)
    if current is None or (root := m.made_by(current.inputs[1], "sqrt")) is None:
        return None
    centered = current.inputs[0]
    difference = m.made_by(centered, "sub")
    if difference is None or _mean_of(m, difference.inputs[1]) is not (x := difference.inputs[0]):
        return None
    for variance, constant in _orders(m.made_by(root.inputs[0], "add")):
        epsilon, squares = _scalar(constant, variance), _mean_of(m, variance)
        if epsilon is not None and math.isfinite(epsilon) and squares is not None:
            product = m.made_by(squares, "mul")
            if m.beside(m.made_by(squares, "pow"), 2) is centered or (
                product and product.inputs == (centered, centered)
            ):
                operands = {role: m.b._operand(value) for role, value in affine.items()}
                return m.b.layer_normalization(
                    m.b._operand(x),
                    scale=operands.get("scale"),
                    bias=operands.get("bias"),
                    axes=[x.rank - 1],
                    epsilon=epsilon,
                )
    return None


def _mean_of(m: _Matcher, value: Value) -> Value | None:
    mean = m.made_by(value, "reduce_mean")
    return mean.inputs[0] if mean and mean.options == {"axes": (value.rank - 1,), "keep_dimensions": True} else None


# Keyed by the last operator of the pattern.
_PATTERNS: dict[str, tuple[Callable[[_Matcher, Node], MLOperand | None], ...]] = {
    "add": (_layer_normalization,),
    "div": (_layer_normalization,),
    "mul": (_swish, _gelu, _layer_normalization),
}
