"""How near two answers have to be at each precision, and how near they are."""

from collections.abc import Collection, Mapping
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
MASK = -1e4  # What exporters add to hide a position is this or lower.


def errors(got: Array, wanted: Array) -> Array:
    with np.errstate(all="ignore"):
        error = np.abs(got.astype(np.float64) - wanted)
    if "f" not in (got.dtype.kind, wanted.dtype.kind):
        return np.maximum(error, got != wanted)  # In float64, large integers that are next to each other are equal.
    return np.where(
        (got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, np.nan_to_num(error, nan=np.inf, posinf=np.inf)
    )


def unmasked(values: Array) -> Array:
    """A mask is left out, or it would excuse any error in the elements beside it."""
    finite = values[np.isfinite(values)].astype(np.float64)
    return finite[finite > lowest * 0.99] if finite.size and (lowest := finite.min()) <= MASK else finite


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
                shares = error / np.maximum(sizes, np.abs(unmasked(wanted)).max(initial=0))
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
