"""How far a model's results are from the exact ones."""

import copy
import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from ..ir.data_types import Array

Results: TypeAlias = dict[str, Any]
Metric: TypeAlias = Callable[[Results, Results], float]


def error_of(pairs: Iterable[tuple[Results, Results]], metric: Metric | None = None) -> float:
    """From what a model gave and the exact results, for each example. What cannot be compared is infinitely wrong."""
    error = _worst_output(pairs) if metric is None else float(np.mean([_score(metric, *pair) for pair in pairs]))
    return math.inf if math.isnan(error) else error


def _score(metric: Metric, got: Results, exact: Results) -> float:
    score = metric(got, copy.deepcopy(exact))  # One that works in place must not spoil the later comparisons.
    if not isinstance(score, numbers.Real) and not (np.size(score) == 1 and np.asarray(score).dtype.kind in "biuf"):
        raise TypeError(f"optimize: metric must return a number; got {type(score).__name__}")
    return float(np.asarray(score).item())


def _worst_output(pairs: Iterable[tuple[Results, Results]]) -> float:
    sums: dict[str, Array] = {}
    roots: dict[str, bool] = {}
    for got, exact in pairs:
        for name, wanted in exact.items():
            ours, theirs = _as_array(got[name]), _as_array(wanted)
            if ours.shape != theirs.shape:
                return math.inf
            roots[name] = theirs.dtype.kind == "f"
            found = _squared_norms(ours, theirs) if roots[name] else (np.count_nonzero(ours != theirs), theirs.size)
            sums[name] = sums.get(name, np.zeros(2)) + found
    with np.errstate(all="ignore"):
        errors = [(wrong / all) ** (0.5 if roots[name] else 1) for name, (wrong, all) in sums.items() if wrong != 0]
    return float(np.max(errors, initial=0))


def _squared_norms(got: Array, exact: Array) -> tuple[float, float]:
    """Of the difference, and of the exact values. An infinity or a NaN has to be matched, and then does not count."""
    finite = np.isfinite(exact)
    if not finite.all():
        if not np.array_equal(got[~finite], exact[~finite], equal_nan=True):
            return math.inf, 1.0
        got, exact = got[finite], exact[finite]
    with np.errstate(all="ignore"):
        wide = exact.astype(np.float64)
        return float(np.square(got - wide).sum()), float(np.square(wide).sum())


def _as_array(value: Any) -> Array:
    """A sequence or a map counts as all of its values together."""
    if not isinstance(value, list | Mapping):
        return np.asarray(value)
    items = value.values() if isinstance(value, Mapping) else value
    return np.concatenate([_as_array(item).ravel() for item in items] or [np.zeros(0)])
