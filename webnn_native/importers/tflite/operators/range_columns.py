"""Reads back the matmuls of ONNX Runtime's `quantize_dynamic`, as we export them.

Those round their input with one scale for the whole tensor, where FULLY_CONNECTED finds one for each row. So each row
is exported with the least and the greatest value of the whole as two more columns, whose weights are 0. That tells
only LiteRT's own kernel how to round, so the other backends need the original form.
"""

from ....ir.data_types import Array
from ....ir.graph import Value
from ....ir.weights import Derived
from ....ops import MLOperand
from ..node import TfliteNode


def with_one_scale(n: TfliteNode, scales: Array) -> MLOperand | None:
    """The matmul of a FULLY_CONNECTED with dynamic-range weights, or None if its input has no such columns."""
    b, weights, joined = n.b, n.value(1).weight, n.made_by(n.value(0), "concat")
    if joined is None or len(joined.inputs) != 3 or weights is None or weights.data_type != "int8":
        return None
    (x, lowest, highest), (columns, depth) = joined.inputs, weights.shape
    if (joined.options["axis"], x.shape[-1]) != (x.rank - 1, depth - 2):
        return None
    is_range = _is_extreme(n, lowest, x, "reduce_min") and _is_extreme(n, highest, x, "reduce_max")
    if not is_range or weights.array()[:, -2:].any():
        return None
    matrix = Derived(lambda array: array[:, :-2].T, "less two columns", [weights], (depth - 2, columns), "int8")
    integers, scale, zero_point = b._dynamic_quantize(b.operand(x))
    total = b._matmul_integer(integers, b.operand(Value.of(matrix)), zero_point, b.constant(0, "int8"))
    return b.cast(total, "float32") * (scale * b.constant(scales[:, 0]))


def _is_extreme(n: TfliteNode, column: Value, x: Value, reduction: str) -> bool:
    """Whether the column is `by_row * 0 + reduction(by_row)`, where `by_row` is the same reduction of rows of `x`."""
    if (total := n.made_by(column, "add")) is None or column.shape[-1] != 1:
        return False
    zeros, whole = n.made_by(total.inputs[0], "mul"), n.made_by(total.inputs[1], reduction)
    if zeros is None or whole is None or (factor := zeros.inputs[1].weight) is None or factor.array().any():
        return False
    by_row = n.made_by(whole.inputs[0], reduction)
    is_of_x = by_row is not None and by_row.inputs[0] is x and zeros.inputs[0] is whole.inputs[0]
    return is_of_x and all(size == 1 for size in whole.outputs[0].shape)
