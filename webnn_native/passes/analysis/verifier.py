"""Checks that a graph is well formed, which every pass has to leave it."""

from ...errors import ValidationError
from ...ir import dims
from ...ir.graph import Graph, Node, Value
from ...ir.printer import graph_text
from ..rewriter import Rewriter


class MalformedGraph(AssertionError):
    """Always a bug of ours."""


def verify(graph: Graph, after: str) -> None:
    """`after` names the pass that made the graph, for the message."""
    if problem := _first_problem(graph):
        raise MalformedGraph(f"after {after}, {problem}:\n{graph_text(graph)}")


def _first_problem(graph: Graph) -> str | None:
    defined = set(graph.inputs.values())

    def is_known(value: Value) -> bool:
        if value.weight is None:
            return value in defined
        return (value.shape, value.data_type) == (value.weight.shape, value.weight.data_type)

    for node in graph.nodes:
        if not all(map(is_known, node.inputs)):
            return f"{node.origin} reads a value that is not defined before it"
        if not defined.isdisjoint(node.outputs) or any(value.weight for value in node.outputs):
            return f"{node.origin} defines a value a second time"
        if problem := _breaks_its_operator(node):
            return problem
        defined.update(node.outputs)
    unknown = [name for name, value in graph.outputs.items() if not is_known(value)]
    return f"nothing defines the outputs {unknown}" if unknown else None


def _breaks_its_operator(node: Node) -> str | None:
    """Makes the node again through its method, which validates it and infers its results."""
    b = Rewriter()
    b.origin = node.origin
    # An integer kernel has no method, and an empty operand is dropped when the graph is built for its shapes.
    if not hasattr(b, node.op) or any(0 in value.shape for value in node.inputs):
        return None
    try:
        inferred = b.call(node.op, **b.arguments(node))
    except ValidationError as error:
        return f"a node of {node.origin} is not valid: {error}"
    agrees = len(inferred) == len(node.outputs) and all(
        (found.data_type, len(found.shape)) == (value.data_type, value.rank)
        and not any(map(dims.differ, found.shape, value.shape))
        for found, value in zip(inferred, node.outputs)
    )
    return None if agrees else f"the results of {node.op} in {node.origin} should be {inferred}"
