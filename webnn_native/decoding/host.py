"""The operators that prepare a step: the embedding lookup, the masks and the rotary angles.

They work on a few integers, and would cut a runtime's graph in pieces. On the host they also see the true lengths,
where a build sees only padded ones.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from .. import kernels
from ..ir import dims
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Value
from .roles import NEW, PAST, Roles


class HostGraph:
    """Runs a graph whose inputs are among those that the decoder makes, in NumPy."""

    def __init__(self, graph: Graph, roles: Roles) -> None:
        self._graph, self._roles = graph, roles
        self._nodes: list[Node] = []
        self._known = _weights([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
        self._lookups: dict[Node, str] = {}  # The gathers from tables, each with the input that it follows from.
        follows = {value: name for name, value in graph.inputs.items()}
        for node in graph.nodes:
            if source := next((follows[value] for value in node.inputs if value in follows), None):
                follows.update(dict.fromkeys(node.outputs, source))
            if node.op == "gather" and node.inputs[0] in self._known:
                self._lookups[node] = f"the input {source!r}" if source else "the position"
            if node.dimension_names() or any(value not in self._known for value in node.inputs):
                self._nodes.append(node)
            else:
                self._known.update(zip(node.outputs, kernels.evaluate(node, [self._known[v] for v in node.inputs])))
        # Most steps have the width of the one before, and most options depend on nothing else.
        self._names = sorted(set().union(*(_names_in(tuple(node.options.values())) for node in self._nodes)))
        self._last: tuple[list[int], list[Node]] | None = None

        # If the lookup is left to the step, the logits tell how many tokens there are.
        self._checks_ids = roles.ids in graph.inputs and f"the input {roles.ids!r}" not in self._lookups.values()

    def run(self, ids: Array, past: int, sizes: Mapping[str, int]) -> dict[str, Array]:
        """`sizes` are those of the dynamic dimensions of the user's inputs."""
        sizes = {**sizes, str(NEW): len(ids), str(PAST): past}
        if self._checks_ids and self._roles.vocabulary is not None:
            _check_rows(f"the input {self._roles.ids!r}", ids, self._roles.vocabulary)
        arrays = dict(self._known)
        for name, value in self._graph.inputs.items():
            arrays[value] = self._roles.make(name, ids, past).astype(value.data_type, copy=False)
        for node, sized in zip(self._nodes, self._sized_nodes(sizes)):
            operands = [arrays[value] for value in node.inputs]
            if node in self._lookups:
                _check_rows(self._lookups[node], operands[1], operands[0].shape[node.options["axis"]])
            arrays.update(zip(node.outputs, kernels.evaluate(sized, operands)))
        return {name: arrays[value] for name, value in self._graph.outputs.items()}

    def _sized_nodes(self, sizes: Mapping[str, int]) -> list[Node]:
        key = [sizes[name] for name in self._names]
        if (last := self._last) is None or last[0] != key:
            nodes = [
                replace(node, options={name: _sized(option, sizes) for name, option in node.options.items()})
                if _names_in(tuple(node.options.values()))
                else node
                for node in self._nodes
            ]
            last = self._last = key, nodes
        return last[1]


def _weights(values: Iterable[Value]) -> dict[Value, Array]:
    return {value: value.weight.array() for value in values if value.weight is not None}


def _names_in(option: Any) -> set[str]:
    if isinstance(option, tuple):
        return set().union(*map(_names_in, option))
    return set(dims.names_in(option)) if isinstance(option, dims.Expression) else set()


def _sized(option: Any, sizes: Mapping[str, int]) -> Any:
    if isinstance(option, tuple):
        return tuple([_sized(item, sizes) for item in option])
    return dims.evaluate(option, sizes) if isinstance(option, dims.Expression) else option


def _check_rows(what: str, indices: Array, count: int) -> None:
    """WebNN would clamp a token id or a position that the model has no embedding for."""
    if (highest := indices.max()) >= count:
        raise IndexError(f"{what} has the value {highest}, but the model's table has {count} rows")
