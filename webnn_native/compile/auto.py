"""What `"auto"` and `"fastest"` decide for each graph, once the context has found the candidates."""

import functools
import json
import statistics
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..backends.base import Backend
from ..cache.folders import from_cache
from ..errors import NotSupportedError, OperationError
from ..ir.data_types import Array
from ..ir.graph import Graph
from ..runtime.buffer import Buffer
from ..runtime.executable import DeviceLost, Executable
from .candidates import Candidates
from .measuring import made_up, relative_error, take_turns
from .program import Program, compile_graph

Warn: TypeAlias = Callable[[str], None]

_ROUNDS, _LEAST_ROUNDS, _SECONDS_EACH = 40, 7, 1.0


def compile_for_all_shapes(graph: Graph, candidates: Candidates) -> Program | None:
    """With the first candidate that takes named dimensions, which beats any that would be built for each shape."""
    first = candidates.first
    chains = [
        chain for chain in candidates.chains if not candidates.device_is_demanded or chain[0].device == first.device
    ]
    backend = next((chain[0] for chain in chains if chain[0].takes_named_dimensions), None)
    if backend is None:
        return None
    program = compile_graph(graph, [backend])
    return program if backend is first else program.noting(f"{first.name} would be built again for each shape")


def compile_for_one_shape(graph: Graph, candidates: Candidates, warn: Warn) -> Program:
    if candidates.policy == "fastest" and len(candidates.chains) > 1:
        return _fastest(graph, candidates.chains)
    if candidates.policy == "named":
        return compile_graph(graph, candidates.chains[0])
    return _first_that_works(graph, candidates, warn)


def _first_that_works(graph: Graph, candidates: Candidates, warn: Warn) -> Program:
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
        on_cpu = next((c for c in candidates.chains if c[0].device == "cpu" and c[0].proven), None)
        if chain[0].proven or on_cpu is None:
            return program
        return program._replace(executable=_CheckedOnce(graph, program, chain[0], on_cpu, warn))
    raise AssertionError("a candidates has at least one candidate")


class _CheckedOnce(Executable):
    """Compares its first answer with the CPU's, and stays on the CPU if they differ."""

    def __init__(self, graph: Graph, program: Program, backend: Backend, on_cpu: Sequence[Backend], warn: Warn) -> None:
        self._graph, self._backend, self._on_cpu, self._warn = graph, backend, on_cpu, warn
        self._executable, self._sites = program.executable, program.sites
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
            fault = _disagreement(self._graph, self._backend, results, expected)
        except OperationError as error:
            fault = f"failed: {error}"
        if fault is None:
            self._checked = True
            return results
        cause = f"{self._backend} {fault}"
        self._sites.update(trusted.as_fallback(cause).sites)
        self._executable, self._checked = trusted.executable, True
        self._warn(f"staying on the CPU, because {cause}")
        return expected


def _fastest(graph: Graph, candidates: Sequence[Sequence[Backend]]) -> Program:
    chains = {str(chain[0]): chain for chain in candidates}
    settings = candidates[0][0].settings
    raced: list[tuple[Program, str, str]] = []

    def write(folder: Path) -> None:
        raced.append(_race(graph, chains))
        (folder / "choice.json").write_text(json.dumps(raced[0][1:]))

    key = ("fastest", *chains, repr((settings.precision, settings.threads, len(candidates[0]), settings.options)))
    choice = from_cache(
        graph, settings.cache_dir, key, write, lambda folder: json.loads((folder / "choice.json").read_bytes())
    )
    if choice is not None and not raced:
        return compile_graph(graph, chains[choice[0]]).noting(f"{choice[1]}, as remembered")
    program, _, note = raced[0] if raced else _race(graph, chains)
    return program.noting(note)


def _race(graph: Graph, chains: dict[str, Sequence[Backend]]) -> tuple[Program, str, str]:
    """The winner, its name, and how each candidate did."""
    random = np.random.default_rng(0)
    inputs = {name: made_up(name, value.sizes, value.data_type, random) for name, value in graph.inputs.items()}
    programs: dict[str, Program] = {}
    left_out: dict[str, str] = {}
    expected = first_error = None
    # The others have to agree with the first that runs, so that one is a proven backend on the CPU if there is one.
    for name, chain in sorted(chains.items(), key=lambda item: (not item[1][0].proven, item[1][0].device != "cpu")):
        try:
            program = compile_graph(graph, chain)
            results = program.executable.run(inputs)
        except (NotSupportedError, OperationError) as error:
            first_error, left_out[name] = first_error or error, "could not run it"
            continue
        if expected is None:
            expected = results
        elif fault := _disagreement(graph, chain[0], results, expected):
            left_out[name] = fault
            continue
        programs[name] = program
    if first_error is not None and not programs:
        raise first_error
    runs = {name: functools.partial(program.executable.run, inputs) for name, program in programs.items()}
    times = take_turns(runs, _ROUNDS, _SECONDS_EACH, _LEAST_ROUNDS)
    # Each time is taken against the first candidate's in the same round, which cancels the machine's drift.
    base = next(iter(times.values()))
    seconds = {
        name: statistics.median(base) * statistics.median(ours / theirs for ours, theirs in zip(own, base))
        for name, own in times.items()
    }
    ranking = sorted(seconds, key=seconds.__getitem__)
    outcomes = {name: f"{1000 * seconds[name]:.3g} ms" for name in ranking} | left_out
    return programs[ranking[0]], ranking[0], "fastest: " + ", ".join(map(" ".join, outcomes.items()))


def _disagreement(graph: Graph, backend: Backend, results: dict[str, Array], expected: dict[str, Array]) -> str | None:
    types = {backend.computes_in(value.data_type) for node in graph.nodes for value in node.outputs}
    if any(node.op in ("quantize_linear", "_dynamic_quantize") for node in graph.nodes):
        allowed = 0.2  # A value on the edge between two steps goes either way, and later layers amplify that.
    else:
        allowed = 0.02 if "float16" in types or any(node.op == "_matmul_packed" for node in graph.nodes) else 1e-3
    error = relative_error(results, expected)
    return None if error <= allowed else f"gave another answer (off by {error:.2g} of the largest value)"
