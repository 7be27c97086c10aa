"""Runs a target on the reference, and keeps the graphs that ran, with their inputs.

A plain model is one graph. One with host steps is several, whose shapes only a run can tell.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backends.base import Settings
from ..backends.reference import ReferenceBackend
from ..context import create_context
from ..errors import FallbackWarning
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Origin, Value
from ..ir.weights import Weight
from ..padding import Padding, padding_of
from ..runtime.executable import Executable, HostExecutable
from .differences import Difference, Tolerance, incomparable
from .float_meaning import FloatMeaning
from .targets import Target, again_on, as_arrays
from .tolerances import Tolerances, sums

HOST = "host"
# About how far two correct float32 kernels part on a long sum, as a share of the result.
_ROUNDING = 1e-6


@dataclass
class RecordedPiece:
    """A graph with numbers for dimensions, and the first of its `runs`."""

    graph: Graph
    feeds: dict[str, Array]
    results: dict[str, Array]
    runs: int = 1


class Recording(NamedTuple):
    outputs: dict[str, Array]
    pieces: list[RecordedPiece]
    on_host: list[Origin]
    padding: Padding | None = None  # Its hidden positions are zeros in `outputs`, and count in no difference.

    @property
    def whole(self) -> RecordedPiece | None:
        """The piece that is all of the target, if there is one."""
        return self.pieces[0] if len(self.pieces) == 1 and not self.on_host else None

    @property
    def weight_bytes(self) -> int:
        """About how much a run reads. Of a table it reads only some rows."""
        nodes = (node for piece in self.pieces for node in piece.graph.nodes if node.op != "gather")
        return sum(value.nbytes for value in {value for node in nodes for value in node.inputs} if value.weight)

    def tolerances(
        self, precision: str, rtol: float | None = None, atol: float | None = None, half: bool = False
    ) -> Tolerances:
        return Tolerances((piece.graph for piece in self.pieces), precision, rtol, atol, half)

    def value_of(self, output: str) -> Value | None:
        """None if a host step may have made it."""
        return None if self.whole is None else self.whole.graph.outputs.get(output)

    def differences(
        self, results: Mapping[str, Array], rule: Callable[[Value | None], Tolerance]
    ) -> dict[str, Difference]:
        return {
            name: rule(self.value_of(name)).compare(result, self.outputs[name])
            if name in self.outputs
            else incomparable("the reference has no such part")
            for name, result in self.hide(results).items()
        }

    def hide(self, results: Mapping[str, Array]) -> Mapping[str, Array]:
        return self.padding.hide(results) if self.padding else results


def record(
    target: Target,
    feeds: Mapping[str, Array],
    skip_padding: bool = False,
    disturbed: bool = False,
    unrounded: bool = False,
) -> Recording:
    """If `disturbed`, each sum is rounded as another runtime might round it, which shows how much that matters.

    If `unrounded`, it is the float meaning of a quantised model that runs.
    """
    backend = _Recorder(disturbed, unrounded)
    with (
        create_context(backend="reference") as context,
        warnings.catch_warnings(action="ignore", category=FallbackWarning),
    ):
        context._candidates = context._candidates._replace(chains=[[backend]])
        copy, run = again_on(target, feeds, context)
        padding = padding_of(feeds, target.outputs) if skip_padding else None
        results = run()
        on_host = [origin for origin, site in copy.placement._sites if site.backend == HOST]
        if disturbed and on_host:  # A random operator may start from the same seed in every session.
            results = run()
        outputs = as_arrays(padding.hide(results) if padding else results)
        return Recording(outputs, backend.pieces, on_host, padding)


class _Recorder(ReferenceBackend):
    def __init__(self, disturbed: bool, unrounded: bool) -> None:
        super().__init__("cpu", Settings())
        self.pieces: list[RecordedPiece] = []
        self._disturbed, self._unrounded = disturbed, unrounded

    def compile(self, graph: Graph) -> Executable:
        run = _with_noise(graph) if self._disturbed else graph
        return _Recorded(graph, FloatMeaning(run) if self._unrounded else super().compile(run), self.pieces)


class _Recorded(HostExecutable):
    def __init__(self, graph: Graph, executable: Executable, pieces: list[RecordedPiece]) -> None:
        self._graph, self._executable, self._pieces = graph, executable, pieces
        self._piece: RecordedPiece | None = None

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        results = self._executable.run(inputs)
        if self._piece is None:
            self._piece = RecordedPiece(
                self._graph, {name: inputs[name].copy() for name in self._graph.inputs}, dict(results)
            )
            self._pieces.append(self._piece)
        else:
            self._piece.runs += 1
        return results


def _with_noise(graph: Graph) -> Graph:
    random, nodes = np.random.default_rng(0), []
    for node in graph.nodes:
        if not sums(node) or any(value.data_type != "float32" for value in node.outputs):
            nodes.append(node)
            continue
        nodes.append(exact := replace(node, outputs=tuple(replace(value) for value in node.outputs)))
        for before, after in zip(exact.outputs, node.outputs):
            factors = np.asarray(1 + _ROUNDING * random.standard_normal(after.sizes[-2:]), np.float32)
            inputs = before, Value.of(Weight.copying(factors, "float32"))
            nodes.append(Node("mul", ("a", "b"), inputs, {}, (after,), node.origin))
    return Graph(graph.inputs, nodes, graph.outputs)
