"""Times that `compare` can trust on a machine that is shared, and that changes speed from one day to the next.

A run on several threads slows down severalfold when a neighbour takes one core, and by another factor on each runtime,
so nothing can correct its time. A run on one thread, on the processor's clock, only misses the turns that others take.
What is left is the speed of the machine itself, which the yardsticks show.

A neighbour also takes the shared cache, so a model that fits in it would be faster on some days. Every round therefore
streams through more memory than that holds, and a run starts cold on all days. A very short run is then mostly the
fetching of its code, so it is timed warm too.
"""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
import psutil

from ...autotune.timing import take_turns, time_of
from ..results import Cost, Estimate

_Key = TypeVar("_Key", bound=Hashable)

# One build of a model may be a tenth slower than the next, by where its weights land in memory. So there are several.
PASSES = 5
_LEAST_ROUNDS, _MOST_ROUNDS, _SECONDS_EACH = 2, 16, 0.4  # Of a pass.
_WARM_SECONDS = 0.001  # Warm runs are timed together, so many that they take this long.
_LONG_RUN_SECONDS = 0.004  # A longer run is timed only cold.
_BEST_OF_A_PASS = 10  # A percentile. Other work only ever adds time.
_OF_THE_PASSES = 5, 30, 60  # The middle one is the cost, and the others bound it.
_WAITING = 0.5  # A run that sleeps, and has the processor for less of its time, waits for something else.
_HAS_FINE_CLOCK = sys.platform != "win32"  # Windows counts the processor's time in ticks of 16 ms.

_STREAMED_BYTES = 64 << 20
_CALL_SECONDS = 2e-5  # About what Python adds to a run.


class Work(NamedTuple):
    run: Callable[[], object]
    is_on_cpu: bool = True
    weight_bytes: int = 0


def _yardsticks() -> dict[str, Work]:
    """Saved results hold their times, so they must never change. None uses a runtime, whose slowdown it would hide."""
    tiles, weights = np.ones((16, 64, 64), np.float32), np.ones((16, 16, 64, 64), np.float32)
    products, stream, short = np.empty_like(tiles), np.ones(_STREAMED_BYTES // 4, np.float32), np.ones(8)
    return {
        # Each matmul is too small for BLAS to use threads.
        "arithmetic": Work(lambda: [np.matmul(tiles, layer, out=products) for layer in weights]),
        "memory": Work(stream.max),
        "python": Work(lambda: [short + short for _ in range(200)]),
    }


class _Samples:
    def __init__(self, work: Work) -> None:
        self._work = work
        work.run()
        switches = psutil.Process().num_ctx_switches
        before = switches().voluntary
        self.seconds = min(time_of(work.run) for _ in range(2))
        self._sleeps = switches().voluntary - before >= 2
        self._repeats = math.ceil(_WARM_SECONDS / max(self.seconds, 1e-7))
        self._times: list[list[float]] = []

    def take(self) -> None:
        cold = self._timed(1)
        self._times.append(cold + (self._timed(self._repeats) if self.seconds < _LONG_RUN_SECONDS else cold))

    def best(self) -> list[float]:
        """Cold and then warm, each on the processor's clock and on the wall's, and last whether it sleeps."""
        return [*np.percentile(self._times, _BEST_OF_A_PASS, axis=0).clip(1e-9).tolist(), self._sleeps]

    def _timed(self, repeats: int) -> list[float]:
        run, processor, wall = self._work.run, time.process_time(), time.perf_counter()
        for _ in range(repeats):
            run()
        return [(time.process_time() - processor) / repeats, (time.perf_counter() - wall) / repeats]


class CostMeter(Generic[_Key]):
    def __init__(self) -> None:
        self._yardsticks = _yardsticks()
        self._passes: defaultdict[_Key | str, list[list[float]]] = defaultdict(list)

    def take_pass(self, works: Mapping[_Key, Work], after_round: Callable[[], object]) -> None:
        """Those on the CPU must have been built for one thread."""
        own: dict[_Key | str, _Samples] = {key: _Samples(work) for key, work in works.items()}
        affordable = _SECONDS_EACH * len(own) / sum(samples.seconds for samples in own.values())
        own |= {name: _Samples(work) for name, work in self._yardsticks.items()}
        rounds = int(np.clip(affordable, _LEAST_ROUNDS, _MOST_ROUNDS))
        take_turns({key: samples.take for key, samples in own.items()}, rounds, np.inf, after_round=after_round)
        for key, samples in own.items():
            self._passes[key].append(samples.best())

    def cost(self, key: _Key, work: Work) -> Cost:
        fixed = {name: self._estimates(name, found) for name, found in self._yardsticks.items()}
        yardsticks = {name: (warm if name == "python" else cold).seconds for name, (cold, warm, _) in fixed.items()}
        cold, warm, clock = self._estimates(key, work)
        python = min(_CALL_SECONDS / warm.seconds, 1)
        memory = min(work.weight_bytes / _STREAMED_BYTES * yardsticks["memory"] / cold.seconds, 1 - python)
        mix = {"python": python, "memory": memory, "arithmetic": max(1 - python - memory, 0)}
        return Cost(cold, warm, clock, yardsticks, mix if work.is_on_cpu else {"python": python})

    def _estimates(self, key: _Key | str, work: Work) -> tuple[Estimate, Estimate, Literal["processor", "wall"]]:
        columns = np.percentile(self._passes[key], _OF_THE_PASSES, axis=0).T.tolist()
        cold, cold_wall, warm, warm_wall, sleeps = (Estimate(middle, low, high) for low, middle, high in columns)
        waits = sleeps.low == 1 and warm.seconds < _WAITING * warm_wall.seconds
        if _HAS_FINE_CLOCK and work.is_on_cpu and not waits:
            return cold, warm, "processor"
        return cold_wall, warm_wall, "wall"
