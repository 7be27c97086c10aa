"""Folds rearrangements of large weights without doing them yet, for a backend that writes its weights to a file.

Each is computed when its bytes are asked for and is not kept, so only one of them is in memory at a time.
"""

import functools

import numpy as np

from .. import kernels
from ..ir.data_types import FLOATS, Array
from ..ir.graph import Graph, Node, Value
from ..ir.weights import Weight

_REARRANGING = frozenset({"concat", "reshape", "reverse", "slice", "split", "transpose"})
_MAX_CHAIN = 8  # Reading the result runs the whole chain again, by recursion.


def fold_when_read(graph: Graph) -> Graph:
    constants: dict[Value, Value] = {}
    depths: dict[Value, int] = {}
    nodes = []
    for original in graph.nodes:
        node = original.with_inputs(tuple(constants.get(value, value) for value in original.inputs))
        depth = 1 + max((depths.get(value, 0) for value in original.inputs), default=0)
        rearranges = node.op in _REARRANGING or (
            node.op == "cast" and node.data_type in FLOATS and node.outputs[0].data_type in FLOATS
        )
        if not rearranges or depth > _MAX_CHAIN or any(value.weight is None for value in node.inputs):
            nodes.append(node)
            continue
        for index, value in enumerate(node.outputs):
            constants[value] = Value.of(Weight(functools.partial(_bytes, node, index), value.sizes, value.data_type))
            depths[value] = depth
    return Graph(graph.inputs, nodes, {name: constants.get(value, value) for name, value in graph.outputs.items()})


def _bytes(node: Node, index: int) -> Array:
    result = kernels.evaluate(node, [value.weight.array() for value in node.inputs if value.weight is not None])[index]
    return np.ascontiguousarray(result).reshape(-1).view(np.uint8)
