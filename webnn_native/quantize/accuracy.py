"""The error of a whole model: the worst of its outputs, as an upper bound on what unseen inputs will show."""

import copy
import math
import numbers
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..ir.data_types import Array
from ..signature import MLOperandDescriptor
from . import metrics

Results: TypeAlias = dict[str, Any]
Metric: TypeAlias = Callable[[Results, Results], float]

NAMED_METRICS = ("kl", "top1", "cosine")

_KL_FOR_SQUARED_ERROR = 8  # So an error of 0.05 allows a KL divergence of 0.02.
_WORST_CHANNEL = 4  # So many times the error is allowed in any one channel.
# The channels of logits, and of a cache that only later logits read, may be off by so many times the error.
_BEHIND_LOGITS = 6


class Verdict(NamedTuple):
    error: float
    # For each output, the plain means in the user's terms: some of `NAMED_METRICS`, "channel" and "differing".
    figures: Mapping[str, Mapping[str, float]] = {}


class Judge:
    """Give `observe` the exact results of every example before asking anything."""

    def __init__(self, outputs: Mapping[str, MLOperandDescriptor], metric: Metric | str | None) -> None:
        self._declared, self._metric = outputs, metric
        self._outputs: dict[str, metrics.Output] = {}
        self._logits: set[str] = set()
        self._caches: set[str] = set()

    def observe(self, exact: Results) -> None:
        for name, declared in self._declared.items():
            array = _as_array(exact[name])
            shape = declared.shape if len(declared.shape) == array.ndim else (None, *array.shape[1:])
            output = self._outputs.setdefault(name, metrics.Output(shape))
            if array.dtype.kind == "f":
                with np.errstate(all="ignore"):
                    output.observe(array)
        self._logits = {name for name, found in self._outputs.items() if "logit" in name.lower() and found.has_rows}
        self._caches = {name for name in self._outputs if self._logits and name.startswith(("present", "past"))}

    def verdict(self, pairs: Iterable[tuple[Results, Results]], is_bound: bool = True) -> Verdict:
        """From what a model gave and the exact results, for each example. The error is their mean, or a bound."""
        scores, seen = [], defaultdict[tuple[str, str], list[float]](list)
        channels, count = defaultdict[tuple[str, int | None], Any](float), 0
        for count, (got, exact) in enumerate(pairs, 1):  # noqa: B007
            figures, by_channel = self._measure(got, exact, for_the_report=True)
            scores.append(self._score(got, exact, figures))
            for key, figure in figures.items():
                seen[key].append(figure)
            for place, errors in by_channel.items():
                channels[place] += errors
        error = (
            _upper_bound(scores) if is_bound else float(np.nan_to_num(np.mean(scores), nan=math.inf, posinf=math.inf))
        )
        if self._metric is None:
            worst = (self._weight(name) * errors.max() / count for (name, _), errors in channels.items())
            error = math.sqrt(max(error, max(worst, default=0) / _WORST_CHANNEL**2))
        means: dict[str, dict[str, float]] = {}
        for (name, kind), found in seen.items():
            if name not in self._caches:
                means.setdefault(name, {})[kind] = float(np.mean(found)) ** (0.5 if kind == "channel" else 1)
        return Verdict(error, means)

    def harm(self, got: Results, base: Results) -> tuple[float, float]:
        """What one operator does, by the user's metric and by the default measure. Both add up over operators."""
        figures = self._measure(got, base, for_the_report=False)[0]
        default = self._default(figures)
        if callable(self._metric):
            return (_called(self._metric, got, base) - _called(self._metric, base, base)) ** 2, default
        # One operator seldom changes a top class, but brings that nearer.
        return default if self._metric is None else self._named(figures, self._metric.replace("top1", "kl")), default

    def _measure(
        self, got: Results, exact: Results, for_the_report: bool
    ) -> tuple[dict[tuple[str, str], float], dict[tuple[str, int | None], Array]]:
        figures: dict[tuple[str, str], float] = {}
        channels: dict[tuple[str, int | None], Array] = {}
        for name, output in self._outputs.items():
            ours, theirs = _as_array(got[name]), _as_array(exact[name])
            with np.errstate(all="ignore"):
                if ours.shape != theirs.shape or not _keeps_special_values(ours, theirs):
                    figures[name, "differing"] = math.inf
                elif theirs.dtype.kind != "f" or not theirs.size:
                    figures[name, "differing"] = np.count_nonzero(ours != theirs) / max(theirs.size, 1)
                else:
                    by_axis = output.channel_errors(ours, theirs)
                    channels |= {(name, axis): errors for axis, errors in by_axis.items()}
                    # A channel that is masked or untouched must not thin out the others' errors.
                    figures[name, "channel"] = max(
                        float(e.sum()) / max(int(np.count_nonzero(e)), 1) for e in by_axis.values()
                    )
                    if theirs.ndim and name not in self._caches:
                        figures |= {(name, k): f for k, f in self._by_row(name, ours, theirs, for_the_report).items()}
        return figures, channels

    def _by_row(self, name: str, got: Array, exact: Array, for_the_report: bool) -> dict[str, float]:
        output, figures = self._outputs[name], {}
        is_distribution = self._is_distribution(name) or self._metric in ("kl", "top1")
        if is_distribution or output.may_be_logits:
            figures["kl"] = output.kl_divergence(got, exact)
        if is_distribution and for_the_report:
            figures["top1"] = metrics.changed_top_classes(got, exact)
        if self._metric == "cosine" or (for_the_report and not is_distribution):
            figures["cosine"] = metrics.cosine_distance(got, exact)
        return figures

    def _is_distribution(self, name: str) -> bool:
        return name in self._logits or self._outputs[name].is_probabilities

    def _weight(self, name: str) -> float:
        return _BEHIND_LOGITS**-2 if self._is_distribution(name) or name in self._caches else 1.0

    def _score(self, got: Results, exact: Results, figures: Mapping[tuple[str, str], float]) -> float:
        if callable(self._metric):
            return _called(self._metric, got, exact)
        return self._default(figures) if self._metric is None else self._named(figures, self._metric)

    def _default(self, figures: Mapping[tuple[str, str], float]) -> float:
        """The square of the error. An output that may be logits has to pass both as that and by its channels."""
        squares = [0.0]
        for (name, kind), figure in figures.items():
            if kind == "channel":
                squares.append(self._weight(name) * figure)
            elif kind in ("kl", "differing"):
                squares.append(figure / _KL_FOR_SQUARED_ERROR if kind == "kl" else figure**2)
        return float(np.max(squares))

    def _named(self, figures: Mapping[tuple[str, str], float], metric: str) -> float:
        if any(figure == math.inf for (_, kind), figure in figures.items() if kind == "differing"):
            return math.inf
        found = {name: figure for (name, kind), figure in figures.items() if kind == metric}
        if not found:
            raise TypeError(f"optimize: the metric {metric!r} needs an output of floats that has an axis")
        distributions = [figure for name, figure in found.items() if metric != "cosine" and self._is_distribution(name)]
        return float(np.max(distributions or list(found.values())))


