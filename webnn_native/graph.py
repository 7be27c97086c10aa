"""A built graph."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from .backends.base import Executable
from .backends.export import export
from .backends.program import Program, Site, compile_graph, describe_refusals
from .errors import FallbackWarning, InvalidStateError
from .ir import dims
from .ir.graph import Graph, Origin
from .passes.specialize import specialize
from .placement import OperatorPlacement, Placement
from .signature import InputReader, MLOperandDescriptor, describe

if TYPE_CHECKING:
    from .context import MLContext

MAX_BUILDS_KEPT = 8

_UNUSED = Site(None, None, None, "no output depends on it")


class MLGraph:
    """A compiled graph, from `MLGraphBuilder.build`. Its context runs it, with `compute` or `dispatch`."""

    def __init__(self, context: MLContext, source: Graph, written: Sequence[Origin]) -> None:
        self._context = context
        self._written = written
        self._inputs, self._outputs = describe(source.inputs), describe(source.outputs)
        self._reader = InputReader(source.inputs)
        self._sites: Mapping[Origin, Site] | None = None
        self._warned = False
        for weight in source.weights():
            weight.stored_bytes()  # Maps its file, so that a missing or short one fails now and not at a run.
        self._state: _State | None = _State(source, _compiler(context, source))
        if not any(dims.names_in(dim) for value in source.inputs.values() for dim in value.shape):
            self._executable({})

    @property
    def inputs(self) -> dict[str, MLOperandDescriptor]:
        """The inputs that the outputs were built from, by name."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, MLOperandDescriptor]:
        """The outputs, by name."""
        return dict(self._outputs)

    @property
    def placement(self) -> Placement:
        """Where each operator runs, and why. A graph that is built for each shape reports its last run."""
        sites, missing_device = self._sites, self._context._selection.missing_device
        records = []
        for origin in self._written if sites is not None else ():
            site = (sites or {}).get(origin, _UNUSED)
            if missing_device and site.backend:
                site = site._replace(reason=f"fallback: {missing_device}")
            records.append(OperatorPlacement(origin.op, origin.label, *site))
        return Placement(records)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the graph for a stock runtime, in the format that the path's suffix names.

        `x.onnx` keeps its weights of 128 bytes or more in `x.onnx.data` beside it. Files that are already there are
        replaced only once the new ones are whole.
        """
        export(self._live().source, Path(path))

    def destroy(self) -> None:
        """Let go of the compiled graph and its weights. A run that is under way finishes first."""
        self._state = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLGraph {list(self._inputs)} -> {list(self._outputs)}>"

    def _live(self) -> _State:
        if (state := self._state) is None:
            raise InvalidStateError("the graph has been destroyed")
        return state

    def _executable(self, sizes: dict[str, int]) -> Executable:
        program = self._live().compile(tuple(sizes.items()))
        if self._sites is not program.sites:
            self._sites = program.sites
            self._warn_of_fallback(program)
        return program.executable

    def _warn_of_fallback(self, program: Program) -> None:
        selection = self._context._selection
        causes = [selection.missing_device] if selection.missing_device else []
        if program.refused:
            causes.append(f"{selection.backends[0].name} has {describe_refusals(program.refused)}")
        if causes and not self._warned:
            self._warned = True
            warnings.warn(f"falling back to the CPU: {'; '.join(causes)}", FallbackWarning, stacklevel=5)


class _State(NamedTuple):
    source: Graph
    compile: Callable[[tuple[tuple[str, int], ...]], Program]


def _compiler(context: MLContext, source: Graph) -> Callable[[tuple[tuple[str, int], ...]], Program]:
    @functools.lru_cache(MAX_BUILDS_KEPT)
    def compile_for(sizes: tuple[tuple[str, int], ...]) -> Program:
        return compile_graph(specialize(source, dict(sizes)) if sizes else source, context._selection.backends)

    return compile_for
