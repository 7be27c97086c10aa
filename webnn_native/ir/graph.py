"""Values, nodes and graphs. None is changed once made, so passes share whatever they leave alone.

Nothing points from a value back to its node. With no cycles, dropping a graph frees its weights at once.
"""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import dims
from .conditions import Condition
from .data_types import byte_length
from .dims import Expression, Shape
from .weights import Weight


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    """A graph input, a constant (it has a `weight`), or a result of a node. Values compare by identity."""

    shape: Shape
    data_type: str
    weight: Weight | None = None

    @classmethod
    def of(cls, weight: Weight) -> Value:
        return cls(weight.shape, weight.data_type, weight)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        """The shape, where it is known to hold no names."""
        return dims.numbers(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_length(self.data_type, dims.number(dims.product(self.shape)))


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """One call that the user wrote. Every node derived from it carries it, which is how placement is traced."""

    op: str
    label: str
    precision: str | None = None  # One that was chosen for this operator alone, which overrides the context's.
    imported: bool = False  # Whether it comes from a model's file, and so follows that format's rules, not WebNN's.

    def __str__(self) -> str:
        return f"{self.op} [{self.label}]" if self.label else self.op


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One operator, named as its builder method is.

    `roles` names the parameter that each input was passed as, and `options` has the other arguments with their
    defaults filled in. So `arguments` suits the method, the kernel, the decompositions and the lowerings alike.
    """

    op: str
    roles: tuple[str, ...]
    inputs: tuple[Value, ...]
    options: Mapping[str, Any]
    outputs: tuple[Value, ...]
    origin: Origin

    def arguments(self, stand_in: Callable[[Value], Any]) -> dict[str, Any]:
        """Keyword arguments, with each input replaced by its stand-in."""
        if self.op == "concat":
            return {"inputs": [stand_in(value) for value in self.inputs], **self.options}
        return {**{role: stand_in(value) for role, value in zip(self.roles, self.inputs)}, **self.options}

    def input(self, role: str) -> Value:
        return self.inputs[self.roles.index(role)]

    def with_inputs(self, inputs: tuple[Value, ...]) -> Node:
        if inputs == self.inputs:
            return self
        return Node(self.op, self.roles, inputs, self.options, self.outputs, self.origin)

    @property
    def data_type(self) -> str:
        """The type that the operator computes in."""
        return (self.inputs or self.outputs)[1 if self.op == "where" else 0].data_type

    def dimension_names(self) -> set[str]:
        """The names that the node's results depend on. Those of its inputs belong to the nodes that made them."""
        options = [option if isinstance(option, tuple) else (option,) for option in self.options.values()]
        found = [
            dim
            for items in (*options, *(v.shape for v in self.outputs))
            for dim in items
            if isinstance(dim, Expression)
        ]
        return {name for dim in found for name in dims.names_in(dim)}

    @property
    def rank(self) -> int:
        return max(value.rank for value in (*self.inputs, *self.outputs))


@dataclass(frozen=True, eq=False, slots=True)
class Graph:
    """Nodes in an order in which they can run. After a pass, an output may be an input or a constant."""

    inputs: Mapping[str, Value]
    nodes: Sequence[Node]
    outputs: Mapping[str, Value]

    def dimension_names(self) -> set[str]:
        return {name for value in self.inputs.values() for dim in value.shape for name in dims.names_in(dim)}

    def weights(self) -> Iterable[Weight]:
        used = [value for node in self.nodes for value in node.inputs] + list(self.outputs.values())
        return [value.weight for value in dict.fromkeys(used) if value.weight is not None]


@dataclass(frozen=True, eq=False, slots=True)
class SourceGraph:
    """A graph as a user or an importer wrote it, before any pass."""

    graph: Graph
    origins: Sequence[Origin]  # Every call in the order written, those that no output needs too.
    conditions: Mapping[Condition, Origin]  # What each run has to check about the dynamic dimensions.
    files: Collection[Path]  # What it was read from, which exporting it must not replace.
    metadata: Mapping[str, str] = field(default_factory=dict)  # That of the model, which exporting keeps.
    fixed_inputs: Collection[str] = ()  # Inputs whose example values were built in, so that no node reads them.


@contextlib.contextmanager
def collector_paused_for(graph: Graph) -> Iterator[None]:
    """The IR has no cycles. On a long graph, searching for them takes a third of the time, and is not linear."""
    pauses = len(graph.nodes) > 10_000 and gc.isenabled()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()
