"""The operators that prepare a step: the embedding lookup, the masks and the rotary angles.

They work on a few integers, and would cut a runtime's graph in pieces. On the host they also see the true lengths,
where an executable sees only padded ones.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from .. import kernels
from ..ir import dims
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Value
from ..ir.weights import Decoded
from ..passes.specialize import with_sizes
from .roles import NEW, PAST, Roles


class HostGraph:
    """Runs a graph whose inputs are among those that the decoder makes, in NumPy."""

    def __init__(self, graph: Graph, roles: Roles) -> None:
        self.graph, self._roles = graph, roles
        self._nodes: list[Node] = []
        self._readers = {
            node: table.row_reader()
            for node in graph.nodes
            if node.op == "gather" and node.options["axis"] == 0 and node.inputs[1].weight is None
            if isinstance(table := node.inputs[0].weight, Decoded) and len(table.shape) == 2
        }
        read = (value for node in graph.nodes for value in node.inputs[node in self._readers :])
        self._known = _weights([*read, *graph.outputs.values()])
        self._lookups: dict[Node, str] = {}  # The gathers from tables, each with the input that it follows from.
        follows = {value: name for name, value in graph.inputs.items()}
        for node in graph.nodes:
            if source := next((follows[value] for value in node.inputs if value in follows), None):
                follows.update(dict.fromkeys(node.outputs, source))
            if node.op == "gather" and isinstance(node.inputs[0].shape[node.options["axis"]], int):
                self._lookups[node] = f"the input {source!r}" if source else "the position"
            if node.dimension_names() or any(value not in self._known for value in node.inputs):
                self._nodes.append(node)
            else:
                self._known.update(zip(node.outputs, kernels.evaluate(node, [self._known[v] for v in node.inputs])))
        # Most steps have the width of the one before, and most options depend on nothing else.
        self._names = sorted({name for node in self._nodes for name in node.dimension_names()})
        self._last: tuple[list[int], list[Node]] | None = None

        # If the lookup is left to the step, the logits tell how many tokens there are.
        self._checks_ids = roles.ids in graph.inputs and f"the input {roles.ids!r}" not in self._lookups.values()

    def run(self, ids: Array, past: int, sizes: Mapping[str, int]) -> dict[str, Array]:
        """`sizes` are those of the dynamic dimensions of the user's inputs."""
        sizes = {**sizes, str(NEW): len(ids), str(PAST): past}
        if self._checks_ids and self._roles.vocabulary is not None:
            _check_rows(f"the input {self._roles.ids!r}", ids, self._roles.vocabulary)
        arrays = dict(self._known)
        for name, value in self.graph.inputs.items():
            arrays[value] = self._roles.make(name, ids, past).astype(value.data_type, copy=False)
        for node, sized in zip(self._nodes, self._sized_nodes(sizes)):
            if node in self._lookups:
                indices, count = arrays[node.inputs[1]], dims.number(node.inputs[0].shape[node.options["axis"]])
                _check_rows(self._lookups[node], indices, count)
            if node in self._readers:
                arrays[node.outputs[0]] = self._readers[node](np.maximum(indices, -count))
            else:
                arrays.update(zip(node.outputs, kernels.evaluate(sized, [arrays[value] for value in node.inputs])))
        return {name: arrays[value] for name, value in self.graph.outputs.items()}

    def at(self, past: int, count: int, sizes: Mapping[str, int]) -> dict[str, Array]:
        """`run`, for a graph that does not read the ids."""
        return self.run(np.zeros(count, np.int64), past, sizes)

    def most_elements(self, past: int, count: int) -> int:
        """Of any value that a run computes."""
        sizes = {str(NEW): count, str(PAST): past}
        return max((dims.evaluate(dims.product(v.shape), sizes) for n in self._nodes for v in n.outputs), default=0)

    def _sized_nodes(self, sizes: Mapping[str, int]) -> list[Node]:
        key = [sizes[name] for name in self._names]
        if (last := self._last) is None or last[0] != key:
            nodes = [
                replace(node, options={name: with_sizes(option, sizes) for name, option in node.options.items()})
                for node in self._nodes
            ]
            last = self._last = key, nodes
        return last[1]


def _weights(values: Iterable[Value]) -> dict[Value, Array]:
    return {value: value.weight.array() for value in dict.fromkeys(values) if value.weight is not None}


def _check_rows(what: str, indices: Array, count: int) -> None:
    """WebNN would clamp a token id or a position that the model has no embedding for."""
    if (highest := indices.max(initial=-1)) >= count:
        raise IndexError(f"{what} has the value {highest}, but the model's table has {count} rows")
