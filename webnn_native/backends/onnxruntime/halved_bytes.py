"""With float activations, MatMulNBits has a kernel for 4 bits, but dequantises all 8-bit weights at each run.

For one token that takes ten times as long as reading each byte as two 4-bit weights, which gives the same sums.
"""

import numpy as np

from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived, Weight, pack_nibbles
from ...ops import MLOperand
from ...passes.optimize.precision.integers import INT8_ACTIVATIONS
from ...passes.rewriter import Rewriter
from .token_steps import is_token_step


def with_bytes_halved(graph: Graph) -> Graph:
    if not is_token_step(graph):
        return graph
    b, doubled = Rewriter(), dict[Value, MLOperand]()

    def visit(node: Node) -> MLOperand | None:
        if node.op != "_matmul_packed" or node.options["bits"] != 8:
            return None
        x, weights = node.inputs[0], [value.weight for value in node.inputs[1:] if value.weight]
        if node.options["accuracy_level"] == INT8_ACTIVATIONS or len(weights) < len(node.inputs) - 1:
            return None
        columns, blocks, size = weights[0].shape
        if x.shape[-1] != blocks * size:
            return None
        zero_points = weights[2:] or [Weight.copying(np.full((1, blocks), 128, np.uint8), "uint8")]
        halves = (
            Derived(_halves, "as halves", weights[:1], (columns, 2 * blocks, size // 2), "uint8"),
            Derived(
                lambda s: np.hstack([16 * s, s]), "for halves", weights[1:2], (columns, 2 * blocks), node.data_type
            ),
            Derived(
                lambda z: np.broadcast_to(_halves(z), (columns, blocks)),
                "as halves, for each column",
                zero_points,
                (columns, blocks),
                "uint8",
            ),
        )
        packed, scales, zeros = (b.operand(Value.of(weight)) for weight in halves)
        if x not in doubled:
            doubled[x] = b.concat([b.operand(x)] * 2, x.rank - 1)
        return b._matmul_packed(doubled[x], packed, scales, 4, node.options["accuracy_level"], zeros)

    return b.rewrite(graph, visit)


def _halves(values: Array) -> Array:
    """Each row's high halves and then its low ones, two to a byte."""
    rows = values.reshape(len(values), -1)
    return pack_nibbles(np.hstack([rows >> 4, rows & 15])).reshape(rows.shape)
