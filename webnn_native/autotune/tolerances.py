"""How near two answers have to be at each precision, and how near they are."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir.data_types import Array
from ..ir.graph import Graph, Origin
from ..placement import Site


class Grade(NamedTuple):
    """The error allowed: a `share` of an element plus the same share of its tensor's typical size, or else `least`.

    With fewer bits, single elements can be far out. The share then bounds the root mean square of the errors.
    """

    share: float
    least: float
    on_average: bool = False


FLOAT32 = Grade(1e-4, 1e-6)
FLOAT16 = Grade(2e-2, 1e-4)
# A value at a tie may round to either of two integers, and the step between them spreads through what follows.
QUANTIZED = Grade(0.2, 1e-4, True)


class Allowance(NamedTuple):
    one: Grade  # For an operator that is given the same inputs on both sides.
    many: Grade  # For what follows from many operators.
    of_largest: float  # For a whole model, as a `relative_error`. Beyond it a backend is wrong, whatever the cause.


PRECISIONS = {
    "float32": Allowance(FLOAT32, FLOAT32, 1e-3),
    "float16": Allowance(FLOAT16, FLOAT16, 0.02),
    "bfloat16": Allowance(Grade(0.02, 1e-4, True), Grade(0.05, 1e-4, True), 0.05),
    "int8": Allowance(Grade(0.1, 1e-4, True), QUANTIZED, 0.2),
    "int4": Allowance(Grade(0.25, 1e-4, True), Grade(0.5, 1e-4, True), 0.6),
}
_QUANTIZING = {"quantize_linear": "int8", "_dynamic_quantize": "int8", "_matmul_packed": "float16"}
_OUTLIER_SHARES = 4  # Under a grade on average, no element may be off by more than so many shares of the largest.
_MASK = -1e4  # What exporters add to hide a position is this or lower.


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
        values = _unmasked(wanted if is_float else wanted - np.median(wanted))  # A zero point is no part of the size.
        limit = max(self.grade.share * root_mean_square(values), self.steps)
        peak = _OUTLIER_SHARES * self.grade.share * np.abs(values).max(initial=0)
        # A mask is rounded too, by far more than the other values' size.
        counted = error[(wanted > _MASK) | (error > self.allowed(wanted))]
        return bool(root_mean_square(counted) <= limit and counted.max() <= peak)


def errors(got: Array, wanted: Array) -> Array:
    with np.errstate(all="ignore"):
        error = np.abs(got.astype(np.float64) - wanted)
    if "f" not in (got.dtype.kind, wanted.dtype.kind):
        return np.maximum(error, got != wanted)  # In float64, large integers that are next to each other are equal.
    return np.where(
        (got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    )


def root_mean_square(values: Array) -> float:
    with np.errstate(over="ignore"):
        return float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))) if values.size else 0.0


def typical_size(values: Array) -> float:
    return root_mean_square(_unmasked(values))


def _unmasked(values: Array) -> Array:
    """A mask is left out, or it would excuse any error in the elements beside it."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return finite[finite > lowest * 0.99] if finite.size and (lowest := finite.min()) <= _MASK else finite


def relative_error(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> float:
    """The largest difference in any output of numbers, over that output's largest magnitude."""
    worst = 0.0
    for name, wanted in expected.items():
        if not isinstance(wanted, np.ndarray) or wanted.dtype.kind not in "biuf":
            continue
        if actual[name].shape != wanted.shape:
            return np.inf
        if (differ := actual[name] != wanted).any():
            sizes = np.nan_to_num(np.abs(wanted[differ], dtype=np.float64), posinf=0)  # A mask has its own.
            error = errors(actual[name][differ], wanted[differ])
            with np.errstate(all="ignore"):
                shares = error / np.maximum(sizes, np.abs(_unmasked(wanted)).max(initial=0))
            worst = max(worst, float(shares[error > 0].max(initial=0)))
    return worst


def precisions_of(graph: Graph, sites: Mapping[Origin, Site]) -> set[str]:
    """Those that a graph is computed in: by its own operators, and by the choice of its backend."""
    found = {value.data_type for node in graph.nodes for value in node.outputs} & {"float16"}
    for node in graph.nodes:
        found.add("int8" if node.options.get("accuracy_level") == 4 else _QUANTIZING.get(node.op, "float32"))
        if node.data_type.startswith("float") and node.op != "cast" and node.origin in sites:
            found.add(str(sites[node.origin].data_type))
    return found & PRECISIONS.keys()


def disagreement(
    results: Mapping[str, Array], expected: Mapping[str, Array], precisions: Collection[str]
) -> str | None:
    """What to say of a backend whose `results` are further from those `expected` than the `precisions` explain."""
    coarsest = max(PRECISIONS[name] for name in ("float32", *precisions) if name in PRECISIONS)
    floats = {name: a for name, a in expected.items() if isinstance(a, np.ndarray) and a.dtype.kind == "f"}
    # With few bits a label or an index flips at a near tie, and the scores beside it tell more.
    error = relative_error(results, floats if floats and coarsest.many.on_average else expected)
    return None if error <= coarsest.of_largest else f"gave another answer (off by {error:.2g} of the largest value)"
