"""`"fastest"`: builds a graph on each candidate, times them, and keeps the winner."""

import contextlib
import functools
import json
from collections.abc import Callable, Sequence

from ..backends.base import Backend
from ..cache.folders import recall, remember
from ..errors import NotSupportedError, OperationError
from ..ir.data_types import Array
from ..ir.dims import NeedsNumber
from ..ir.graph import Graph
from .agreement import disagreement
from .program import Program, compile_graph
from .timing import rank, time_of

_NEW_SHAPE_SHARE = 0.5  # Of the runs to come. Nothing tells yet whether it will be none or all.
_NEW_SHAPE_SECONDS = 0.3  # For each contender. Once they are spent, no other shape is tried.


def fastest(
    graph: Graph,
    candidates: Sequence[Sequence[Backend]],
    inputs: dict[str, Array],
    nearby: Sequence[dict[str, Array]] = (),
) -> Program:
    """`nearby` are inputs of other shapes, on which the cost of a new shape is measured."""
    chains = {str(chain[0]): chain for chain in candidates}
    settings = candidates[0][0].settings
    key = ("fastest", *chains, repr((settings.precision, settings.threads, len(candidates[0]), settings.options)))
    if (stored := recall(graph, settings.cache_dir, key)) is not None:
        winner, note = json.loads(stored)
        return compile_graph(graph, chains[winner]).noting(f"{note}, as remembered")
    programs, left_out = _entrants(graph, chains, inputs)
    if len(programs) == 1 and not left_out:
        return next(iter(programs.values()))
    handicaps = {name: _NEW_SHAPE_SHARE * _cost_of_new_shape(program, nearby) for name, program in programs.items()}
    runs: dict[str, Callable[[], object]] = {
        n: functools.partial(p.executable.run, inputs) for n, p in programs.items()
    }
    ranking = rank(runs, next(iter(programs)), programs.pop, handicaps, settings.threads)
    outcomes = {name: f"{1000 * seconds:.3g} ms" for name, seconds in ranking.seconds.items()} | left_out
    note = "fastest: " + ", ".join(map(" ".join, outcomes.items()))
    if ranking.winner != next(iter(outcomes)):
        note += ", and that lead is within the noise"
    if ranking.is_certain:
        remember(graph, settings.cache_dir, key, json.dumps([ranking.winner, note]).encode())
    return programs[ranking.winner].noting(note)


def _cost_of_new_shape(program: Program, nearby: Sequence[dict[str, Array]]) -> float:
    """How much longer the first run of a shape takes than the second."""
    pairs: list[tuple[float, float]] = []
    for run in (functools.partial(program.executable.run, inputs) for inputs in nearby):
        if sum(map(sum, pairs)) < _NEW_SHAPE_SECONDS:
            with contextlib.suppress(OperationError):  # Inputs that were cut down may not fit one another.
                pairs.append((time_of(run), time_of(run)))
    return max(0, min(first for first, _ in pairs) - min(second for _, second in pairs)) if pairs else 0


def _entrants(
    graph: Graph, chains: dict[str, Sequence[Backend]], inputs: dict[str, Array]
) -> tuple[dict[str, Program], dict[str, str]]:
    """Those that give the right answer, the default first, and why each of the others is left out."""
    programs: dict[str, Program] = {}
    left_out: dict[str, str] = {}
    trusted = first_error = None
    # The others have to agree with the first that runs, so that one is a proven backend on the CPU if there is one.
    for name, chain in sorted(chains.items(), key=lambda item: (not item[1][0].proven, item[1][0].device != "cpu")):
        try:
            program = compile_graph(graph, chain)
            results = program.executable.run(inputs)
        except (NotSupportedError, OperationError, NeedsNumber, OverflowError) as error:
            first_error, left_out[name] = first_error or error, "could not run it"
            continue
        trusted = trusted or (program, results)
        if fault := disagreement(graph, (program, trusted[0]), results, trusted[1]):
            left_out[name] = fault
        else:
            programs[name] = program
    if first_error is not None and not programs:
        raise first_error
    return programs, left_out
