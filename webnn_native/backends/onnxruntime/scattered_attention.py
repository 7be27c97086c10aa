"""Attention with a float32 cache on CUDA, whose own kernel has only float16.

A scatter that is bound to the memory of its input writes only the new rows, so the cache still stays in place.
"""

import functools
from collections.abc import Sequence

from ...ir import dims
from ...ir.dims import Dim
from ...ir.graph import Graph, Node, Value
from ...ops import MLOperand
from ...passes.legalize.decompositions.transformer import (
    attend,
    causal_mask,
    heads_together,
    new_positions,
    unpacked,
)
from ...passes.rewriter import Rewriter


def with_float32_attention_in_parts(graph: Graph) -> Graph:
    b = Rewriter()

    # What follows from the positions alone is made once for all layers.
    @functools.cache
    def positions(last: Value, length: Dim) -> MLOperand:
        return new_positions(b, b.operand(last), length)

    @functools.cache
    def slots(last: Value, shape: dims.Shape) -> MLOperand:
        return b.expand(b.reshape(positions(last, shape[2]), [shape[0], 1, shape[2], 1]), shape)

    @functools.cache
    def mask(last: Value, length: Dim, capacity: Dim, window: int | None) -> MLOperand:
        return causal_mask(b, positions(last, length), capacity, None, "float32", window)

    def visit(node: Node) -> Sequence[MLOperand] | None:
        if node.op != "_cached_attention" or node.data_type != "float32":
            return None
        given, last = b.arguments(node), node.input("last_positions")
        operands = given["query"], given.get("key"), given.get("value")
        query, key, value = unpacked(b, *operands, given["heads"], given["key_heads"])
        length = query.shape[2]
        if "cos" in given:
            turning = positions(last, length), given["cos"], given["sin"], given["interleaved"]
            query, key = b._rotary(query, *turning), b._rotary(key, *turning)
        keys, values = (
            b.scatter_elements(given[past], slots(last, new.shape), new, axis=2)
            for past, new in (("past_key", key), ("past_value", value))
        )
        visible = mask(last, length, given["capacity"], given["window"])
        mixed = attend(b, query, [keys], [values], given["scale"], visible, given["softcap"])
        return heads_together(b, mixed), keys, values

    return b.rewrite(graph, visit)
