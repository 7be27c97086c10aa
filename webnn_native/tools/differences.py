"""Which elements of a result are beyond a tolerance, for the tools that report it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..autotune.tolerances import FLOAT32, MASK, Grade, errors, unmasked
from ..ir.data_types import Array

_OUTLIER_SHARES = 4  # Under a grade on average, no element may be off by more than so many shares of the largest.


class Difference(NamedTuple):
    """`error`, `actual` and `expected` are those of the element at `place`, which is furthest beyond its tolerance."""

    wrong: int
    size: int
    error: float
    place: tuple[int, ...] = ()
    actual: float = 0
    expected: float = 0
    problem: str = ""  # Why the two cannot be compared by their elements.

    def __str__(self) -> str:
        return self.problem or (
            f"{self.wrong} of {self.size} elements differ; the worst, at {list(self.place)}, is {self.actual:.9g} "
            f"for {self.expected:.9g}, an error of {self.error:.3g}"
        )


def incomparable(problem: str) -> Difference:
    return Difference(1, 1, np.inf, problem=problem)


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` are the user's. One that is None follows from `grade`."""

    grade: Grade = FLOAT32
    rtol: float | None = None
    atol: float | None = None
    steps: int = 0  # By how much integers may differ. Labels and indices may not, so it is 0 for them.

    def allowed(self, expected: Array) -> Array:
        """The error allowed in each element."""
        if expected.dtype.kind == "f":
            rtol = self.grade.share if self.rtol is None else self.rtol
            atol = max(self.grade.share * typical_size(expected), self.grade.least) if self.atol is None else self.atol
        else:
            rtol, atol = self.rtol or 0, self.steps if self.atol is None else self.atol
        return atol + rtol * np.abs(np.where(np.isfinite(expected), expected, 0), dtype=np.float64)

    def compare(self, actual: Array, expected: Array) -> Difference:
        """NaN matches NaN, and an infinity matches itself."""
        if actual.shape != expected.shape:
            return incomparable(f"its shape is {list(actual.shape)}, and the reference's is {list(expected.shape)}")
        if expected.size == 0:
            return Difference(0, 0, 0.0)
        got, wanted = actual.reshape(-1), expected.reshape(-1)
        if not {got.dtype.kind, wanted.dtype.kind} <= set("biuf"):
            pairs = (f"it has {a!r} for {b!r}" for a, b in zip(got.tolist(), wanted.tolist()) if a != b)
            return next(map(incomparable, pairs), Difference(0, wanted.size, 0.0))
        error = errors(got, wanted)
        excess = error - self.allowed(wanted)
        wrong = int(np.count_nonzero(excess > 0))
        if wrong and self._holds_on_average(error, wanted):
            wrong = 0
        worst = int(np.argmax(excess if wrong else error))
        index = tuple(map(int, np.unravel_index(worst, expected.shape)))
        return Difference(wrong, wanted.size, float(error[worst]), index, got[worst].item(), wanted[worst].item())

    def _holds_on_average(self, error: Array, wanted: Array) -> bool:
        is_float = wanted.dtype.kind == "f"
        if not self.grade.on_average or (self.rtol, self.atol) != (None, None) or not (is_float or self.steps):
            return False
        values = unmasked(wanted if is_float else wanted - np.median(wanted))  # A zero point is no part of the size.
        limit = max(self.grade.share * root_mean_square(values), self.steps)
        peak = _OUTLIER_SHARES * self.grade.share * np.abs(values).max(initial=0)
        # A mask is rounded too, by far more than the other values' size.
        counted = error[(wanted > MASK) | (error > self.allowed(wanted))]
        return bool(root_mean_square(counted) <= limit and counted.max() <= peak)


def root_mean_square(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def typical_size(values: Array) -> float:
    return root_mean_square(unmasked(values))
