"""One sweep that folds constants, merges duplicates, and drops operators that change nothing."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ...ir.graph import Graph, Node, Origin, Value
from .dead_code import prune
from .folding import Folder

_IDLE_AT_EQUAL_SHAPE = frozenset({"concat", "expand", "identity", "pad", "reshape", "slice", "split", "tile"})


class Simplified(NamedTuple):
    graph: Graph
    merged: dict[Origin, Origin]  # From a duplicate to the operator that now does its work.
    idle: set[Origin]


def simplify(graph: Graph) -> Simplified:
    folder = Folder()
    replacements: dict[Value, Value] = {}
    constants: dict[Hashable, Value] = {}
    computed: dict[Hashable, Node] = {}
    merged: dict[Origin, Origin] = {}
    idle: set[Origin] = set()
    graph_outputs = set(graph.outputs.values())

    def resolve(value: Value) -> Value:
        value = replacements.get(value, value)
        return value if value.weight is None else constants.setdefault(value.weight.identity(), value)

    for original in graph.nodes:
        node = original.with_inputs(tuple(map(resolve, original.inputs)))
        results: Sequence[Value] | None = folder.fold(node)
        if results is None and _changes_nothing(node) and node.outputs[0] not in graph_outputs:
            results = node.inputs
            idle.add(node.origin)
        if results is None:
            # Options are compared as text, which tells -0.0 from 0.0 and finds NaN equal to itself.
            first = computed.setdefault((node.op, node.roles, node.inputs, repr(node.options)), node)
            if first is node:
                continue
            results = first.outputs
            merged[node.origin] = first.origin
        replacements.update(zip(node.outputs, results))

    outputs = {name: resolve(value) for name, value in graph.outputs.items()}
    return Simplified(prune(Graph(graph.inputs, list(computed.values()), outputs)), merged, idle)


def _changes_nothing(node: Node) -> bool:
    if not node.inputs:
        return False
    source, result = node.inputs[0], node.outputs[0]
    if node.op == "cast":
        return source.data_type == result.data_type
    if node.op == "transpose":
        return node.options["permutation"] == tuple(range(source.rank))
    return node.op in _IDLE_AT_EQUAL_SHAPE and source.shape == result.shape and len(node.outputs) == 1
