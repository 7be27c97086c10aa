"""A KV cache as state: memory that a runtime keeps between runs, and that a graph updates in place."""

from collections import Counter

from ...ir.graph import Graph, Node
from ..rewriter import Results, Rewriter
from .decompositions import transformer
from .decompositions.movement import dimension


def fills_one_cache(node: Node) -> bool:
    """Whether a `_cached_attention` is for one sequence, and gives back a cache of the size that it took."""
    shape = node.outputs[1].shape
    return "past_key" in node.roles and node.input("past_key").shape == shape and shape[0] == 1


def written_into_the_past(b: Rewriter, node: Node) -> Results:
    """The new rows go straight into each part of the cache, and attention reads the results."""
    given = b.arguments(node)
    heads, capacity, cos = given["heads"], given["capacity"], given.get("cos")
    q, k, v = transformer.unpacked(b, given["query"], given.get("key"), given.get("value"), heads, given["key_heads"])
    last = b.min(b.max(given["last_positions"], b.constant(0)), dimension(b, capacity - 1, "int32"))
    own = transformer.new_positions(b, last, k.shape[2])
    if cos is not None:
        q, k = (b._rotary(x, own, cos, given["sin"], given["interleaved"]) for x in (q, k))
    start = b.max(last - dimension(b, k.shape[2] - 1, "int32"), b.constant(0))
    keys, values = b._update_slice(given["past_key"], k, start, 2), b._update_slice(given["past_value"], v, start, 2)
    mask = transformer.causal_mask(b, own, capacity, given.get("mask"), node.data_type, given["window"])
    query = transformer.heads_together(b, q)
    return [b._attention(query, keys, values, heads, given["scale"], mask, softcap=given["softcap"]), keys, values]


def states_of(graph: Graph) -> dict[str, str]:
    """From each output that is an update of an input, to that input, if nothing else reads it."""
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    inputs = {value: name for name, value in graph.inputs.items() if readers[value] == 1}
    outputs = {value: name for name, value in graph.outputs.items()}
    counts = Counter(graph.outputs.values())
    return {
        outputs[node.outputs[0]]: inputs[node.inputs[0]]
        for node in graph.nodes
        if node.op == "_update_slice" and node.inputs[0] in inputs and counts[node.outputs[0]] == 1
    }
