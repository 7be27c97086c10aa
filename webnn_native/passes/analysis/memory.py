"""Estimates of the memory that a build holds."""

from ...ir.graph import Graph

_OVERHEAD_BYTES = 1 << 20  # Threads, and the runtime's own records.


def scratch_bytes(graph: Graph) -> int:
    """What a runtime keeps for a graph of fixed shapes, apart from weights: its ends, and its largest operator's."""
    if graph.dimension_names():
        return _OVERHEAD_BYTES
    largest = max((sum(v.nbytes for v in (*n.inputs, *n.outputs) if v.weight is None) for n in graph.nodes), default=0)
    return _OVERHEAD_BYTES + 2 * largest + sum(v.nbytes for v in (*graph.inputs.values(), *graph.outputs.values()))


def build_bytes(graph: Graph) -> int:
    """The same with a copy of the weights, which is what a runtime holds unless it says otherwise."""
    return scratch_bytes(graph) + sum(weight.nbytes for weight in graph.weights())
