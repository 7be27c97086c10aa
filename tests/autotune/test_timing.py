"""The timer: on a simulated clock, and on the real one with work of known cost."""

import functools
import random
import time

import pytest

from webnn_native.autotune import timing


class Machine:
    """Another process takes a core in bursts. That slows each contender by a factor of its own."""

    def __init__(self, monkeypatch, seed=0, burst=0.0, quiet=1e9, jitter=0.01):
        self.now, self.others, self.calls = 0.0, 0.0, []
        self._random, self._burst, self._period, self._jitter = random.Random(seed), burst, burst + quiet, jitter
        self._phase = self._random.uniform(0, self._period)
        monkeypatch.setattr(timing, "perf_counter", lambda: self.now)
        monkeypatch.setattr(timing, "seconds_of_other_processes", lambda: round(self.others, 2))
        monkeypatch.setattr(timing.os, "cpu_count", lambda: 2)

    def contender(self, name, seconds, when_busy=2.0):
        def run():
            self.calls.append(name)
            for _ in range(10):
                is_busy = (self.now + self._phase) % self._period < self._burst
                step = seconds / 10 * (when_busy if is_busy else 1) * (1 + self._random.expovariate(1) * self._jitter)
                self.now, self.others = self.now + step, self.others + is_busy * step * 2 / 3

        return run

    def rank(self, **contenders):
        dropped = []
        runs = {name: self.contender(name, *figures) for name, figures in contenders.items()}
        return timing.rank(runs, "default", dropped.append), dropped


@pytest.mark.parametrize(("burst", "quiet"), [(0.1, 0.1), (0.3, 0.3), (1.0, 0.5), (2.0, 2.0)])
@pytest.mark.parametrize(("other", "winner"), [((0.070, 1.1), "default"), ((0.052, 2.5), "other")])
def test_bursts_do_not_turn_the_ranking_round(monkeypatch, burst, quiet, other, winner):
    for seed in range(20):
        ranking, _ = Machine(monkeypatch, seed, burst, quiet).rank(default=(0.06, 2.0), other=other)
        assert ranking.winner == winner, seed


def test_a_small_lead_does_not_unseat_the_default(monkeypatch):
    ranking, _ = Machine(monkeypatch).rank(default=(0.01,), other=(0.0099,))
    assert (ranking.winner, ranking.is_certain) == ("default", True)


def test_a_close_contest_is_timed_for_longer_and_may_stay_doubtful(monkeypatch):
    clear = Machine(monkeypatch, jitter=0.5)
    assert clear.rank(default=(0.2,), other=(0.02,))[0].is_certain
    close = Machine(monkeypatch, jitter=0.5)
    assert not close.rank(default=(0.2,), other=(0.2,))[0].is_certain and close.now > 3 * clear.now


def test_a_clear_loser_is_dropped_early(monkeypatch):
    machine = Machine(monkeypatch)
    ranking, dropped = machine.rank(default=(0.01,), other=(0.009,), slow=(0.05,))
    assert (ranking.winner, dropped) == ("other", ["slow"])
    assert machine.calls.count("slow") < machine.calls.count("other") / 3


@pytest.mark.parametrize("default", ["short", "long"])
def test_the_real_clock_ranks_work_of_known_cost(default):
    """A sleep is never shorter than was asked, and a busy machine is unlikely to stretch every one fiftyfold."""
    costs = {"long": 0.05, "short": 0.001}
    runs = {name: functools.partial(time.sleep, seconds) for name, seconds in costs.items()}
    times, ranking = timing.take_turns(runs, 3, 1), timing.rank(dict(runs), default)
    assert ranking.winner == "short" and list(ranking.seconds) == ["short", "long"]
    for name, cost in costs.items():
        assert len(times[name]) == 3 and min(ranking.seconds[name], *times[name]) >= 0.9 * cost
