"""Reductions, softmax and selection along an axis."""

from ....ir import dims
from ....ir.data_types import FLOATS
from ....ops import MLOperand
from ....ops.movement import with_size
from ....passes.legalize.decompositions.movement import dimension
from ....passes.specialize import OVER_NOTHING
from ..node import OnnxNode, Result, empty_tensor, lowers
from .elementwise import filled
from .indexing import positions_along

_REDUCTIONS = {
    "ReduceL1": "reduce_l1", "ReduceL2": "reduce_l2", "ReduceLogSum": "reduce_log_sum",
    "ReduceLogSumExp": "reduce_log_sum_exp", "ReduceMax": "reduce_max", "ReduceMean": "reduce_mean",
    "ReduceMin": "reduce_min", "ReduceProd": "reduce_product", "ReduceSum": "reduce_sum",
    "ReduceSumSquare": "reduce_sum_square",
}  # fmt: skip


@lowers(*_REDUCTIONS)
def _reduce(n: OnnxNode) -> MLOperand:
    shape, keep = n.shape(), bool(n.attribute("keepdims", 1))
    axes = n.axes(n.integers(1, "axes", [])) or (
        [] if n.attribute("noop_with_empty_axes", 0) else list(range(len(shape)))
    )
    if n.tensor(0).is_empty:
        left = [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]
        return filled(n, OVER_NOTHING[_REDUCTIONS[n.op]], left)
    x = n[0]
    if n.op == "ReduceMean" and x.data_type not in FLOATS:
        count = dimension(n.b, dims.product(x.shape[axis] for axis in axes), x.data_type)
        return n.b.reduce_sum(x, axes=axes, keep_dimensions=keep) / count
    return getattr(n.b, _REDUCTIONS[n.op])(x, axes=axes, keep_dimensions=keep)


@lowers("ArgMax", "ArgMin")
def _arg_extreme(n: OnnxNode) -> MLOperand:
    b, x, axis, last = n.b, n[0], n.axis(0), n.attribute("select_last_index", 0)
    find = b.arg_max if n.op == "ArgMax" else b.arg_min
    found = find(
        b.reverse(x, axes=[axis]) if last else x,
        axis,
        keep_dimensions=bool(n.attribute("keepdims", 1)),
        output_data_type="int64",
    )
    return dimension(b, x.shape[axis] - 1, "int64") - found if last else found


@lowers("Softmax", "LogSoftmax", "Hardmax")
def _softmax(n: OnnxNode) -> MLOperand:
    return softmax_like(n, n[0], n.op, n.opset, -1 if n.opset >= 13 else 1)


def softmax_like(n: OnnxNode, x: MLOperand, op: str, opset: int, default_axis: int) -> MLOperand:
    b, shape, axis = n.b, x.shape, n.axis(default_axis)
    # Before opset 13, everything from the axis on counts as one.
    flattens = opset < 13 and axis < len(shape) - 1
    if flattens:
        x = b.reshape(x, [*shape[:axis], dims.product(shape[axis:])])
    if op == "Softmax":
        result = b.softmax(x, axis)
    elif op == "LogSoftmax":
        shifted = x - b.reduce_max(x, axes=[axis], keep_dimensions=True)
        result = shifted - b.reduce_log_sum(b.exp(shifted), axes=[axis], keep_dimensions=True)
    else:
        best = b.arg_max(x, axis, keep_dimensions=True, output_data_type="int64")
        result = b.cast(b.equal(best, positions_along(b, x.shape, axis)), x.data_type)
    return b.reshape(result, shape) if flattens else result


@lowers("CumSum")
def _cumulative_sum(n: OnnxNode) -> MLOperand:
    (axis,) = n.axes(n.integers(1))
    return n.b.cumulative_sum(
        n[0], axis, exclusive=bool(n.attribute("exclusive", 0)), reversed=bool(n.attribute("reverse", 0))
    )


@lowers("TopK")
def _top_k(n: OnnxNode) -> list[Result]:
    (k,), axis = n.dims(1) if n.has(1) else [n.attribute("k")], n.axis(-1)
    if k == 0:
        shape = with_size(n.shape(), axis, 0)
        return [n.empty(shape), empty_tensor("int64", shape)]
    return [*n.b._top_k(n[0], k, axis, bool(n.attribute("largest", 1)))]
