"""Finds which of several runs is the fastest, on a machine that may be busy.

Other work only ever adds time, and it slows some runtimes more than others. So the contenders take turns, each is
judged by its few best times, and those count only once they agree with one another.
"""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple

LEAST_LEAD = 0.03  # Over the default, however quiet the machine is.

_BEST_TIMES = 5
_CLEAR_LOSS = 1.5
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 200
# A verdict waits for this much time or this many rounds, so that one burst of other work cannot cover the whole race.
_SETTLING_SECONDS, _SETTLING_ROUNDS = 1.5, 40
_MOST_SECONDS = 8.0
_LONG_RUN_SECONDS = 0.1


class Ranking(NamedTuple):
    winner: str
    seconds: dict[str, float]  # For a run of each contender, the fastest first.
    is_certain: bool  # False if the time ran out while the noise was still as large as the gaps.


def rank(
    runs: dict[str, Callable[[], object]],
    default: str,
    drop: Callable[[str], object] = lambda _: None,
    handicaps: Mapping[str, float] | None = None,
) -> Ranking:
    """The default wins unless another leads it by more than the noise. Clear losers leave `runs`, and go to `drop`.

    A contender's handicap is added to each of its times.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    start, is_certain = perf_counter(), False
    for rounds in range(1, _MOST_ROUNDS + 1):
        names = list(runs)
        for name in names[rounds % len(names) :] + names[: rounds % len(names)]:
            handicap = (handicaps or {}).get(name, 0)
            times[name].append(time_of(runs[name]) + handicap)
            if times[name][-1] < _LONG_RUN_SECONDS:  # The first run after another runtime finds the caches cold.
                times[name].append(time_of(runs[name]) + handicap)
        if rounds < _LEAST_ROUNDS:
            continue
        elapsed = perf_counter() - start
        has_settled = elapsed >= _SETTLING_SECONDS or rounds >= _SETTLING_ROUNDS
        leader = min(runs, key=lambda name: _best(times[name]))
        # Losing a core halves the speed at worst, so only a larger gap is clear this early.
        gap = _CLEAR_LOSS if has_settled else 2 * _CLEAR_LOSS
        for name in [name for name in runs if min(times[name]) > gap * statistics.median(times[leader])]:
            del runs[name]
            drop(name)
        others = (times[name] for name in runs if name != leader)
        is_certain = len(runs) == 1 or (has_settled and all(_is_decided(times[leader], other) for other in others))
        if is_certain or elapsed >= _MOST_SECONDS:
            break
    seconds = dict(sorted(((name, _best(own)) for name, own in times.items()), key=lambda item: item[1]))
    return Ranking(_winner(leader, default, {name: times[name] for name in runs}), seconds, is_certain)


def time_of(run: Callable[[], object]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def _best_few(times: list[float]) -> list[float]:
    return sorted(times)[: min(_BEST_TIMES, max(2, len(times) // 2))]


def _best(times: list[float]) -> float:
    return statistics.median_low(_best_few(times))


def _noise(*contenders: list[float]) -> float:
    return max(few[-1] / few[0] - 1 for few in map(_best_few, contenders))


def _is_decided(leader: list[float], other: list[float]) -> bool:
    """The lead is beyond the noise, or the noise is too small to hide a lead that matters."""
    noise = _noise(leader, other)
    return noise < LEAST_LEAD / 2 or _best(other) / _best(leader) - 1 > LEAST_LEAD + 2 * noise


def _winner(leader: str, default: str, times: Mapping[str, list[float]]) -> str:
    if default not in times:
        return leader
    lead = _best(times[default]) / _best(times[leader]) - 1
    return leader if lead > max(LEAST_LEAD, _noise(times[leader], times[default])) else default
