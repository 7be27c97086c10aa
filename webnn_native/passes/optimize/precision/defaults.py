"""What `precision="int8"` and `"int4"` do to each matmul, from the graph alone. See docs/api.md for the errors."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from ....ir.graph import Graph, Node, Value
from ...target import Target
from .weighted import Kind, Weighted

# A rotation costs its block for each input channel, in float32. That is nothing beside a vocabulary.
_BLOCK, _BLOCK_FOR_A_HEAD = 16, 64
_LEAST_ROTATED_DEPTH = 256
_HEAD_WIDENING = 8
# In 4 bits, one in so many of a deep model's matmuls keeps 8 at each end: a layer, in a model of thirty.
_KEPT_AT_EACH_END = 30
_MOVING = ("cast", "identity", "reshape", "slice")


class Choice(NamedTuple):
    precision: str
    rotation: int = 1


def default_choices(
    graph: Graph, found: Mapping[Node, Weighted], precision: str, target: Target
) -> dict[Value, Choice]:
    """By the matmul's result. The others simply take `precision`."""
    matmuls = {n: own for n, own in found.items() if own.kind is Kind.MATMUL and n.origin.precision is None}
    if precision == "int4":
        return {node.outputs[0]: Choice("int8") for node in _too_fragile_for_4_bits(matmuls)}
    if precision != "int8" or "_matmul_dynamic" not in target.kernels:
        return {}
    rounds_whole_rows = not target.rounds_in_blocks(graph)
    makers = {value: node for node in graph.nodes for value in node.outputs}
    blocks = {node: _rotation(own, makers) for node, own in matmuls.items() if rounds_whole_rows or _is_head(own)}
    return {node.outputs[0]: Choice("int8", block) for node, block in blocks.items()}


def _is_head(matmul: Weighted) -> bool:
    return matmul.rows.shape[0] >= _HEAD_WIDENING * matmul.rows.shape[1]


def _rotation(matmul: Weighted, makers: Mapping[Value, Node]) -> int:
    """A language model's outliers come out of its RMS norms and its gates, both of which end in a product."""
    maker, depth = makers.get(matmul.operand), matmul.rows.shape[1]
    while maker is not None and maker.op in _MOVING:
        maker = makers.get(maker.inputs[0])
    block = _BLOCK_FOR_A_HEAD if _is_head(matmul) and depth % _BLOCK_FOR_A_HEAD == 0 else _BLOCK
    has_outliers = maker is not None and (maker.op in ("mul", "_rms_norm") or _is_head(matmul))
    return block if has_outliers and depth >= _LEAST_ROTATED_DEPTH and depth % block == 0 else 1


def _too_fragile_for_4_bits(matmuls: Mapping[Node, Weighted]) -> list[Node]:
    """The first and the last layers, the head, and the keys and values that several heads of queries share."""
    if not (count := len(matmuls) // _KEPT_AT_EACH_END):
        return []
    readers = Counter(own.operand for own in matmuls.values())
    body = [node for node, own in matmuls.items() if not _is_head(own)]
    middle = set(body[count:-count])
    return [
        node
        for node, (_, operand, rows, _) in matmuls.items()
        if node not in middle or (readers[operand] > 1 and 2 * rows.shape[0] <= rows.shape[1])
    ]
