"""Folds rearrangements of large weights without doing them yet, for a backend that writes its weights to a file.

Each is computed when its bytes are asked for and is not kept, so only one of them is in memory at a time.
"""

from ...ir.graph import Graph, Node, Value
from ..analysis.constants import derived_results, only_rearranges
from ..rewriter import Rewriter


def fold_when_read(graph: Graph) -> Graph:
    return Rewriter().rewrite(graph, deferred_results)


def deferred_results(node: Node) -> list[Value] | None:
    """Constants for the outputs of a node that only rearranges constants."""
    results = derived_results(node, [value.weight for value in node.inputs]) if only_rearranges(node) else None
    return None if results is None else [Value.of(weight) for weight in results]
