"""Choosing the next token from its logits."""

import math
import numbers

import numpy as np

from ..errors import ValidationError
from ..ir.data_types import Array


class Sampler:
    """Greedy at a temperature of 0. Otherwise `top_k` narrows the choice, and then `top_p` does."""

    def __init__(self, temperature: float, top_k: int | None, top_p: float, seed: int | None) -> None:
        for name, number in (("temperature", temperature), ("top_p", top_p)):
            if not isinstance(number, numbers.Real):
                raise ValidationError(f"{name} must be a number; got {number!r}")
        if not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, and finite; got {temperature}")
        if not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1; got {top_p}")
        self._temperature, self._top_p = temperature, top_p
        self._top_k = None if top_k is None else checked_count("top_k", top_k, 1)
        self._random = np.random.default_rng(seed)

    def choose(self, logits: Array) -> int:
        best = int(logits.argmax())  # That of a NaN, if there is one.
        if not logits[best] > -math.inf:
            raise ValueError("no token can be chosen: the logits hold NaN, or all are minus infinity")
        if not self._temperature or logits[best] == math.inf:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        if self._top_p < 1:
            total = weights.sum()
            # Tokens this unlikely cannot be needed even all together, which leaves few to sort.
            likely = np.flatnonzero(weights >= (1 - self._top_p) * total / len(weights))
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(np.cumsum(weights[order]), self._top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        return int(self._random.choice(tokens, p=weights / weights.sum()))


def checked_count(name: str, value: object, lowest: int) -> int:
    if not isinstance(value, numbers.Integral):
        raise ValidationError(f"{name} must be an integer; got {value!r}")
    if int(value) < lowest:
        raise ValueError(f"{name} must be {lowest} or more; got {value}")
    return int(value)
