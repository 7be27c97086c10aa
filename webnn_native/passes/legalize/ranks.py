"""Runs an operator at a rank that its kernel has, by merging the axes that it does not tell apart."""

from ...ir import dims
from ...ir.graph import Node, Value
from ...ops import MLOperand
from ...ops.activation import ActivationOps
from ...ops.arithmetic import ArithmeticOps
from ...ops.logical import LogicalOps
from ..rewriter import Results, Rewriter

_ALONG_ONE_AXIS = frozenset({"arg_max", "arg_min", "concat", "cumulative_sum", "softmax", "split"})
_AXIS_BY_AXIS = frozenset({"reduce_max", "reduce_mean", "reduce_min", "reduce_product", "reduce_sum"})
ELEMENTWISE = (
    frozenset({*vars(ActivationOps), *vars(ArithmeticOps), *vars(LogicalOps), "_gelu_tanh", "_swish"}) - _ALONG_ONE_AXIS
)


def at_other_rank(b: Rewriter, node: Node) -> Results | None:
    def flat(value: Value) -> MLOperand:
        operand, shape = b.operand(value), node.outputs[0].shape
        if dims.product(value.shape) == 1:
            return b.reshape(operand, [1])
        return b.reshape(operand if value.shape == shape else b.expand(operand, shape), [dims.product(shape)])

    def around_axis(value: Value) -> MLOperand:
        shape, axis = value.shape, node.options["axis"]
        return b.reshape(b.operand(value), [dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])])

    def as_batch(value: Value) -> MLOperand:
        batch, matrix = node.outputs[0].shape[:-2], value.shape[-2:]
        if value.rank == 2:
            return b.operand(value)
        return b.reshape(b.expand(b.operand(value), batch + matrix), [dims.product(batch), *matrix])

    if node.op in ELEMENTWISE:
        results = b.call(node.op, **node.arguments(flat))
    elif node.op in _ALONG_ONE_AXIS:
        results = b.call(node.op, **node.arguments(around_axis) | {"axis": 1})
    elif node.op in _AXIS_BY_AXIS:
        results = [_axis_by_axis(b, node)]
    elif node.op == "matmul":
        results = b.call(node.op, **node.arguments(as_batch))
    else:
        return None
    return [b.reshape(result, value.shape) for result, value in zip(results, node.outputs)]


def _axis_by_axis(b: Rewriter, node: Node) -> MLOperand:
    x, shape = b.operand(node.inputs[0]), list(node.inputs[0].shape)
    for axis in node.options["axes"]:
        grouped = b.reshape(x, [dims.product(shape[:axis]), shape[axis], dims.product(shape[axis + 1 :])])
        (x,) = b.call(node.op, input=grouped, axes=[1])
        shape[axis] = 1
    return x
