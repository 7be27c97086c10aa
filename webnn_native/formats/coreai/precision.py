"""Computes float32 in float16, where that is allowed. Core AI keeps to the types that a function is written in."""

from collections.abc import Container, Mapping, Sequence

import numpy as np

from ...ir.graph import Graph, Node, Origin, Value
from ...ir.weights import Derived, Weight
from ...ops import MLOperand
from ...passes.optimize.dead_code import without_dead_nodes
from ...passes.optimize.precision.half_operators import computed_in_float16
from ...passes.optimize.precision.half_range import HIDDEN_IN_FLOAT16, with_finite_masks
from ...passes.rewriter import Rewriter

_HALF = np.finfo(np.float16)


def halved_operators(graph: Graph, keep_widened: bool) -> set[Origin]:
    """An operator stays in float32 if float16 cannot hold its constants."""
    unfit = {node.origin for node in with_finite_masks(graph).nodes if not _constants_fit(node)}
    return computed_in_float16(graph, keep_widened) - unfit


def _constants_fit(node: Node) -> bool:
    for role, value in zip(node.roles, node.inputs):
        if value.weight is None or value.data_type != "float32" or role == "mask":
            continue
        array = value.weight.array()
        if max(-array.min(), array.max()) > _HALF.max and (np.abs(array[np.isfinite(array)]) > _HALF.max).any():
            return False
        is_step = role == "scale" and node.op.endswith("quantize_linear") and node.inputs[0].weight is None
        if is_step and array.min() < _HALF.smallest_normal:
            return False
    return True


def in_float16(graph: Graph, operators: Container[Origin], states: Mapping[str, str]) -> Graph:
    """Inputs and outputs keep their types, but for the `states`, which never leave the runtime between runs."""
    b, graph = Rewriter(), with_finite_masks(graph)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    halved_states = {
        output: name
        for output, name in states.items()
        if graph.inputs[name].data_type == "float32" and makers[graph.outputs[output]].origin in operators
    }
    held = {name: Value(graph.inputs[name].shape, "float16") for name in halved_states.values()}
    halves = {graph.inputs[name]: b.operand(value) for name, value in held.items()}

    def half(value: Value) -> MLOperand:
        if value.data_type == "float32" and value not in halves:
            weight = value.weight
            halves[value] = b.cast(b.operand(value), "float16") if weight is None else b.operand(_rounded(weight))
        return halves.get(value) or b.operand(value)

    def visit(node: Node) -> Sequence[MLOperand] | None:
        if node.op == "cast" and (node.data_type, node.outputs[0].data_type) == ("float16", "float32"):
            return [b.cast_back(b.operand(node.inputs[0]), "float32", halves)]
        if node.op == "cast" or node.origin not in operators or all(v.data_type != "float32" for v in node.inputs):
            return None
        arguments = node.arguments(half)
        if (mask := arguments.get("mask")) is not None:
            arguments["mask"] = b.max(mask, b.constant(HIDDEN_IN_FLOAT16, "float16"))
        return [b.cast_back(y, value.data_type, halves) for y, value in zip(b.call(node.op, **arguments), node.outputs)]

    rewritten = b.rewrite(graph, visit)
    outputs = {**rewritten.outputs, **{name: halves[rewritten.outputs[name]]._value for name in halved_states}}
    return without_dead_nodes(Graph({**graph.inputs, **held}, rewritten.nodes, outputs))


def _rounded(weight: Weight) -> Value:
    def rounded(array: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):  # A mask may.
            return array.astype(np.float16)

    return Value.of(Derived(rounded, "halved", [weight], weight.shape, "float16"))
