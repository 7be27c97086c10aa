"""Removes what no output depends on."""

from ...ir import dims
from ...ir.graph import Graph, Value


def without_dead_nodes(graph: Graph) -> Graph:
    """Unlike `prune`, it keeps every input."""
    return Graph(graph.inputs, prune(graph).nodes, graph.outputs)


def prune(graph: Graph) -> Graph:
    """The graph without its dead nodes, and without the inputs that only they read."""
    needed: set[Value] = set(graph.outputs.values())
    live = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update(node.inputs)
    # An input is also needed if it alone tells the size of a dimension.
    sources = dims.name_sources(
        {name: v.shape for name, v in sorted(graph.inputs.items(), key=lambda i: i[1] not in needed)}
    )
    if any(graph.inputs[name] not in needed for name, _ in sources.values()):
        names = {name for dim in {dim for value in needed for dim in value.shape} for name in dims.names_in(dim)}
        names.update(*(node.dimension_names() for node in live))
        needed.update(graph.inputs[sources[name][0]] for name in names & sources.keys())
    inputs = {name: value for name, value in graph.inputs.items() if value in needed}
    return Graph(inputs, live[::-1], graph.outputs)
