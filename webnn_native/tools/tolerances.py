"""How near two results have to be, and how near they are."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..ir.data_types import FLOATS, Array
from ..ir.graph import Graph, Node, Value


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
# For each low precision, the grade of one operator, and that of what follows from many.
LOW_PRECISIONS = {
    "bfloat16": (Grade(0.02, 1e-4, True), Grade(0.05, 1e-4, True)),
    "int8": (Grade(0.1, 1e-4, True), QUANTIZED),
    "int4": (Grade(0.25, 1e-4, True), Grade(0.5, 1e-4, True)),
}
# Under a grade on average, no element may be off by more than this many shares of the largest magnitude.
_OUTLIER_SHARES = 4

_MASK = -1e4  # What exporters add to hide a position is this or lower.
_PRODUCTS = ("conv2d", "conv_transpose2d", "gemm", "matmul", "_matmul_packed")
_SUMS = ("attention", "conv", "cumulative", "gemm", "gru", "lstm", "matmul", "norm", "reduce_mean", "sum", "softmax")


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


def sums(node: Node) -> bool:
    """Whether its rounding depends on the order in which a kernel adds."""
    return any(word in node.op for word in _SUMS)


class Tolerances:
    """The tolerance of each value of some graphs, which follows the coarsest arithmetic that leads to it.

    For a value that they do not have, such as a host step's result, that is the coarsest in any of them.
    """

    def __init__(
        self,
        graphs: Iterable[Graph],
        precision: str = "exact",
        rtol: float | None = None,
        atol: float | None = None,
        half: bool = False,
    ) -> None:
        """`half` is for a device that computes in float16 whatever it does not do at a lower `precision`."""
        self._precision, self._rtol, self._atol = precision, rtol, atol
        self._fine: dict[Value | None, Grade] = {}
        self._coarse: dict[Value | None, Grade] = {}
        self._quantized: set[Value | None] = set()
        self._integer_products: set[Value] = set()
        self._base = base = FLOAT16 if half or precision == "float16" else FLOAT32
        for node in (node for graph in graphs for node in graph.nodes):
            fine = max([self._plain(node), *(self._fine.get(value, base) for value in node.inputs)])
            own = QUANTIZED if _quantizes(node) else self._low(node, 1)
            coarse = max([fine, own, *(self._coarse.get(value, base) for value in node.inputs)])
            self._fine.update(dict.fromkeys(node.outputs, fine))
            self._coarse.update(dict.fromkeys(node.outputs, coarse))
            if _quantizes(node) or (node.op in ("cast", "identity", "reshape") and node.inputs[0] in self._quantized):
                self._quantized.update(node.outputs)
            if node.op == "_matmul_integer" or (node.op == "cast" and node.inputs[0] in self._integer_products):
                self._integer_products.update(node.outputs)
        for grades in (self._fine, self._coarse):
            grades[None] = max(grades.values(), default=base)

    def of(self, value: Value | None) -> Tolerance:
        """What needs no further look."""
        return Tolerance(self._fine.get(value, self._base), self._rtol, self._atol)

    def with_steps(self, value: Value | None) -> Tolerance:
        """For a value that follows from rounding to few bits, once each operator has been found right by itself."""
        return Tolerance(self._coarse.get(value, self._base), self._rtol, self._atol, 2 * (value in self._quantized))

    def by_itself(self, node: Node) -> Tolerance:
        """For one operator, given the same inputs on both sides."""
        grade = max(self._plain(node), self._low(node, 0))
        return Tolerance(grade, self._rtol, self._atol, steps=int(_quantizes(node)))

    def _plain(self, node: Node) -> Grade:
        has_half = any(value.data_type == "float16" for value in (*node.inputs, *node.outputs))
        return FLOAT16 if has_half or node.origin.precision == "float16" else self._base

    def _low(self, node: Node, which: int) -> Grade:
        precision = node.origin.precision or self._precision
        # At accuracy levels above 1, a packed product may round its other operand, as far as to int8.
        rounds_input = node.op.endswith("_dynamic") or node.options.get("accuracy_level", 0) > 1
        # A backend may fuse quantising, the integer product and its scaling. It then rounds the input for itself.
        rounds_input |= node.op == "mul" and not self._integer_products.isdisjoint(node.inputs)
        if rounds_input or (node.op == "gather" and precision == "int4"):  # Tables keep 8 bits.
            precision = "int8"
        elif precision != "bfloat16" and node.op not in (
            *_PRODUCTS,
            "gather",
        ):
            # A runtime may do all in bfloat16, but only these in integers.
            return FLOAT32
        is_low = precision in LOW_PRECISIONS and node.data_type in FLOATS
        return LOW_PRECISIONS[precision][which] if is_low else FLOAT32


def _quantizes(node: Node) -> bool:
    return node.op in ("quantize_linear", "_dynamic_quantize")
