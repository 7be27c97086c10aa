"""A language model's step has few rows. For those, MatMulNBits is twice as fast as our own rounding of each row.

It also rounds activations in blocks, which keeps an outlier from coarsening its whole row.
"""

import math

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived
from ...ops import MLOperand
from ...passes.optimize.precision.integers import INT8_ACTIVATIONS
from ...passes.rewriter import Rewriter

_LEAST_BLOCK, _LARGEST_BLOCK = 32, 128


def is_token_step(graph: Graph) -> bool:
    return any(node.op == "_cached_attention" for node in graph.nodes)


def with_int8_in_blocks(graph: Graph) -> Graph:
    if not is_token_step(graph):
        return graph
    b = Rewriter()

    def visit(node: Node) -> MLOperand | None:
        if node.op != "_matmul_dynamic" or node.inputs[1].data_type != "int8":
            return None
        x, (rows, scales) = node.inputs[0], (value.weight for value in node.inputs[1:])
        if rows is None or scales is None or (block := math.gcd(rows.shape[1], _LARGEST_BLOCK)) < _LEAST_BLOCK:
            return None
        shape = (rows.shape[0], rows.shape[1] // block)
        packed = Derived(lambda array: array.view(np.uint8) ^ 0x80, "unsigned", [rows], (*shape, block), "uint8")
        repeated = Derived(lambda array: array.repeat(shape[1], 1), "for each block", [scales], shape, "float32")
        left, right, factors = map(b.operand, (x, Value.of(packed), Value.of(repeated)))
        return b._matmul_packed(left, right, factors, 8, INT8_ACTIVATIONS)

    return b.rewrite(graph, visit)
