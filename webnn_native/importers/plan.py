"""What a source is translated to: one graph, or compiled pieces with host steps and control flow between them.

All of it is plain data, which can be pickled, and run without the package that read the model.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

from ..ir import dims
from ..ir.conditions import Condition
from ..ir.data_types import Array
from ..ir.graph import Origin, SourceGraph, Value
from ..ir.weights import Weight
from .index_checks import IndexChecks

# What steps hand on: a value, or the size of a dynamic dimension. A size travels as a vector of that length, which is
# how a graph is told a dimension that none of its other inputs has.
Slot: TypeAlias = Value | str


class Host(Protocol):
    """What runs the operators that WebNN lacks."""

    @property
    def domains(self) -> Collection[str]:
        """Those of ONNX's domains that it has."""

    @property
    def advice(self) -> str:
        """What a user can do about an operator that it lacks. It ends in "or "."""

    def describe(self, model: bytes) -> Sequence[tuple[str, Sequence[int | str | None]]]:
        """The type and shape of each output of an ONNX model. Raises `NotSupportedError` if it cannot be run."""


class WrongGuess(Exception):
    """A translation assumed something of the sizes that depend on data, and a run found it false.

    A translation that distrusts `guess` does without it: the operator that needed it runs on the host.
    """

    def __init__(self, guess: Hashable) -> None:
        self.guess = guess


class Piece(NamedTuple):
    source: SourceGraph
    inputs: Mapping[str, Slot]
    index_checks: IndexChecks | None


class HostStep(NamedTuple):
    """Neighbouring nodes, as an ONNX model of their own."""

    model: bytes
    inputs: Mapping[str, Value]
    outputs: Mapping[str, Value]
    types: Mapping[str, str]  # ONNX's, of each of those.
    appends: tuple[str, ...] = ()  # The sequence and the item among its inputs, if all it does is to append.


class Filled(NamedTuple):
    """A constant that cannot be a weight. Without an `array` it is empty."""

    output: Value
    array: Array | None


class Measure(NamedTuple):
    """Reads the sizes that new values bring, and checks what was assumed of them."""

    defines: Mapping[str, tuple[Value, int]]  # From a name to the value and the axis that have it.
    guessed: Mapping[Value, str]  # Values whose shapes were inferred, each with the operator that makes it.
    conditions: Sequence[Condition]
    sizes: Sequence[str]  # The earlier names that those mention.


class Body(NamedTuple):
    """A model, a branch, or one iteration."""

    parameters: Sequence[Value]
    captured: Sequence[Slot]  # What it reads from around it.
    steps: Sequence[Step]
    results: Sequence[Value]


class Branch(NamedTuple):
    condition: Value
    bodies: tuple[Body, Body]  # For true, and for false.
    outputs: Sequence[Value]


class Loop(NamedTuple):
    """ONNX's Loop and its Scan.

    The body takes the iteration's number, the carried values, and a slice of each scanned one. It gives whether to go
    on, the next carried values, and a slice of each stacked one. The outputs are the carried and the stacked.
    """

    limit: Value | None
    condition: Value | None
    carried: Sequence[Value]
    scanned: Sequence[tuple[Value, int, bool]]  # Each with its axis, and whether it is read backward.
    stacked: Sequence[tuple[int, bool]]  # The same for the results.
    body: Body
    outputs: Sequence[Value]
    sizes: Sequence[str] = ()  # The earlier names in the outputs' shapes, which no iteration may be there to tell.


Step: TypeAlias = Piece | HostStep | Filled | Measure | Branch | Loop


class Translation(NamedTuple):
    # With a `body`, its graph has no nodes. It still has the interface, and the conditions on the inputs' sizes.
    source: SourceGraph
    output_types: Mapping[str, str]  # The model's own, so they may be bool.
    index_checks: IndexChecks | None = None
    body: Body | None = None
    on_host: Mapping[Origin, str] | None = None  # What WebNN cannot express, with the reason.

    @property
    def steps(self) -> Sequence[Step]:
        """Empty if the model is one graph."""
        return () if self.body is None else self.body.steps

    def pieces(self) -> list[SourceGraph]:
        """Every graph that is compiled, those in branches and loops too."""
        return [self.source] if self.body is None else [s.source for s in walk(self.body) if isinstance(s, Piece)]


class Outline(NamedTuple):
    """What decides whether a translation is slower than the model as it is written."""

    has_overhead: bool  # Python drives its steps, or checks indices for so few operators that it shows.
    is_general: bool  # It serves all inputs.
    expanded: tuple[str, ...]  # The labels of the nodes that became several operators.


class AsWritten(NamedTuple):
    """An ONNX model with its own nodes, for ONNX Runtime."""

    forms: Sequence[bytes]  # The last serves all inputs. One before it is faster, and fails on those that it does not.
    weights: Mapping[str, Weight]  # By the names of the data files that they pose as.
    has_loops: bool


def names_of(values: Iterable[Value]) -> set[str]:
    return {name for value in values for dim in value.shape if not isinstance(dim, int) for name in dims.names_in(dim)}


def bodies_of(step: object) -> Sequence[Body]:
    return step.bodies if isinstance(step, Branch) else [step.body] if isinstance(step, Loop) else []


def walk(body: Body) -> Iterator[Step]:
    for step in body.steps:
        yield step
        for inner in bodies_of(step):
            yield from walk(inner)
