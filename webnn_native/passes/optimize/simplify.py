"""One sweep that folds constants, merges duplicates, and drops operators that change nothing."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir.graph import Graph, Node, Origin, Value
from ..rewriter import Rewriter
from .dead_code import prune
from .folding import Folder

_IDLE_AT_EQUAL_SHAPE = frozenset({"concat", "expand", "identity", "pad", "reshape", "slice", "split", "tile"})


class Simplified(NamedTuple):
    graph: Graph
    merged: dict[Origin, Origin]  # From a duplicate to the operator that now does its work.
    idle: set[Origin]


def simplify(graph: Graph) -> Simplified:
    b, folder = Rewriter(), Folder()
    constants: dict[Hashable, Value] = {}
    computed: dict[Hashable, Node] = {}
    merged: dict[Origin, Origin] = {}
    idle: set[Origin] = set()
    graph_outputs = set(graph.outputs.values())

    def unique(value: Value) -> Value:
        return value if value.weight is None else constants.setdefault(value.weight.identity(), value)

    def visit(node: Node) -> Sequence[Value]:
        node = node.with_inputs(tuple(map(unique, node.inputs)))
        if (folded := folder.fold(node)) is not None:
            return folded
        if _changes_nothing(node) and node.outputs[0] not in graph_outputs:
            idle.add(node.origin)
            return node.inputs
        # Options are compared as text, which tells -0.0 from 0.0 and finds NaN equal to itself.
        first = computed.setdefault((node.op, node.roles, node.inputs, repr(node.options)), node)
        if first is node:
            return b.keep(node)
        merged[node.origin] = first.origin
        return first.outputs

    return Simplified(prune(b.rewrite(graph, visit)), merged, idle)


def _changes_nothing(node: Node) -> bool:
    if not node.inputs:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.op == "cast":
        return source.data_type == result.data_type
    if node.op == "transpose":
        return node.options["permutation"] == tuple(range(source.rank))
    return node.op in _IDLE_AT_EQUAL_SHAPE and source.shape == result.shape and len(node.outputs) == 1
