"""`"auto"`: the first candidate that works, checked against the CPU if it has never run on real hardware."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from ..backends.base import Backend
from ..errors import OperationError
from ..ir.data_types import Array
from ..ir.graph import Graph
from ..runtime.buffer import Buffer
from ..runtime.executable import DeviceLost, Executable
from .agreement import disagreement
from .candidates import Candidates
from .program import Program, compile_graph

Warn: TypeAlias = Callable[[str], None]


def first_that_works(graph: Graph, candidates: Candidates, warn: Warn) -> Program:
    failures: list[str] = []
    for chain in candidates.chains:
        try:
            program = compile_graph(graph, chain)
        except OperationError as error:
            if isinstance(error, DeviceLost) or chain is candidates.chains[-1]:
                raise
            failures.append(f"{chain[0]} failed to compile: {error}")
            continue
        if failures:
            warn(f"using {chain[0]}, because {'; '.join(failures)}")
            program = program.as_fallback("; ".join(failures))
        return checked_if_unproven(graph, program, chain[0], candidates, warn)
    raise AssertionError("there is always a candidate")


def chain_on_the_cpu(candidates: Candidates) -> Sequence[Backend] | None:
    return next((chain for chain in candidates.chains if chain[0].device == "cpu" and chain[0].proven), None)


def checked_if_unproven(
    graph: Graph, program: Program, backend: Backend, candidates: Candidates, warn: Warn
) -> Program:
    if backend.proven or candidates.policy != "auto" or (on_cpu := chain_on_the_cpu(candidates)) is None:
        return program
    return program._replace(executable=_CheckedOnce(graph, program, backend, on_cpu, warn))


class _CheckedOnce(Executable):
    """Compares its first answer with the CPU's, and stays on the CPU if they differ."""

    def __init__(self, graph: Graph, program: Program, backend: Backend, on_cpu: Sequence[Backend], warn: Warn) -> None:
        self._graph, self._backend, self._on_cpu, self._warn = graph, backend, on_cpu, warn
        self._program, self._executable = program, program.executable
        self._checked = False
        self._lock = threading.Lock()

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        if not self._checked:
            with self._lock:
                if not self._checked:
                    return self._check(inputs)
        return self._executable.run(inputs)

    def dispatch(self, inputs: Mapping[str, Buffer], outputs: Mapping[str, Buffer]) -> None:
        if self._checked:
            self._executable.dispatch(inputs, outputs)
        else:
            super().dispatch(inputs, outputs)

    def _check(self, inputs: dict[str, Array]) -> dict[str, Array]:
        trusted = compile_graph(self._graph, self._on_cpu)
        expected = trusted.executable.run(inputs)
        try:
            results = self._executable.run(inputs)
            fault = disagreement(self._graph, (self._program, trusted), results, expected)
        except OperationError as error:
            fault = f"failed: {error}"
        if fault is None:
            self._checked = True
            return results
        cause = f"{self._backend} {fault}"
        self._program.sites.update(trusted.as_fallback(cause).sites)
        self._program, self._executable, self._checked = trusted, trusted.executable, True
        self._warn(f"staying on the CPU, because {cause}")
        return expected