def _upper_bound(scores: Sequence[float]) -> float:
    """On their mean over all inputs like these. The fewer they are, the further above their own mean it lies."""
    count, mean = len(scores), float(np.mean(scores))
    if not math.isfinite(mean):
        return math.inf
    standard_error = float(np.std(scores, ddof=1)) / math.sqrt(count) if count > 1 else 0.0
    return mean + max((1 + 4 / count) * standard_error, 3 * abs(mean) / count**2)


def as_number(score: Any, what: str) -> float:
    if not isinstance(score, numbers.Real) and not (np.size(score) == 1 and np.asarray(score).dtype.kind in "biuf"):
        raise TypeError(f"optimize: {what} must return a number; got {type(score).__name__}")
    return float(np.asarray(score).item())


def _called(metric: Metric, got: Results, exact: Results) -> float:
    # One that works in place must not spoil the later comparisons.
    return as_number(metric(copy.deepcopy(got), copy.deepcopy(exact)), "metric")


def _keeps_special_values(got: Array, exact: Array) -> bool:
    """Masks, infinities and NaNs stay where they were, and no new infinity or NaN appears."""
    if exact.dtype.kind != "f":
        return True
    special = ~metrics.is_counted(exact)
    return bool(np.isfinite(got[~special]).all()) and np.allclose(got[special], exact[special], 0.05, equal_nan=True)


def _as_array(value: Any) -> Array:
    """A sequence or a map counts as all of its values together."""
    if not isinstance(value, list | Mapping):
        return np.asarray(value)
    items = value.values() if isinstance(value, Mapping) else value
    return np.concatenate([_as_array(item).ravel() for item in items] or [np.zeros(0)])
