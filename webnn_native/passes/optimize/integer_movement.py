"""Lets quantised values stay integers through reshapes and transposes, which importers and the change of layout add.

An integer kernel is found only right between a dequantise and a quantise. Moving data changes no value, so a further
pair with the same parameters, on either side of a move, changes no result.
"""

from collections import defaultdict
from dataclasses import replace

from ...ir.data_types import BYTES
from ...ir.graph import Graph, Node, Value
from ...ops import MLOperand
from ..analysis.constants import derived_results
from ..analysis.quantization import Quantization, quantization_of
from ..rewriter import Rewriter
from .dead_code import prune

_MOVES = ("reshape", "transpose")


def quantize_movement(graph: Graph) -> Graph:
    graph = _move_weights_as_integers(graph)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    readers: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.outputs.values()})
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)
    # The values that are, or may as well be, rounded: each with the node that has the parameters.
    rounded: dict[Value, Node] = {}
    for node in filter(_is_per_tensor, graph.nodes):
        if node.op == "dequantize_linear":
            rounded[node.outputs[0]] = node
            continue
        value = node.inputs[0]
        while (maker := makers.get(value)) and len(readers[value]) == 1:
            if maker.op not in _MOVES:
                if maker.op != "dequantize_linear" and len(maker.outputs) == 1:
                    rounded[value] = node
                break
            value = maker.inputs[0]
    for node in graph.nodes:
        if node.op in _MOVES and node.inputs[0] in rounded:
            rounded[node.outputs[0]] = rounded[node.inputs[0]]

    b = Rewriter()
    dequantized: dict[Value, Node] = {}

    def visit(node: Node) -> MLOperand | None:
        result = node.outputs[0]
        if node.op == "dequantize_linear":
            dequantized[result] = node
        elif node.op == "quantize_linear" and _undoes(node, dequantized.get(node.inputs[0])):
            return b.operand(dequantized[node.inputs[0]].inputs[0])
        elif result in rounded and not all(reader and reader.op == "quantize_linear" for reader in readers[result]):
            shape, source = (1,) * result.rank, rounded[result]
            parameters = [b.operand(Value.of(v.weight.reshaped(shape))) for v in source.inputs[1:] if v.weight]
            return b.dequantize_linear(b.quantize_linear(b.operand(b.keep(node)[0]), *parameters), *parameters)
        return None

    return prune(b.rewrite(graph, visit))


def _is_per_tensor(node: Node) -> bool:
    if node.op not in ("quantize_linear", "dequantize_linear") or node.inputs[0].weight:
        return False
    found = quantization_of(node)
    return found is not None and found.per_tensor and node.inputs[2].data_type in BYTES


def _undoes(quantize: Node, dequantize: Node | None) -> bool:
    if dequantize is None or not _is_per_tensor(quantize) or dequantize.data_type != quantize.outputs[0].data_type:
        return False
    first, second = quantization_of(dequantize), quantization_of(quantize)
    return first is not None and second is not None and first.equals(second)


def _move_weights_as_integers(graph: Graph) -> Graph:
    """Where the output channels stay first, as when the filter of a 1-D convolution is made that of a 2-D one."""
    b = Rewriter()
    weights: dict[Value, tuple[Node, Quantization]] = {}

    def note(node: Node) -> None:
        is_weight = node.op == "dequantize_linear" and node.inputs[0].weight and node.data_type in BYTES
        if is_weight and (found := quantization_of(node)) is not None and found.axis == 0:
            weights[node.outputs[0]] = node, found

    def visit(node: Node) -> MLOperand | None:
        note(node)
        if node.op not in _MOVES or node.inputs[0] not in weights:
            return None
        (source, found), result = weights[node.inputs[0]], node.outputs[0]
        if result.rank < 2 or result.shape[0] != node.inputs[0].shape[0] or node.options.get("permutation", (0,))[0]:
            return None
        on_integers = replace(node, inputs=source.inputs[:1], outputs=(Value(result.shape, source.data_type),))
        moved = derived_results(on_integers, [source.inputs[0].weight])
        if moved is None:
            return None
        shape = (-1,) + (1,) * (result.rank - 1)
        zero_points = b.constant(found.zero_points.reshape(shape).astype(source.data_type))
        y = b.dequantize_linear(b.operand(Value.of(moved[0])), b.constant(found.scales.reshape(shape)), zero_points)
        note(b.nodes[-1])
        return y

    return prune(b.rewrite(graph, visit))
