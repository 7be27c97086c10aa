"""Tells a label that rounding may have decided either way from one that is wrong."""

from collections.abc import Callable

import numpy as np

from ...ir.data_types import FLOATS, Array
from ...ir.graph import Graph, Node, Value
from ..tolerances import Tolerances

_RANKING = ("arg_max", "arg_min", "_top_k")
_COMPARING = ("equal", "greater", "greater_or_equal", "lesser", "lesser_or_equal", "not_equal")
_KEEPING_ORDER = ("cast", "identity", "reshape")


def decides(node: Node) -> bool:
    """Whether the least change in a float input can change its result by a whole step."""
    if node.data_type not in FLOATS:
        return False
    truncates = node.op == "cast" and node.outputs[0].data_type not in FLOATS
    return truncates or node.op in (*_RANKING, *_COMPARING, "ceil", "floor", "round_even", "sign")


def near_tie(
    graph: Graph, output: Value, actual: Array, tolerances: Tolerances, reference: Callable[[Value], Array]
) -> Node | None:
    """The operator that chose `output`, if each choice in `actual` is as good as the reference's, within tolerance."""
    makers = {value: node for node in graph.nodes for value in node.outputs}
    while (node := makers.get(output)) and node.op in _KEEPING_ORDER:
        output = node.inputs[0]
    if node is None or output.data_type in FLOATS or node.op not in (*_RANKING, *_COMPARING):
        return None
    scores, expected = reference(node.inputs[0]), reference(output)
    if actual.size != expected.size or actual.dtype.kind not in "biuf":
        return None
    actual, width = actual.reshape(expected.shape), _width(node.inputs[0], scores, makers, tolerances, reference)
    if node.op in _COMPARING:
        near = np.abs(scores.astype(np.float64) - reference(node.inputs[1])) <= width
        return node if (near & np.isin(actual, (0, 1)) | (actual == expected)).all() else None
    axis = node.options["axis"]
    if expected.ndim < scores.ndim:
        actual, expected = np.expand_dims(actual, axis), np.expand_dims(expected, axis)
    if (
        not np.isin(actual, np.arange(scores.shape[axis])).all()
        or (np.diff(np.sort(actual, axis), axis=axis) == 0).any()
    ):
        return None
    chosen, best = (np.take_along_axis(scores, found.astype(np.int64), axis) for found in (actual, expected))
    widths = np.take_along_axis(np.broadcast_to(width, scores.shape), expected.astype(np.int64), axis)
    with np.errstate(invalid="ignore"):
        return node if ((chosen == best) | (np.abs(chosen.astype(np.float64) - best) <= widths)).all() else None


def _width(
    value: Value, scores: Array, makers: dict[Value, Node], tolerances: Tolerances, reference: Callable[[Value], Array]
) -> Array:
    """How far apart two scores may be, and still change places."""
    tolerance, maker = tolerances.with_steps(value), makers.get(value)
    if not tolerance.grade.on_average or scores.dtype.kind != "f":
        return 2 * tolerance.allowed(scores) if scores.dtype.kind == "f" else tolerance.allowed(scores)
    if maker is not None and maker.op == "dequantize_linear":
        return np.asarray(2.5 * reference(maker.inputs[1]).max())  # Each may be one step off.
    return np.asarray(tolerance.grade.share * np.std(scores[np.isfinite(scores)], dtype=np.float64))
