"""What the examples show about the values inside a model. Its size does not grow with theirs."""

import math

import numpy as np

from ..ir.data_types import Array

_SAMPLED_ROWS = 256
# Channels are correlated only within groups, which keeps the cost linear. Fewer rows than the least would show chance.
_GROUP, _LEAST_CORRELATED_ROWS, _CORRELATED_ROWS_EACH = 256, 128, 1024
# A histogram bins a float32 by its sign, its exponent and four bits of its fraction, so it needs no range beforehand.
_DROPPED_BITS = 19
_BINS = 1 << (32 - _DROPPED_BITS)
# Rare large values tend to matter more than their share of the squared error says.
_CLIPPING_PENALTY = 8
_KEPT_SHARES = np.concatenate([np.geomspace(1, 1 / 8, 19), np.geomspace(1, 2, 7)[1:]])
_GUMBEL_SCALE = math.sqrt(6) / math.pi  # Over the standard deviation.
_TAIL_ELEMENTS_EACH = 128


class Extent:
    """The size and the range of a value and, if `with_histogram`, how it is spread over that."""

    def __init__(self, with_histogram: bool) -> None:
        self.is_finite_float = True
        self._elements = 0
        self._ends: list[tuple[float, float]] = []  # Of each example.
        self.low = self.high = 0.0
        self._counts = np.zeros(_BINS, np.int64) if with_histogram else None

    @property
    def size(self) -> float:
        """In an example, on average."""
        return self._elements / max(len(self._ends), 1)

    def add(self, array: Array) -> None:
        self._elements += array.size
        if array.dtype.kind != "f":
            self.is_finite_float = False
            return
        low, high = float(array.min(initial=0)), float(array.max(initial=0))
        self.is_finite_float &= math.isfinite(high - low)
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._ends.append((low, high))
        if self._counts is not None and array.dtype == np.float32:
            self._counts += np.bincount(array.ravel().view(np.uint32) >> _DROPPED_BITS, minlength=_BINS)

    def best_range(self) -> tuple[float, float]:
        """The range for 8 bits at which rounding and clipping together lose least."""
        assert self._counts is not None
        bins = np.flatnonzero(self._counts[1:]) + 1  # Zero is held exactly.
        middles = ((2 * bins + 1) << (_DROPPED_BITS - 1)).astype(np.uint32).view(np.float32).astype(np.float64)
        values, counts = middles.clip(self.low, self.high), self._counts[bins]
        lows, highs = self.low * _KEPT_SHARES[:, None], self.high * _KEPT_SHARES[:, None]
        below, above = np.maximum(lows - values, 0) ** 2 @ counts, np.maximum(values - highs, 0) ** 2 @ counts
        reach = self._reach(values, counts)
        below += 2 * reach[0] ** 2 * np.exp(-np.maximum(self.low - lows[:, 0], 0) / reach[0])
        above += 2 * reach[1] ** 2 * np.exp(-np.maximum(highs[:, 0] - self.high, 0) / reach[1])
        rounding = counts.sum() * ((highs.T - lows) / 255) ** 2 / 12
        losses = rounding + _CLIPPING_PENALTY * (below[:, None] + above)
        low, high = np.unravel_index(losses.argmin(), losses.shape)
        return float(lows[low, 0]), float(highs[high, 0])

    def _reach(self, values: Array, counts: Array) -> Array:
        """The scale on which other inputs will go past each end of the examples. A small value feels that."""
        between_ends = _GUMBEL_SCALE * np.std(self._ends, 0)
        # The ends of a few examples often lie close together by chance, so the shape of the tails counts too.
        tails = [_mean_excess(sign * values, counts, _TAIL_ELEMENTS_EACH * len(self._ends)) for sign in (-1, 1)]
        is_bound = (np.ptp(self._ends, 0) == 0) & (len(self._ends) > 1)
        return np.where(is_bound, 0, np.maximum(between_ends, tails)).clip(1e-30)


