"""Choosing the next token from its logits."""

import math
import numbers

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import Array

_BLOCK = 512
_LARGEST_SCALE = float(np.finfo(np.float32).max)


class Sampler:
    """Greedy at a temperature of 0. Otherwise `top_k`, `top_p` and `min_p` narrow the choice in turn.

    A choice takes one random number, and goes through the tokens in the order of their ids. So a seed gives the same
    tokens where rounding swaps two that are about as likely.
    """

    def __init__(
        self, temperature: float, top_k: int | None, top_p: float, seed: int | None, min_p: float = 0.0
    ) -> None:
        for name, number in (("temperature", temperature), ("top_p", top_p), ("min_p", min_p)):
            if not isinstance(number, numbers.Real):
                raise ValidationError(f"{name} must be a number; got {number!r}")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, and finite; got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1; got {top_p}")
        if not 0 <= min_p <= 1:
            raise ValueError(f"min_p must be from 0 to 1; got {min_p}")
        self._temperature, self._top_p, self._min_p = float(temperature), float(top_p), float(min_p)
        self._top_k = None if top_k is None else checked_count("top_k", top_k, 1)
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # That of a NaN, if there is one.
        if not logits[best] > -math.inf:
            raise ValueError("no token can be chosen: the logits hold NaN, or all are minus infinity")
        if not self._temperature or logits[best] == math.inf:
            return best
        tokens, weights = self.candidates(logits)
        place = _draw(weights, self._random.random())
        return place if tokens is None else int(tokens[place])

    def candidates(self, logits: Array) -> tuple[Array | None, Array]:
        """The tokens that may be chosen, or None for all, and their probabilities over that of the likeliest."""
        tokens = None
        if self._top_k is not None and self._top_k < len(logits):
            tokens = _highest(logits, self._top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.subtract(logits, logits.max(), dtype=np.promote_types(logits.dtype, np.float32))
            weights *= min(max(1 / self._temperature, 1 / _LARGEST_SCALE), _LARGEST_SCALE)
            np.exp(weights, out=weights)
        if self._top_p == 1 and not self._min_p:
            return tokens, weights
        kept = (
            _nucleus(weights, self._top_p, self._min_p) if self._top_p < 1 else np.flatnonzero(weights >= self._min_p)
        )
        return kept if tokens is None else tokens[kept], weights[kept]


def _highest(logits: Array, count: int) -> Array:
    """The places of the `count` highest, and of any that tie with the last, as in transformers."""
    # The maxima of columns bound the last from below, which leaves few to partition.
    columns = min(max(_BLOCK, 4 * count), len(logits))
    maxima = logits[: len(logits) // columns * columns].reshape(-1, columns).max(axis=0)
    places = np.flatnonzero(logits >= np.partition(maxima, -count)[-count])
    values = logits[places]
    return places if len(places) <= count else places[values >= np.partition(values, -count)[-count]]


def _nucleus(weights: Array, top_p: float, least: float) -> Array:
    """The places of the fewest weights that make up `top_p` of all, without those below `least`."""
    total = float(weights.sum())
    # Tokens this unlikely cannot be needed even all together, which leaves few to sort.
    places = np.flatnonzero(weights >= max((1 - top_p) * total / len(weights), least))
    likely = weights[places]
    falling = np.sort(likely)[::-1]
    count = min(int(np.cumsum(falling, dtype=np.float64).searchsorted(top_p * total)) + 1, len(falling))
    is_kept = likely > falling[count - 1]
    is_kept[np.flatnonzero(likely == falling[count - 1])[: count - np.count_nonzero(is_kept)]] = True
    return places[is_kept]


def _draw(weights: Array, uniform: float) -> int:
    """It finds the block first, since a running sum over a whole vocabulary is slow."""
    start = 0
    if len(weights) > _BLOCK:
        block, uniform = _locate(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)), uniform)
        start = block * _BLOCK
    return start + _locate(weights[start : start + _BLOCK], uniform)[0]


def _locate(weights: Array, share: float) -> tuple[int, float]:
    """The weight in which a share of the sum of all ends, and how far into it. That is never a weight of 0."""
    ends = np.cumsum(weights, dtype=np.float64)
    point = min(share * ends[-1], math.nextafter(ends[-1], 0))
    place = int(ends.searchsorted(point, "right"))
    return place, (point - (ends[place - 1] if place else 0)) / float(weights[place])


def checked_count(name: str, value: object, lowest: int) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValidationError(f"{name} must be an integer; got {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be {lowest} or more; got {value}")
    return int(value)
