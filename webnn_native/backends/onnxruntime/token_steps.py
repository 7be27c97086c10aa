"""A language model's step has few rows. For those, MatMulNBits is twice as fast as our own rounding of each row.

It also rounds activations in blocks, which keeps an outlier from coarsening its whole row.
"""

from ...ir.graph import Graph, Node
from ...ops import MLOperand
from ...passes.optimize.precision.integers import INT8_ACTIVATIONS, IntegerWeights
from ...passes.optimize.precision.packing import packed_matmul
from ...passes.rewriter import Rewriter


def is_token_step(graph: Graph) -> bool:
    return any(node.op == "_cached_attention" for node in graph.nodes)


def with_integers_in_blocks(graph: Graph) -> Graph:
    if not is_token_step(graph):
        return graph
    b = Rewriter()

    def visit(node: Node) -> MLOperand | None:
        if node.op != "_matmul_dynamic" or node.inputs[1].data_type == "uint8":
            return None
        x, (rows, scales) = node.inputs[0], (value.weight for value in node.inputs[1:])
        if rows is None or scales is None:
            return None
        return packed_matmul(b, b.operand(x), IntegerWeights(rows, scales), INT8_ACTIVATIONS)

    return b.rewrite(graph, visit)
