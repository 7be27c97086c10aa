"""Writes int8 as uint8 with 128 added, which stands for the same numbers.

ONNX Runtime copies a quantise and dequantise pair across an operator that only moves elements. From opset 21 on it then
fails to load the model on x86, if the pair is int8. Our own sessions turn that off, but a file cannot.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...ir import dims
from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived
from ...passes.optimize.dead_code import without_dead_nodes
from ...passes.rewriter import Rewriter

_CROSSED = frozenset({"max_pool2d", "reshape", "reverse", "slice", "transpose"})


def as_unsigned(b: Rewriter, value: Value) -> Value:
    if (weight := value.weight) is not None:
        return Value.of(Derived(lambda array: array.view(np.uint8) ^ 0x80, "unsigned", [weight], weight.shape, "uint8"))
    return b.cast(b.cast(b.operand(value), "int32") + 128, "uint8")._value


def with_unsigned_activations(graph: Graph) -> Graph:
    """If one has to change then all do, since an integer kernel wants one type on both of its sides."""
    if not (copied := _copied_by_the_runtime(graph)):
        return graph
    b, unsigned = Rewriter(), dict[Value, Value]()

    def visit(node: Node) -> Sequence[Value] | None:
        if not _has_int8_steps(node) or (node.inputs[0].weight is not None and node.outputs[0] not in copied):
            return None
        x, scale, zero_point = node.inputs
        if node.op == "dequantize_linear":
            steps = unsigned.get(x) or as_unsigned(b, x)
            return b.keep(node.with_inputs((steps, scale, as_unsigned(b, zero_point))))
        shifted = b.quantize_linear(*map(b.operand, (x, scale, as_unsigned(b, zero_point))))
        signed = b.cast(b.cast(shifted, "int32") - 128, "int8")._value
        unsigned[signed] = shifted._value
        return [signed]

    return without_dead_nodes(b.rewrite(graph, visit))


def _has_int8_steps(node: Node) -> bool:
    return node.op in ("dequantize_linear", "quantize_linear") and node.input("zero_point").data_type == "int8"


def _copied_by_the_runtime(graph: Graph) -> set[Value]:
    """The results of the nodes that it copies. It leaves alone an operator that has a pair on each side."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.outputs.values()})
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    copied = set()
    for node in (node for node in graph.nodes if node.op in _CROSSED):
        sides = [(makers.get(node.inputs[0]), "dequantize_linear")]
        sides += [(reader, "quantize_linear") for reader in readers[node.outputs[0]]]
        found = [side for side, op in sides if side is not None and side.op == op]
        if len(found) < len(sides):
            copied |= {n.outputs[0] for n in found if _has_int8_steps(n) and dims.product(n.input("scale").shape) == 1}
    return copied
