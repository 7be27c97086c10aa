"""How far one output is from the exact one, in terms that no offset, mask or large channel can hide damage from."""

import math
from collections.abc import Sequence

import numpy as np

from ..autotune.tolerances import MASK
from ..ir.data_types import Array

_LEAST_SAMPLES = 4  # Of a channel, to tell its spread.
_FEW_CHANNELS = 16  # So few are likely to be unlike quantities, such as a box and its score.
# How far a typical logit, and the largest, may be from the middle. Scores that spread further feed no softmax.
_WIDEST_LOGITS, _LARGEST_LOGIT = 10.0, 100.0
_ROUNDING = 1e-4  # Of its mean: a channel that varies less is constant.


def is_counted(exact: Array) -> Array:
    """False for a mask, an infinity and a NaN, which have to be matched and then count no further."""
    return np.isfinite(exact) & (exact > 0.99 * MASK)


class Output:
    """What the exact results show of one float output: its channels' spreads, and whether it is a distribution."""

    def __init__(self, shape: Sequence[int | str | None]) -> None:
        """Channels lie along the second or the last axis, if the model fixes its size. None stands for all of it."""
        rank = len(shape)
        axes = [
            axis for axis in {min(1, rank - 1), rank - 1} if rank and isinstance(size := shape[axis], int) and size > 1
        ]
        self._shape = shape
        self._moments: dict[int | None, Array] = {axis: np.zeros((3, 1)) for axis in axes} or {None: np.zeros((3, 1))}
        self._typical = math.inf
        self.has_rows = self.is_probabilities = self.may_be_logits = rank - 1 in axes

    def observe(self, exact: Array) -> None:
        if exact.ndim != len(self._shape) or any(
            a is not None and exact.shape[a] != self._shape[a] for a in self._moments
        ):
            self._moments, self._shape = {None: np.zeros((3, 1))}, exact.shape  # Its sizes vary after all.
            self.is_probabilities &= exact.ndim > 0
        counted = is_counted(exact)
        if not counted.any():
            return
        values = np.where(counted, exact, 0).astype(np.float64)
        for axis, moments in self._moments.items():
            self._moments[axis] = moments + [_sums(part, axis) for part in (counted, values, values**2)]
        some = exact[counted][:: counted.size // 4096 + 1].astype(np.float64)
        self._typical = min(self._typical, float(np.median(np.abs(some - np.median(some)))) or math.inf)
        if self.is_probabilities:
            self.is_probabilities = bool(values.min() >= 0 and np.allclose(values.sum(-1), 1, atol=1e-2))
        is_wide = _WIDEST_LOGITS < self._typical < math.inf or exact[counted].max() - np.median(some) > _LARGEST_LOGIT
        self.may_be_logits &= not is_wide

    def channel_errors(self, got: Array, exact: Array) -> dict[int | None, Array]:
        """For each axis, the mean squared error of each channel over that channel's own variance."""
        counted = is_counted(exact)
        squares = np.square(np.subtract(got, exact, out=np.zeros(exact.shape), where=counted, dtype=np.float64))
        return {
            axis: _sums(squares, axis) / _sums(counted, axis).clip(1) / self._variances(axis) for axis in self._moments
        }

    def kl_divergence(self, got: Array, exact: Array) -> float:
        ours, theirs = map(self._log_probabilities, (got, exact))
        likely = (weights := np.exp(theirs)) > 0
        terms = np.subtract(theirs, ours, out=np.zeros(exact.shape), where=likely)
        return max(float((weights * terms).sum(-1, where=likely).mean()), 0.0)

    def _log_probabilities(self, scores: Array) -> Array:
        logits = np.log(scores.clip(1e-12, dtype=np.float64)) if self.is_probabilities else scores.astype(np.float64)
        logits -= logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))

    def _variances(self, axis: int | None) -> Array:
        count, sums, squares = self._moments[axis]
        means, typical = sums / count.clip(1), self._typical if math.isfinite(self._typical) else 0.0
        variances = (squares - sums * means) / (count - 1).clip(1)
        # Where the examples show no spread, the channel's own size stands for it, or else that of all the values.
        unknown = np.where(means == 0, typical, np.minimum(np.abs(means), typical or math.inf))
        unknown = np.where(len(means) > _FEW_CHANNELS and typical > 0, typical, unknown)
        is_known = (count >= _LEAST_SAMPLES) & (variances > (_ROUNDING * means) ** 2)
        return np.maximum(np.where(is_known, variances, np.square(unknown)), 1e-200)


def _sums(values: Array, axis: int | None) -> Array:
    return np.atleast_1d(values.sum(tuple(other for other in range(values.ndim) if other != axis)))


def changed_top_classes(got: Array, exact: Array) -> float:
    return float(np.mean(got.argmax(-1) != exact.argmax(-1)))


def cosine_distance(got: Array, exact: Array) -> float:
    ours, theirs = (np.where(is_counted(exact), values, 0).astype(np.float64) for values in (got, exact))
    norms = np.linalg.norm(ours, axis=-1) * np.linalg.norm(theirs, axis=-1)
    cosines = np.where(norms > 0, (ours * theirs).sum(-1) / norms, (ours == theirs).all(-1))
    return max(1 - float(cosines.mean()), 0.0)
