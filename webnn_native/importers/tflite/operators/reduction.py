"""Operators that combine the elements along axes."""

import math

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ops import MLOperand
from ....passes.legalize.decompositions.movement import dimension
from ..flatbuffer import Damaged
from ..node import TfliteNode, lowers

_REDUCTIONS = {
    "MEAN": "reduce_mean", "REDUCE_ALL": "reduce_min", "REDUCE_ANY": "reduce_max", "REDUCE_MAX": "reduce_max",
    "REDUCE_MIN": "reduce_min", "REDUCE_PROD": "reduce_product", "SUM": "reduce_sum",
}  # fmt: skip
_LEAST_NORM = 1e-6


@lowers(*_REDUCTIONS)
def _reduce(n: TfliteNode) -> MLOperand:
    x, keep = n.x(), n.option("keep_dims")
    axes = sorted({n.axis(axis) for axis in n.integers(1)}) if x.shape else []
    count = dims.product(x.shape[axis] for axis in axes)
    # With a dynamic axis there may be no element, and then the mean of floats is 0 / 0.
    may_be_empty = dims.names_in(count) and n.outputs[0].type == "float32"
    if n.code == "MEAN" and (x.data_type not in FLOATS or may_be_empty):
        total = n.b.reduce_sum(x, axes=axes, keep_dimensions=keep)
        return total / dimension(n.b, count if x.data_type in FLOATS else dims.number(count), x.data_type)
    result = getattr(n.b, _REDUCTIONS[n.code])(x, axes=axes, keep_dimensions=keep)
    is_rescaled = n.code == "REDUCE_PROD" and n.outputs[0].type == "int16" and x.data_type in FLOATS
    return result * _drift_of_product(n, count) if is_rescaled and isinstance(count, int) else result


def _drift_of_product(n: TfliteNode, count: int) -> float:
    """LiteRT rescales after each factor, by a number that it has rounded to 15 bits."""
    scale, result_scale = float(n.tensor(0).scales[0]), float(n.outputs[0].scales[0])
    if not all(0 < step < math.inf for step in (scale, result_scale)):
        raise Damaged(f"it has the scales {scale} and {result_scale}")
    fraction = math.frexp(scale / result_scale ** (1 / count))[0] * 2**15
    return (min(round(fraction), 2**15 - 1) / fraction) ** min(count, 1 << 20)


@lowers("ARG_MAX", "ARG_MIN")
def _find(n: TfliteNode) -> MLOperand:
    find = n.b.arg_max if n.code == "ARG_MAX" else n.b.arg_min
    return find(n.x(), n.axis(n.integer(1)), output_data_type=n.result_type)


@lowers("TOPK_V2")
def _top_k(n: TfliteNode) -> list[MLOperand]:
    if len(n.outputs) != 2:
        raise Damaged("it must have two outputs")
    values, indices = n.b._top_k(n.x(), n.integer(1), n.axis(-1), True)
    return [values, n.b.cast(indices, "int32")]


@lowers("CUMSUM")
def _cumulative_sum(n: TfliteNode) -> MLOperand:
    return n.b.cumulative_sum(
        n.x(), n.axis(n.integer(1)), exclusive=n.option("exclusive"), reversed=n.option("reverse")
    )


@lowers("SOFTMAX")
def _softmax(n: TfliteNode) -> MLOperand:
    x, beta = n.x(), n.option("beta")
    return n.b.softmax(x if beta == 1 else n.b.linear(x, alpha=beta), n.axis(-1))


@lowers("LOG_SOFTMAX")
def _log_softmax(n: TfliteNode) -> MLOperand:
    b, x, axes = n.b, n.x(), [n.axis(-1)]
    shifted = x - b.reduce_max(x, axes=axes, keep_dimensions=True)
    return shifted - b.log(b.reduce_sum(b.exp(shifted), axes=axes, keep_dimensions=True))


@lowers("L2_NORMALIZATION")
def _l2_normalization(n: TfliteNode) -> MLOperand:
    x = n.x()
    return x / n.b.clamp(n.b.reduce_l2(x, axes=[n.axis(-1)], keep_dimensions=True), min_value=_LEAST_NORM)
