"""How near two results have to be, and how near they are."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value

# The error allowed, as a share of an element plus the same share of its tensor's typical size; then the least allowed.
FLOAT32 = (1e-4, 1e-6)
FLOAT16 = (2e-2, 1e-4)
# A value at a tie may round to either of two integers, and the step between them spreads through what follows. Single
# elements can then be far out, so the same share also bounds the root mean square of the errors, and that decides.
QUANTIZED = (0.2, 1e-4)

_MASK = -1e4  # What exporters add to hide a position is this or lower.


class Difference(NamedTuple):
    """`error`, `actual` and `expected` are those of the element at `place`, which is furthest beyond its tolerance."""

    wrong: int
    size: int
    error: float
    place: tuple[int, ...]
    actual: float
    expected: float

    def __str__(self) -> str:
        return (
            f"{self.wrong} of {self.size} elements differ; the worst, at {list(self.place)}, is {self.actual:.9g} "
            f"for {self.expected:.9g}, an error of {self.error:.3g}"
        )


@dataclass(frozen=True)
class Tolerance:
    """`rtol` and `atol` are the user's. One that is None follows from `grade`."""

    grade: tuple[float, float] = FLOAT32
    rtol: float | None = None
    atol: float | None = None
    steps: int = 0  # By how much integers may differ.

    def compare(self, actual: Array, expected: Array) -> Difference:
        """The two have one shape. NaN matches NaN, and an infinity matches itself."""
        if expected.size == 0:
            return Difference(0, 0, 0.0, (), 0.0, 0.0)
        got, wanted = actual.reshape(-1), expected.reshape(-1)
        with np.errstate(all="ignore"):
            if wanted.dtype.kind == "f" or got.dtype.kind == "f":
                error = np.abs(got.astype(np.float64) - wanted)
                error[(got == wanted) | (np.isnan(got) & np.isnan(wanted))] = 0
                error[np.isnan(error)] = np.inf
                share, least = self.grade
                rtol = share if self.rtol is None else self.rtol
                atol = max(share * _typical_size(wanted), least) if self.atol is None else self.atol
            else:
                # Through float64 alone, two large integers that are next to each other would be equal.
                error = np.maximum(np.abs(got.astype(np.float64) - wanted), got != wanted)
                rtol, atol = self.rtol or 0, self.steps if self.atol is None else self.atol
            excess = error - (atol + rtol * np.abs(np.where(np.isfinite(wanted), wanted, 0), dtype=np.float64))
        wrong = int(np.count_nonzero(excess > 0))
        if wrong and (self.grade, self.rtol, self.atol) == (QUANTIZED, None, None):
            wrong *= bool(np.sqrt(np.mean(error * error)) > max(QUANTIZED[0] * _typical_size(wanted), self.steps))
        worst = int(np.argmax(excess if wrong else error))
        index = tuple(map(int, np.unravel_index(worst, expected.shape)))
        return Difference(wrong, wanted.size, float(error[worst]), index, got[worst].item(), wanted[worst].item())


def _typical_size(values: Array) -> float:
    """The root mean square. A mask is left out, or it would excuse any error in the elements beside it."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if finite.size and (lowest := finite.min()) <= _MASK:
        finite = finite[finite > lowest * 0.99]
    return float(np.sqrt(np.mean(finite * finite))) if finite.size else 0.0


class Tolerances:
    """The tolerance of each value of a graph, which follows the coarsest arithmetic that leads to it."""

    def __init__(self, graph: Graph, half: bool, rtol: float | None = None, atol: float | None = None) -> None:
        self._half, self._rtol, self._atol = half, rtol, atol
        self._after_half: set[Value] = set()
        self._after_quantizing: set[Value] = set()
        self._quantized = {value for node in graph.nodes if _quantizes(node) for value in node.outputs}
        for node in graph.nodes:
            if _has_half(node) or not self._after_half.isdisjoint(node.inputs):
                self._after_half.update(node.outputs)
            if _quantizes(node) or not self._after_quantizing.isdisjoint(node.inputs):
                self._after_quantizing.update(node.outputs)

    def of(self, value: Value) -> Tolerance:
        grade = FLOAT16 if self._half or value in self._after_half else FLOAT32
        return Tolerance(grade, self._rtol, self._atol)

    def with_steps(self, value: Value) -> Tolerance:
        """For a value that may follow from ties which were broken the other way."""
        if value not in self._after_quantizing:
            return self.of(value)
        return Tolerance(QUANTIZED, self._rtol, self._atol, steps=2 * (value in self._quantized))

    def by_itself(self, node: Node) -> Tolerance:
        """For one operator, given the same inputs on both sides."""
        if node.op == "_matmul_packed" and _quantizes(node):
            return Tolerance(QUANTIZED, self._rtol, self._atol)
        grade = FLOAT16 if self._half or _has_half(node) else FLOAT32
        return Tolerance(grade, self._rtol, self._atol, steps=int(_quantizes(node)))


def _has_half(node: Node) -> bool:
    return any(value.data_type == "float16" for value in (*node.inputs, *node.outputs))


def _quantizes(node: Node) -> bool:
    # At accuracy levels above 1, a packed product may round its other operand, as far as to int8.
    return node.op in ("quantize_linear", "_dynamic_quantize") or node.options.get("accuracy_level", 0) > 1
