"""Lets a second backend take over the shapes that keep coming, without making any run wait for its compiler."""

import contextvars
import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Future
from typing import NamedTuple

from cachetools import LRUCache

from ..backends.base import Backend
from ..ir.graph import Graph
from ..runtime.program import Program
from .background import in_background
from .select import Autotuner, Feeds, Warn, trial_of
from .timing import rank

_RUNS_BEFORE_COMPILING, _RUNS_BEFORE_WAITING = 2, 16
_MOST_SHAPES_COUNTED, _MOST_AWAITING = 4096, 4
_TIMING_SECONDS = 0.25  # Brief, since a user's run waits for it.

# While it is set, a run compiles and chooses at once whatever its shapes need.
is_warming_up = contextvars.ContextVar("is_warming_up", default=False)


class Alternative(NamedTuple):
    backend: Backend
    compile: Callable[[Mapping[str, int]], Program]
    is_for_each_shape: bool  # If not, one executable serves all, and shapes of about one size share a verdict.
    # It takes over if its time is under this many times that of the present one. None means without being timed.
    allowance: float | None
    is_expected: bool = False  # Whether the user is waiting for it, and so is told if it does not come.


class Takeover:
    """What serves a shape stays until the alternative has been compiled, found right, and found fast enough for it."""

    def __init__(self, graph: Graph, alternative: Alternative, warn: Warn) -> None:
        self._graph, self._alternative, self._warn = graph, alternative, warn
        self._serial = object()  # Keeps its keys apart from those of another takeover.
        self._waiting: tuple[Program, Program] | None = None
        self._visits: LRUCache[Hashable, int] = LRUCache(_MOST_SHAPES_COUNTED)
        # Under way, or done and awaiting their shape.
        self._compiling: LRUCache[Hashable, Future[Program]] = LRUCache(_MOST_AWAITING)
        self._lock = threading.Lock()

    def meanwhile(self, present: Program) -> Program:
        if not self._alternative.is_expected:
            return present
        if self._waiting is None or self._waiting[0] is not present:
            self._waiting = (
                present,
                present.noting(f"{self._alternative.backend} is built for a shape once it comes again"),
            )
        return self._waiting[1]

    def key(self, sizes: Mapping[str, int]) -> Hashable:
        """Equal for the sizes that share a verdict."""
        is_exact = self._alternative.is_for_each_shape
        return self._serial, *(size if is_exact else size.bit_length() for _, size in sorted(sizes.items()))

    def verdict(self, present: Program, sizes: Mapping[str, int], example: Callable[[], Feeds]) -> Program | None:
        """What serves these sizes from now on, or None if that is not known yet."""
        key, alternative, waits = self.key(sizes), self._alternative, is_warming_up.get()
        job_key = key if alternative.is_for_each_shape else None
        if not self._lock.acquire(blocking=waits):
            return None
        try:
            self._visits[key] = visits = self._visits.get(key, 0) + 1
            # A software GPU is there to check answers, which it could not if a short job ended before its compiler.
            waits = waits or (alternative.backend.is_software and visits >= _RUNS_BEFORE_WAITING)
            if job_key not in self._compiling:
                if not waits and (
                    visits < _RUNS_BEFORE_COMPILING or not all(j.done() for j in self._compiling.values())
                ):
                    return None
                self._compiling[job_key] = in_background(functools.partial(alternative.compile, dict(sizes)))
            job = self._compiling[job_key]
            if not (waits or (job.done() and visits >= _RUNS_BEFORE_COMPILING)):
                return None
            verdict = self._judged(present, job, example())
            if alternative.is_for_each_shape or not sizes:  # Otherwise it may yet win at other sizes.
                del self._compiling[job_key]
            del self._visits[key]
            return verdict
        finally:
            self._lock.release()

    def _judged(self, present: Program, job: Future[Program], inputs: Feeds) -> Program | None:
        graph, alternative, name = self._graph, self._alternative, str(self._alternative.backend)
        tuner = Autotuner(
            {"": lambda: trial_of(graph, present, inputs), name: lambda: trial_of(graph, job.result(), inputs)}
        )
        staying = present._replace(held_bytes=0)  # It is counted where it was first kept.
        if "" in tuner.left_out:  # The user's run is about to meet the same error.
            return None
        if name in tuner.left_out:
            if alternative.is_expected:
                self._warn(f"not using {name}, because it {tuner.left_out[name]}")
            return staying.noting(f"{name} {tuner.left_out[name]}")
        program = job.result() if alternative.is_for_each_shape else job.result()._replace(held_bytes=0)
        note = "built for this shape, which came again" if alternative.is_for_each_shape else "chosen by timing"
        if alternative.allowance is None:
            return program.noting(note)
        seconds = rank(
            {key: trial.run for key, trial in tuner.trials.items()}, "", most_seconds=_TIMING_SECONDS
        ).seconds
        new, old = 1000 * seconds[name], 1000 * seconds[""]
        if new < alternative.allowance * old:
            return program.noting(f"{note}: {new:.3g} ms, against {old:.3g} ms before")
        return staying.noting(f"{old:.3g} ms, against {new:.3g} ms on {name}")
