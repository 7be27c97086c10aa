"""Removes what no output depends on."""

from ..ir.graph import Graph, Value


def prune(graph: Graph) -> Graph:
    """The graph without its dead nodes, and without the inputs that only they read."""
    needed: set[Value] = set(graph.outputs.values())
    live = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.inputs)
    inputs = {name: value for name, value in graph.inputs.items() if value in needed}
    return Graph(inputs, live[::-1], graph.outputs)
