"""Measures how much each operator hurts, and so in which order to lower them."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence

import numpy as np

from ..context import MLContext
from ..errors import WebNNError
from ..ir.data_types import Array
from ..passes.optimize.precision.weighted import Kind
from ..quantize.analysis import Analysis
from ..quantize.operators import Operator
from ..quantize.treatments import Choice, gated_recipe
from .trials import GatedModel, Trials

_SHARE_OF_TIME, _MAX_SECONDS, _MAX_EXAMPLES = 0.3, 30, 8
# Shares of the allowed error. Aiming below it leaves room for the guess to miss, and for other examples.
_AIM, _CLOSE_ENOUGH = 0.95, 0.88
_LEAST_GAIN = 0.02
_TIE_BREAKING = 0.02


def measure_sensitivity(
    analysis: Analysis, trials: Trials, choice: Choice, operators: Sequence[Operator], context: MLContext
) -> dict[Operator, float]:
    """The error that each operator causes when it alone has its precision in `choice`.

    The user's metric or score may be too coarse to notice one operator, so the default measure breaks its ties. If time
    is short, the last operators are left out.
    """
    operators = [operator for operator in operators if operator.kind is not Kind.UNSEEN]
    if not operators:
        return {}
    with trials.build(gated_recipe(analysis, choice, operators), context) as model:
        assert isinstance(model, GatedModel)
        harms = _harms(trials, model, len(operators))
        if (lost := _lost_scores(trials, model, harms[:, 1])) is not None:
            harms[:, 0] = lost**2
    by_metric, by_default = harms.sum(0)
    weight = _TIE_BREAKING * by_metric / by_default if by_metric and by_default else 1.0
    return {operator: math.sqrt(own + weight * default) for operator, (own, default) in zip(operators, harms)}


def _harms(trials: Trials, model: GatedModel, count: int) -> Array:
    """A row for each operator that there was time for, as `Judge.harm` gives it."""
    harms: list[list[tuple[float, float]]] = [[] for _ in range(count)]
    start = time.monotonic()
    allowed, latest = min(_SHARE_OF_TIME * trials.seconds_left, _MAX_SECONDS), start + trials.seconds_left / 2
    for done, whole in enumerate(trials.examples[:_MAX_EXAMPLES], 1):
        example, model.open = trials.texts.shortened(whole) if trials.texts else whole, ()
        base = trials.judged(trials.run(model, example), example)
        for index in itertools.takewhile(lambda _: time.monotonic() < latest, range(count)):
            model.open = [index]
            harms[index].append(trials.judge.harm(trials.judged(trials.run(model, example), example), base))
        if (time.monotonic() - start) * (done + 1) / done > allowed:
            break
    means = np.reshape([np.mean(own, 0) for own in harms if own], (-1, 2))
    return np.asarray(np.nan_to_num(means, nan=math.inf).clip(0, 1e12))


def _lost_scores(trials: Trials, model: GatedModel, harms: Array) -> Array | None:
    """By `evaluate`. If that is slow, neighbours are tried together, and share their loss as they do their `harms`."""
    groups = int(min(len(harms), _SHARE_OF_TIME * trials.seconds_left / max(trials.evaluating_seconds, 1e-9)))
    if groups < 2:
        return None
    found = np.zeros(len(harms))
    for group in np.array_split(range(len(harms)), groups):
        model.open = group.tolist()
        try:
            lost = trials.lost_score(model)
        except (TypeError, WebNNError):  # It does more than run the model, such as to make a Decoder of it.
            return None
        if lost is None:
            return None
        found[group] = min(lost, 1e6) * np.sqrt((harms[group] + 1e-30) / (harms[group] + 1e-30).sum())
    return found


class Ladder:
    """Operators in the order of the harm that they do for the time that they save, and a search for how many to lower.

    Squared errors add up, roughly. So each guess is interpolated between the nearest counts that were measured.
    """

    def __init__(self, errors: dict[Operator, float], costs: dict[Operator, float], at_none: float, at_all: float):
        usual = statistics.median(errors.values()) if errors else 1.0
        harm = {operator: min(errors.get(operator, usual), 1e6) ** 2 + 1e-18 for operator in costs}
        self.operators = sorted(costs, key=lambda operator: harm[operator] / max(costs[operator], 1))
        self._harms = np.cumsum([0, *(harm[operator] for operator in self.operators)])
        self._costs = np.cumsum([0, *(costs[operator] for operator in self.operators)])
        self._fitting, self._failing = (0, at_none), (len(costs), at_all)

    def guess(self, max_error: float) -> int | None:
        """How many to try next, or None if little is left to gain."""
        (low, low_error), (high, high_error) = self._fitting, self._failing
        if high - low <= 1 or self._costs[high - 1] - self._costs[low] < _LEAST_GAIN * self._costs[-1]:
            return None
        if not 0 <= low_error < high_error < math.inf:
            return (low + high) // 2
        if low and low_error > _CLOSE_ENOUGH * max_error:
            return None
        share = ((_AIM * max_error) ** 2 - low_error**2) / (high_error**2 - low_error**2)
        harm = self._harms[low] + share * (self._harms[high] - self._harms[low])
        return min(max(int(np.searchsorted(self._harms, harm, "right")) - 1, low + 1), high - 1)

    def record(self, count: int, error: float, fits: bool) -> None:
        if fits:
            self._fitting = count, error
        else:
            self._failing = count, error
