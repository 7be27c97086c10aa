"""Gives a second backend its chance at shapes that keep coming, without making any run wait for its build."""

import collections
import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from time import perf_counter
from typing import NamedTuple

from ..backends.base import Backend
from ..errors import NotSupportedError, OperationError
from ..ir.data_types import Array
from ..ir.dims import NeedsNumber
from ..ir.graph import Graph
from ..runtime.executable import DeviceLost
from .agreement import disagreement
from .auto import Warn
from .background import Background
from .kept import KeptBuilds
from .program import Program
from .timing import time_of

CLEARLY_SLOWER = 1.3

_RUNS_BEFORE_BUILDING, _RUNS_BEFORE_WAITING = 2, 16
_MOST_SHAPES_COUNTED, _MOST_BUILDS_AWAITING = 4096, 4
_MOST_ROUNDS, _LEAST_ROUNDS, _TIMING_SECONDS = 8, 2, 0.25


class Challenger(NamedTuple):
    backend: Backend
    build: Callable[[Mapping[str, int]], Program]
    is_for_each_shape: bool  # If not, one build serves all, and shapes of about one size share a verdict.
    # It takes over if its time is under this many times the incumbent's. None means without being timed.
    allowance: float | None


class Challenge:
    """The incumbent serves a shape until the challenger has been built, found right, and found fast enough for it."""

    def __init__(self, graph: Graph, incumbent: Program, challenger: Challenger, warn: Warn) -> None:
        self._graph, self._incumbent, self._challenger, self._warn = graph, incumbent, challenger, warn
        waiting = f"{challenger.backend} is built for a shape once it comes again"
        self._meanwhile = incumbent.noting(waiting) if challenger.is_for_each_shape else incumbent
        self._verdicts: KeptBuilds[Program] = KeptBuilds()
        self._visits: collections.OrderedDict[Hashable, int] = collections.OrderedDict()
        self._builds: dict[Hashable, Background[Program]] = {}  # Under way, or done and awaiting their shape.
        self._lock = threading.Lock()

    def program(self, sizes: Mapping[str, int], example: Callable[[], dict[str, Array]], waits: bool) -> Program:
        """With `waits`, the verdict on these sizes is reached now."""
        is_exact = self._challenger.is_for_each_shape
        key = tuple(size if is_exact else size.bit_length() for _, size in sorted(sizes.items()))
        if (settled := self._verdicts.find(key)) is not None:
            return settled
        if not self._lock.acquire(blocking=waits):
            return self._meanwhile
        try:
            if (settled := self._verdicts.find(key)) is not None:
                return settled
            visits = self._count_visit(key)
            # A software GPU is there to check answers, which it could not if a short job ended before its build.
            waits = waits or (self._challenger.backend.is_software and visits >= _RUNS_BEFORE_WAITING)
            if visits < _RUNS_BEFORE_BUILDING and not waits:
                return self._meanwhile
            build = self._build_for(key if is_exact else None, dict(sizes), waits)
            if build is None or not (build.is_done or (waits and build.wait())):
                return self._meanwhile
            verdict = self._judged(build, example())
            if is_exact or not sizes:  # Otherwise it may yet win at other sizes.
                del self._builds[key if is_exact else None]
            del self._visits[key]
            return self._verdicts.keep(key, verdict)
        finally:
            self._lock.release()

    def _count_visit(self, key: Hashable) -> int:
        self._visits[key] = self._visits.pop(key, 0) + 1
        if len(self._visits) > _MOST_SHAPES_COUNTED:
            self._visits.popitem(last=False)
        return self._visits[key]

    def _build_for(self, key: Hashable, sizes: Mapping[str, int], waits: bool) -> Background[Program] | None:
        """None while another shape's is under way."""
        if key not in self._builds:
            if not waits and not all(build.is_done for build in self._builds.values()):
                return None
            if len(self._builds) == _MOST_BUILDS_AWAITING:
                del self._builds[next(iter(self._builds))]
            self._builds[key] = Background(functools.partial(self._challenger.build, sizes))
        return self._builds[key]

    def _judged(self, build: Background[Program], inputs: dict[str, Array]) -> Program:
        incumbent, challenger = self._incumbent, self._challenger
        staying = incumbent._replace(held_bytes=0)
        expected = incumbent.executable.run(inputs)
        try:
            program = build.result()
            fault = disagreement(self._graph, (program, incumbent), program.executable.run(inputs), expected)
        except DeviceLost:
            raise
        except (NotSupportedError, OperationError, OverflowError, NeedsNumber) as error:
            fault = f"could not run it: {error}"
        if fault is not None:
            if challenger.is_for_each_shape:
                self._warn(f"not using {challenger.backend}, because it {fault}")
            return staying.noting(f"{challenger.backend} {fault}")
        if not challenger.is_for_each_shape:
            program = program._replace(held_bytes=0)
        note = "built for this shape, which came again" if challenger.is_for_each_shape else ""
        if challenger.allowance is None:
            return program.noting(note)
        ours, theirs = _best_times((program, incumbent), inputs)
        if ours < challenger.allowance * theirs:
            return program.noting(
                f"{note or 'chosen by timing'}: {1000 * ours:.3g} ms, against {1000 * theirs:.3g} ms before"
            )
        return staying.noting(f"{1000 * theirs:.3g} ms, against {1000 * ours:.3g} ms on {challenger.backend}")


def _best_times(programs: tuple[Program, Program], inputs: dict[str, Array]) -> list[float]:
    """Brief, since a user's run waits for it."""
    best, start = [float("inf")] * len(programs), perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for index, program in enumerate(programs):
            best[index] = min(best[index], time_of(functools.partial(program.executable.run, inputs)))
        if rounds >= _LEAST_ROUNDS and perf_counter() - start > _TIMING_SECONDS:
            break
    return best
