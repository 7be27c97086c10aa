"""How many times as long a run takes now, with the machine's own change of speed taken out."""

import math
from typing import NamedTuple

from ..results import BenchResult, Cost

_DRIFT = 1.1  # Between two quiet runs on several threads, beyond what either run shows.
_SHORT_RUN_SECONDS = 5e-4  # Cold, a shorter run is mostly the fetching of its code.
_MEMORY_DRIFT = 0.05  # The yardstick tells the speed of memory less well than that of arithmetic.
_LEAST_SECONDS_FOR_THREADS = 1e-3  # A shorter run's time is mostly that of waking its threads.


class Slowdown(NamedTuple):
    ratio: float
    least: float  # What noise cannot explain.


def machine_change(old: Cost, new: Cost) -> float:
    """How many times as long the same run would take now."""
    ratios = {
        name: new.yardsticks[name] / seconds for name, seconds in old.yardsticks.items() if name in new.yardsticks
    }
    return max(1 + sum(share * (ratios.get(name, 1) - 1) for name, share in old.mix.items()), 1e-3)


def of_costs(old: Cost, new: Cost, has_same_yardsticks: bool) -> Slowdown:
    """Another NumPy may have made the yardsticks faster. They can then excuse a run, but not accuse it."""
    machine = machine_change(old, new) if has_same_yardsticks else max(machine_change(old, new), 1)
    before, after = (old.warm, new.warm) if old.warm.seconds < _SHORT_RUN_SECONDS else (old.cold, new.cold)
    least = after.low / before.high / machine / (1 + _MEMORY_DRIFT * old.mix.get("memory", 0))
    return Slowdown(after.seconds / before.seconds / machine, least)


def of_medians(old: BenchResult, new: BenchResult) -> Slowdown:
    assert old.median is not None and new.median is not None
    spread = math.prod(high / low for low, high in filter(None, (old.median_interval, new.median_interval)))
    return Slowdown(new.median / old.median, new.median / old.median / math.sqrt(spread))


def of_threads(old: BenchResult, new: BenchResult, machine: float) -> Slowdown | None:
    """What one thread cannot show, such as work that is no longer shared out. None unless the machine was quiet."""
    if new.was_busy or (new.median or 0) < _LEAST_SECONDS_FOR_THREADS:
        return None
    ratio, least = of_medians(old, new)
    return Slowdown(ratio / max(machine, 1), least / max(machine, 1) / _DRIFT)
