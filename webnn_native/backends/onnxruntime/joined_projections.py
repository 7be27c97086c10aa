"""One matmul for the query, the key and the value. Attention then also parts, turns and caches them in one kernel."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...ir import dims
from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived, Weight
from ...ops import MLOperand
from ...passes.analysis.constants import Constants
from ...passes.optimize.dead_code import without_dead_nodes
from ...passes.rewriter import Rewriter


class _Projection(NamedTuple):
    matmul: Node
    weights: list[Weight]  # The operands after the first.
    bias: Weight | None

    def form(self) -> object:
        """Equal for those that can be joined."""
        matmul = self.matmul
        blocks = self.weights[0].shape[1:] if matmul.op == "_matmul_packed" else None
        return matmul.op, matmul.inputs[0], matmul.roles, dict(matmul.options), blocks, self.bias is None


def with_projections_joined(graph: Graph) -> Graph:
    b, constants = Rewriter(), Constants(graph)
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    makers: dict[Value, Node] = {}

    def maker(value: Value) -> Node | None:
        node = makers.get(value) if readers[value] == 1 else None
        while node is not None and node.op == "reshape":
            node = makers.get(node.inputs[0]) if readers[node.inputs[0]] == 1 else None
        return node

    def projection(value: Value) -> _Projection | None:
        node, bias = maker(value), None
        if node is not None and node.op == "add" and node.inputs[1].shape == value.shape[-1:]:
            bias = node.inputs[1].weight
            node = maker(node.inputs[0]) if bias else None
        if node is None or node.op not in ("matmul", "_matmul_packed") or node.outputs[0].shape[-1] != value.shape[-1]:
            return None
        weights = [weight for operand in node.inputs[1:] if (weight := constants.weight(operand))]
        is_matrix = node.op != "matmul" or node.inputs[1].rank == 2
        return _Projection(node, weights, bias) if is_matrix and len(weights) == len(node.inputs) - 1 else None

    def joined(parts: Sequence[Weight], axis: int) -> MLOperand:
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        how = f"joined along {axis}"
        weight = Derived(lambda *arrays: np.concatenate(arrays, axis), how, parts, tuple(shape), parts[0].data_type)
        return b.operand(Value.of(weight))

    def visit(node: Node) -> Sequence[Value] | None:
        makers.update(dict.fromkeys(node.outputs, node))
        if node.op != "_cached_attention" or "key" not in node.roles:
            return None
        found = [own for role in ("query", "key", "value") if (own := projection(node.input(role)))]
        if len(found) < 3 or any(own.form() != found[0].form() for own in found):
            return None
        matmul, given = found[0].matmul, b.arguments(node)
        columns = zip(matmul.roles[1:], zip(*(own.weights for own in found)))
        operands = {role: joined(parts, int(matmul.op == "matmul")) for role, parts in columns}
        (y,) = b.call(matmul.op, **b.arguments(matmul) | operands)
        if found[0].bias is not None:
            y = y + joined([own.bias for own in found if own.bias], 0)
        del given["key"], given["value"]
        b.call(node.op, **given | {"query": b.reshape(y, [*given["query"].shape[:2], dims.number(y.shape[-1])])})
        b.redirect_last(node.outputs)
        return node.outputs

    return without_dead_nodes(b.rewrite(graph, visit))
