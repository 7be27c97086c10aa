"""Finds which of several runs is the fastest, on a machine that may be busy.

Other work only ever adds time, and it slows some runtimes more than others. So the contenders take turns, each is
judged by its few best times, and a verdict waits until those agree and were taken while the machine was quiet.
"""

import os
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from time import perf_counter, process_time
from typing import NamedTuple, TypeVar

LEAST_LEAD = 0.03  # A smaller difference does not matter.

_BEST_TIMES, _LEAST_QUIET_TIMES = 5, 3
_CLEAR_LOSS = 1.5
_DRIFT = 0.05  # From one build of a graph, or one second, to the next.
_WORST_SLOWDOWN = 4.0  # When a busy machine takes a core from threads that wait for one another.
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
_SETTLING_SECONDS, _SETTLING_ROUNDS = 1.0, 40  # A verdict waits for either.
_LONG_RUN_SECONDS = 0.1
_WINDOW_SECONDS = 0.05  # The system counts the processors' time in ticks of 10 ms.
_TOLERATED_LOAD = 0.15  # Of the cores that a run uses.

_Name = TypeVar("_Name", bound=Hashable)


class Ranking(NamedTuple):
    winner: str
    seconds: dict[str, float]  # For a run of each contender, the fastest first.
    is_certain: bool  # False if the time ran out while the noise was still as large as the gaps.
    bounds: Mapping[str, tuple[float, float]] = {}  # Between which each time would lie on a quiet machine.


class _Times:
    """One contender's."""

    def __init__(self) -> None:
        self.all: list[float] = []
        self.disturbed = 0  # How many were taken while other processes wanted its cores.

    @property
    def quiet(self) -> int:
        return len(self.all) - self.disturbed

    @property
    def best_few(self) -> list[float]:
        return sorted(self.all)[: min(_BEST_TIMES, max(2, self.quiet // 2))]

    @property
    def best(self) -> float:
        return (few := self.best_few)[(len(few) - 1) // 2]

    @property
    def noise(self) -> float:
        return self.best_few[-1] / self.best_few[0] - 1

    @property
    def bounds(self) -> tuple[float, float]:
        slowdown = 1 + self.noise if self.quiet >= _LEAST_QUIET_TIMES else _WORST_SLOWDOWN
        return min(self.all) / slowdown / (1 + _DRIFT), self.best_few[-1] * (1 + _DRIFT)


class _LoadWatcher:
    """Marks the times that were taken while other processes took cores that the contenders use."""

    def __init__(self, threads: int | None) -> None:
        cores = os.cpu_count() or 1
        used = min(threads or cores, cores)
        self._tolerated = cores - used + _TOLERATED_LOAD * used
        self._start, self._others = perf_counter(), seconds_of_other_processes()
        self._taken: list[_Times] = []

    def add(self, times: _Times, seconds: float) -> None:
        times.all.append(seconds)
        self._taken.append(times)
        if (elapsed := perf_counter() - self._start) >= _WINDOW_SECONDS:
            others = seconds_of_other_processes()
            for each in self._taken if (others - self._others) / elapsed > self._tolerated else ():
                each.disturbed += 1
            self._start, self._others, self._taken = perf_counter(), others, []


def seconds_of_other_processes() -> float:
    import psutil

    spent = psutil.cpu_times()
    return sum(getattr(spent, kind, 0) for kind in ("user", "nice", "system", "steal")) - process_time()


def rank(
    runs: dict[str, Callable[[], object]],
    default: str,
    drop: Callable[[str], object] = lambda _: None,
    handicaps: Mapping[str, float] | None = None,
    threads: int | None = None,
    most_seconds: float = 10.0,
) -> Ranking:
    """The default wins unless another leads it by over half the noise. Clear losers leave `runs`, and go to `drop`.

    A contender's handicap is added to each of its times. `threads` is how many a run uses, if not all the cores.
    """
    times, load = {name: _Times() for name in runs}, _LoadWatcher(threads)
    start, is_certain = perf_counter(), False
    for rounds, names in enumerate(_turns(runs, _MOST_ROUNDS), 1):
        for name in names:
            # The first run after another runtime finds the processor's caches cold.
            for _ in range(2 if min(times[name].all, default=0) < _LONG_RUN_SECONDS else 1):
                load.add(times[name], time_of(runs[name]) + (handicaps or {}).get(name, 0))
        if rounds < _LEAST_ROUNDS:
            continue
        elapsed, leader = perf_counter() - start, min(runs, key=lambda name: times[name].best)
        for name in [name for name in runs if _has_lost(times[name], times[leader])]:
            del runs[name]
            drop(name)
        has_settled = elapsed >= _SETTLING_SECONDS or rounds >= _SETTLING_ROUNDS
        others = [times[name] for name in runs if name != leader]
        is_certain = not others or (has_settled and all(_is_decided(times[leader], other) for other in others))
        if is_certain or elapsed >= most_seconds:
            break
    first, usual = times[leader], times[default]
    leads = default not in runs or usual.best / first.best - 1 > max(LEAST_LEAD, first.noise, usual.noise) / 2
    seconds = dict(sorted(((name, own.best) for name, own in times.items()), key=lambda item: item[1]))
    return Ranking(leader if leads else default, seconds, is_certain, {name: own.bounds for name, own in times.items()})


def time_of(run: Callable[[], object]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def take_turns(
    runs: Mapping[_Name, Callable[[], object]],
    rounds: int,
    seconds_each: float,
    least_rounds: int = _LEAST_ROUNDS,
    after_round: Callable[[], object] = lambda: None,
) -> dict[_Name, list[float]]:
    """The seconds of each call, for reports. A contender that has had its time sits out."""
    times: dict[_Name, list[float]] = {name: [] for name in runs}
    for turn, names in enumerate(_turns(runs, rounds)):
        for name in (name for name in names if turn < least_rounds or sum(times[name]) < seconds_each):
            times[name].append(time_of(runs[name]))
        after_round()
    return times


def _turns(contenders: Collection[_Name], rounds: int) -> Iterator[list[_Name]]:
    """The order of each round, among those that are left. Changing who starts spreads the machine's drift."""
    for turn in range(rounds):
        names = list(contenders)
        yield names and names[turn % len(names) :] + names[: turn % len(names)]


def _has_lost(contender: _Times, leader: _Times) -> bool:
    """Losing a core may more than halve the speed, so the gap has to be far larger until there are quiet times."""
    gap = _CLEAR_LOSS if contender.quiet >= _LEAST_QUIET_TIMES else 3 * _CLEAR_LOSS
    return min(contender.all) > gap * leader.best_few[-1]


def _is_decided(leader: _Times, other: _Times) -> bool:
    """The lead is beyond the noise, or the noise is too small to hide a lead that matters."""
    noise = max(leader.noise, other.noise)
    is_clear = other.best / leader.best - 1 > LEAST_LEAD + 2 * noise
    is_level = noise < LEAST_LEAD / 2 and min(leader.quiet, other.quiet) >= 2 * _BEST_TIMES
    return min(leader.quiet, other.quiet) >= _LEAST_QUIET_TIMES and (is_clear or is_level)
