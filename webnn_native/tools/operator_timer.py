"""Times the operators of a graph one at a time, each in the form that the passes give it."""

import functools
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..autotune.inputs import made_up
from ..autotune.timing import take_turns
from ..backends.base import Backend, probe_graph
from ..compile.pipeline import finish, lower
from ..compile.program import compile_graph
from ..errors import NotSupportedError
from ..ir.graph import Graph, Node, Origin, Value
from ..runtime.executable import Executable
from .recording import RecordedPiece

_RUNS = 30
_SECONDS_FOR_AN_OPERATOR = 0.02
_LEAST_SECONDS = 1e-7  # For an operator that is no slower than an empty call.
_VIEWS = ("identity", "reshape")  # In a whole graph they copy nothing.


def median_seconds(run: Callable[[], object], seconds: float) -> float:
    run()
    return statistics.median(take_turns({0: run}, _RUNS, seconds)[0])


@dataclass(frozen=True)
class Part:
    """The nodes of one operator, with those that prepare its weights."""

    origin: Origin
    graph: Graph
    refused: bool

    def form(self) -> Hashable:
        """Equal for parts that take the same time."""
        return self.refused, *(
            (node.op, repr(node.options), *((v.shape, v.data_type, v.weight is None) for v in node.inputs))
            for node in self.graph.nodes
        )


class OperatorTimer:
    def __init__(self, chain: Sequence[Backend]) -> None:
        self._chain = chain
        self._known: dict[Hashable, float] = {}
        probe = probe_graph()
        self._call = self._on_made_up_inputs(compile_graph(probe, chain).executable, probe)

    def whole(self, piece: RecordedPiece) -> float:
        executable = compile_graph(piece.graph, self._chain).executable
        return median_seconds(functools.partial(executable.run, piece.feeds), _SECONDS_FOR_AN_OPERATOR)

    def parts(self, graph: Graph) -> list[Part]:
        backend, refused = self._chain[0], {}
        if backend.target is not None:
            lowered = lower(graph, backend.target, backend.precision)
            graph, refused = lowered.graph, lowered.refused
        places = {node: place for place, node in enumerate(graph.nodes)}
        from_weights: dict[Value, Node] = {}
        by_origin: dict[Origin, list[Node]] = {}
        for node in graph.nodes:
            if all(value.weight is not None or value in from_weights for value in node.inputs):
                from_weights.update(dict.fromkeys(node.outputs, node))
            else:
                by_origin.setdefault(node.origin, []).append(node)
        parts = []
        for origin, own in by_origin.items():
            nodes, pending = set(own), [value for node in own for value in node.inputs]
            while pending:
                if (maker := from_weights.get(pending.pop())) is not None and maker not in nodes:
                    nodes.add(maker)
                    pending += maker.inputs
            is_refused = any(node.origin in refused for node in nodes)
            parts.append(Part(origin, _as_graph(sorted(nodes, key=places.__getitem__)), is_refused))
        return parts

    def alone(self, part: Part) -> float:
        if all(node.op in _VIEWS for node in part.graph.nodes):
            return _LEAST_SECONDS
        if (form := part.form()) not in self._known:
            seconds = self._on_made_up_inputs(self._compile(part), part.graph)
            self._known[form] = max(seconds - self._call, _LEAST_SECONDS)
        return self._known[form]

    def _compile(self, part: Part) -> Executable:
        backend, *fallbacks = self._chain
        if backend.target is None:
            return compile_graph(part.graph, self._chain).executable
        if not part.refused:
            try:
                return backend.compile(finish(part.graph, backend.target))
            except NotSupportedError:
                if not fallbacks:
                    raise
        return compile_graph(part.graph, fallbacks).executable

    def _on_made_up_inputs(self, executable: Executable, graph: Graph) -> float:
        # Integers are 0, which is an index of every axis. A divisor's guard is part of its operator.
        random = np.random.default_rng(0)
        feeds = {name: made_up(name, value.sizes, value.data_type, random) for name, value in graph.inputs.items()}
        feeds = {name: array if array.dtype.kind == "f" else np.zeros_like(array) for name, array in feeds.items()}
        return median_seconds(functools.partial(executable.run, feeds), _SECONDS_FOR_AN_OPERATOR)


def _as_graph(nodes: Sequence[Node]) -> Graph:
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    read = dict.fromkeys(value for node in nodes for value in node.inputs)
    inputs = (value for value in read if value.weight is None and value not in made)
    outputs = (value for value in made if value not in read)
    return Graph({f"x{i}": v for i, v in enumerate(inputs)}, nodes, {f"y{i}": v for i, v in enumerate(outputs)})
