"""The autotuner: runs each contender, leaves out those that fail or give another answer, and times the rest."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from ..backends.base import Backend
from ..cache.folders import recall, remember
from ..errors import NotSupportedError, OperationError
from ..ir.data_types import Array
from ..ir.dims import NeedsNumber
from ..ir.graph import Graph
from ..runtime.executable import Buffers, DeviceLost, Executable, HostExecutable
from ..runtime.program import Program
from .timing import LEAST_LEAD, rank, time_of
from .tolerances import disagreement, precisions_of

_NEW_SHAPE_SHARE = 0.5  # Of the runs to come. Nothing tells yet whether it will be none or all.
_NEW_SHAPE_SECONDS = 0.3  # For each contender. Once they are spent, no other shape is tried.
_SHORT_RUN_SECONDS = 0.01

_Subject = TypeVar("_Subject")
Chain: TypeAlias = Sequence[Backend]
Feeds: TypeAlias = dict[str, Array]
Warn: TypeAlias = Callable[[str], None]


class Trial(NamedTuple, Generic[_Subject]):
    """A contender that is ready to run on the autotuner's inputs."""

    subject: _Subject
    run: Callable[[], Mapping[str, Array]]
    precisions: Collection[str]  # That it computes in.


def trial_of(graph: Graph, program: Program, inputs: Feeds) -> Trial[Program]:
    return Trial(program, functools.partial(program.executable.run, inputs), precisions_of(graph, program.sites))


def by_trust(backend: Backend) -> tuple[bool, bool]:
    """Sorts a proven backend on the CPU first, for the others to agree with."""
    return not backend.proven, backend.device != "cpu"


class Autotuner(Generic[_Subject]):
    """Each contender has to give the answer of the first that runs. That one is the default."""

    def __init__(self, contenders: Mapping[str, Callable[[], Trial[_Subject]]]) -> None:
        self.trials: dict[str, Trial[_Subject]] = {}
        self.left_out: dict[str, str] = {}  # Each with why.
        self.seconds: dict[str, float] = {}  # For a run of each, once `fastest` has timed them.
        trusted = first_error = None
        for name, prepare in contenders.items():
            try:
                trial = prepare()
                results = trial.run()
            except DeviceLost:
                raise
            except (NotSupportedError, OperationError, NeedsNumber, OverflowError) as error:
                first_error, self.left_out[name] = first_error or error, f"could not run it ({error})"
                continue
            trusted = trusted or (results, trial.precisions)
            if fault := disagreement(results, trusted[0], {*trial.precisions, *trusted[1]}):
                self.left_out[name] = fault
            else:
                self.trials[name] = trial
        if first_error is not None and not self.trials:
            raise first_error

    def fastest(self, threads: int | None, handicaps: Mapping[str, float] | None = None) -> tuple[str, str, bool]:
        """The winner, how each contender did, and whether the verdict is certain. Clear losers are freed early."""
        runs: dict[str, Callable[[], object]] = {name: trial.run for name, trial in self.trials.items()}
        ranking = rank(runs, next(iter(runs)), self.trials.pop, handicaps, threads)
        self.seconds = ranking.seconds
        outcomes = {name: f"{1000 * seconds:.3g} ms" for name, seconds in ranking.seconds.items()} | self.left_out
        doubt = "" if ranking.winner == next(iter(outcomes)) else ", and that lead is within the noise"
        return ranking.winner, ", ".join(map(" ".join, outcomes.items())) + doubt, ranking.is_certain


def fastest(
    graph: Graph,
    chains: Sequence[Chain],
    compile: Callable[[Chain], Program],
    inputs: Feeds,
    nearby: Sequence[Feeds],
    larger: Callable[[], Feeds | None],
) -> tuple[Backend, Program]:
    """For `"fastest"`. The cost of a new shape is measured on the `nearby` inputs, and a `larger` one breaks a tie."""
    named = {str(chain[0]): chain for chain in sorted(chains, key=lambda chain: by_trust(chain[0]))}
    settings = chains[0][0].settings
    key = ("fastest", *named, repr((settings.precision, settings.threads, len(chains[0]), settings.options)))
    if (stored := recall(graph, settings.cache_dir, key)) is not None:
        winner, note = json.loads(stored)
        return named[winner][0], compile(named[winner]).noting(f"fastest: {note}, as remembered")
    tuner = Autotuner(
        {n: functools.partial(lambda c: trial_of(graph, compile(c), inputs), c) for n, c in named.items()}
    )
    handicaps = {
        n: _NEW_SHAPE_SHARE * _cost_of_new_shape(t.subject.executable, nearby) for n, t in tuner.trials.items()
    }
    winner, note, is_certain = tuner.fastest(settings.threads, handicaps)
    best = tuner.seconds[winner]
    level = [name for name in tuner.trials if tuner.seconds[name] < (1 + 2 * LEAST_LEAD) * best]
    if len(level) > 1 and best < _SHORT_RUN_SECONDS and (batch := larger()):
        runs: dict[str, Callable[[], object]] = {n: trial_of(graph, tuner.trials[n].subject, batch).run for n in level}
        with contextlib.suppress(OperationError):
            if (on_more := rank(runs, winner, lambda _: None, {}, settings.threads).winner) != winner:
                winner, note = on_more, f"{note}, but {on_more} leads on a larger batch"
    if is_certain:
        remember(graph, settings.cache_dir, key, json.dumps([winner, note]).encode())
    return named[winner][0], tuner.trials[winner].subject.noting(f"fastest: {note}")


def _cost_of_new_shape(executable: Executable, nearby: Sequence[Feeds]) -> float:
    """How much longer the first run of a shape takes than the second."""
    pairs: list[tuple[float, float]] = []
    for run in (functools.partial(executable.run, inputs) for inputs in nearby):
        if sum(map(sum, pairs)) < _NEW_SHAPE_SECONDS:
            with contextlib.suppress(OperationError):  # Inputs that were cut down may not fit one another.
                pairs.append((time_of(run), time_of(run)))
    return max(0, min(first for first, _ in pairs) - min(second for _, second in pairs)) if pairs else 0


class CheckedOnce(HostExecutable):
    """For a backend that has never run on real hardware: it stays on the CPU unless its first answer is the CPU's."""

    def __init__(self, graph: Graph, program: Program, name: str, on_cpu: Callable[[], Program], warn: Warn) -> None:
        self._graph, self._program, self._name, self._on_cpu, self._warn = graph, program, name, on_cpu, warn
        self._is_checked, self._lock = False, threading.Lock()

    def run(self, inputs: Feeds) -> Feeds:
        with self._lock:
            if not self._is_checked:
                self._check(inputs)
        return self._program.executable.run(inputs)

    def dispatch(self, inputs: Buffers, outputs: Buffers) -> None:
        (self._program.executable.dispatch if self._is_checked else super().dispatch)(inputs, outputs)

    def _check(self, inputs: Feeds) -> None:
        programs = {"": self._on_cpu(), self._name: self._program}
        left_out = Autotuner(
            {n: functools.partial(trial_of, self._graph, p, inputs) for n, p in programs.items()}
        ).left_out
        if self._name in left_out:
            cause = f"{self._name} {left_out[self._name]}"
            self._program.sites.update(programs[""].as_fallback(cause).sites)
            self._program = programs[""]
            self._warn(f"staying on the CPU, because {cause}")
        self._is_checked = "" not in left_out
