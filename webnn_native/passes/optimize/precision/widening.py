"""Keeps a float16 model's values in float32 between its operators, on a target that computes in float32 anyway.

ONNX Runtime does the same, so it is what the model was checked on, and the casts would cost as much as the rest. Graphs
from the builder are still rounded after each operator, as WebNN's types say, and so is a cast that a model has itself.
"""

from collections.abc import Sequence

from ....ir.graph import Graph, Node, Value
from ....ops import MLOperand
from ...analysis.constants import Constants
from ...rewriter import Rewriter
from ...target import Target
from ..dead_code import without_dead_nodes

# A lookup would widen its whole table, and in quantisation the type is a part of the meaning.
_KEEPING_TYPES = ("cast", "dequantize_linear", "gather", "gather_elements", "gather_nd", "quantize_linear")


def widen_float16(graph: Graph, target: Target) -> Graph:
    def widens(node: Node) -> bool:
        if node.op == "_cached_attention" and node.op in target.kernels and target.kernels[node.op].covers(node):
            return False  # Its cache could not stay in place between casts.
        return node.origin.imported and node.op not in _KEEPING_TYPES and node.data_type == "float16"

    product = target.kernels.get("matmul")
    if product is None or "float16" in product.types or not any(map(widens, graph.nodes)):
        return graph
    b, constants = Rewriter(), Constants(graph)
    wide: dict[Value, MLOperand] = {}

    def widened(value: Value) -> MLOperand:
        if value.data_type == "float16" and value not in wide:
            wide[value] = b.cast(b.operand(value), "float32")
        return wide.get(value) or b.operand(value)

    def visit(node: Node) -> Sequence[MLOperand] | None:
        if not widens(node) or constants.weight(node.outputs[0]) is not None:
            return None
        results = b.call(node.op, **node.arguments(widened))
        return [b.cast_back(result, value.data_type, wide) for result, value in zip(results, node.outputs)]

    return without_dead_nodes(b.rewrite(graph, visit))