def _mean_excess(values: Array, counts: Array, elements: int) -> float:
    """By how much the largest positive `elements` of a histogram are above the least of them, on average."""
    order = np.argsort(-values)[: np.count_nonzero(values > 0)]
    taken = np.diff(np.minimum(counts[order].cumsum(), elements), prepend=0)
    tail = values[order][taken > 0]
    return float(np.average(tail, weights=taken[taken > 0]) - tail[-1]) if tail.size else 0.0


class Channels:
    """Statistics of each channel of a matmul's or a convolution's input, and a sample of its rows."""

    def __init__(self, axis: int, examples: int, keeps_sample: bool) -> None:
        self._axis, self._examples = axis, examples
        self._rows_each = math.ceil(_SAMPLED_ROWS / examples) if keeps_sample else 0
        self._random = np.random.default_rng(0)
        self._means: list[Array] = []
        self._samples: list[Array] = []
        self._lows: Array | float = math.inf
        self._highs: Array | float = -math.inf
        self._squares: Array | float = 0.0
        self._rows = 0
        self._products: list[Array] = []
        self._sum: Array | float = 0.0
        self._correlated = 0

    def add(self, array: Array) -> None:
        if not array.size:
            return
        rows = np.moveaxis(array, self._axis, -1).reshape(-1, array.shape[self._axis]).astype(np.float32, copy=False)
        self._rows += len(rows)
        self._means.append(rows.mean(0))
        self._squares = self._squares + np.einsum("ij,ij->j", rows, rows).astype(np.float64) / len(rows)
        shuffled = self._random.permutation(len(rows))
        if len(rows) * self._examples >= _LEAST_CORRELATED_ROWS:
            some = rows[shuffled[:_CORRELATED_ROWS_EACH]]
            products = [group.T @ group for group in np.split(some, range(_GROUP, some.shape[1], _GROUP), 1)]
            self._products = [old + new for old, new in zip(self._products, products)] or products
            self._sum, self._correlated = self._sum + some.sum(0, np.float64), self._correlated + len(some)
        if self._rows_each:
            self._lows, self._highs = np.minimum(self._lows, rows.min(0)), np.maximum(self._highs, rows.max(0))
            self._samples.append(rows[shuffled[: self._rows_each]])

    def sample(self) -> Array:
        return np.concatenate(self._samples)

    def mean(self) -> Array:
        """Shrunk towards 0 as far as it is uncertain, since a correction by chance would harm other examples."""
        mean, count = np.mean(self._means, 0), len(self._means)
        if self._rows == 1:
            return np.zeros_like(mean)
        variance = np.var(self._means, 0, ddof=1) / count if count > 1 else self.spread(mean) ** 2 / (self._rows - 1)
        return (mean * np.maximum(1 - variance / np.maximum(mean**2, 1e-30), 0)).astype(np.float32)

    def second_moments(self, center: Array | None) -> list[Array]:
        """The mean of `(x - center)^T (x - center)` for each group of channels. Empty if there were too few rows."""
        found = []
        for index, products in enumerate(self._products):
            group = slice(index * _GROUP, (index + 1) * _GROUP)
            mean = np.asarray(self._sum)[group] / self._correlated
            off = mean if center is None else mean - center[group]
            moment = products / self._correlated - np.outer(mean, mean) + np.outer(off, off)
            # The fewer the rows, the more of a correlation is chance. The rest covers the rounding of the sums.
            doubt = len(moment) / self._correlated / 2 * np.abs(moment.diagonal())
            found.append(moment + np.diag(doubt + 1e-4 * products.diagonal() / self._correlated))
        return found if all(np.isfinite(moment).all() for moment in found) else []

    def spread(self, center: Array | float) -> Array:
        """The root mean square of the distance from `center`."""
        squares = self._squares / len(self._means) - 2 * center * np.mean(self._means, 0) + center**2
        return np.sqrt(np.maximum(squares, 0))

    def reach(self, center: Array | float) -> Array:
        """The greatest distance from `center`."""
        return np.maximum(self._highs - center, center - self._lows)
