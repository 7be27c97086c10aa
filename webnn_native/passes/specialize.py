"""Puts numbers in for named dimensions."""

from collections.abc import Mapping
from typing import Any

from ..errors import ValidationError
from ..ir import dims
from ..ir.dims import Expression
from ..ir.graph import Graph, Node, Value
from ..ops import MLOperand
from .rewriter import Rewriter

# What a sum or product over nothing is.
_OVER_NOTHING = {"reduce_product": 1} | dict.fromkeys(
    ("matmul", "reduce_l1", "reduce_l2", "reduce_sum", "reduce_sum_square", "_matmul_integer"), 0
)


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Build every node again with numbers. Inputs and outputs that turn out to be empty are left out."""

    def fixed(option: Any) -> Any:
        if isinstance(option, tuple):
            return tuple(map(fixed, option))
        return dims.evaluate(option, sizes) if isinstance(option, Expression) else option

    b = Rewriter()
    operands = {
        value: b.input(name, fixed(value.shape), value.data_type)
        for name, value in graph.inputs.items()
        if 0 not in fixed(value.shape)
    }

    def operand(value: Value) -> MLOperand | None:
        return operands.get(value) if value.weight is None else b.operand(value)

    for node in graph.nodes:
        b.origin = node.origin
        outputs = [value for value in node.outputs if 0 not in fixed(value.shape)]
        arguments = {name: fixed(argument) for name, argument in node.arguments(operand).items()}
        if node.op == "concat":
            arguments["inputs"] = [part for part in arguments["inputs"] if part is not None]
        elif node.op == "split":
            arguments["splits"] = [size for size in arguments["splits"] if size]
        elif outputs and node.op != "_cached_attention" and any(operand(value) is None for value in node.inputs):
            # To attention, an empty past is as good as none.
            operands[outputs[0]] = _with_empty_input(b, node, arguments, fixed(outputs[0].shape))
            continue
        if outputs:
            operands.update(zip(outputs, b.call(node.op, **arguments)))
    results = {name: result for name, value in graph.outputs.items() if (result := operand(value)) is not None}
    return b.finish(results)


def _with_empty_input(b: Rewriter, node: Node, arguments: dict[str, Any], shape: tuple[int, ...]) -> MLOperand:
    """The result of a node that has an empty input, where the result is not empty itself."""
    data_type = node.outputs[0].data_type
    if node.op in _OVER_NOTHING:
        return b.expand(b.constant(_OVER_NOTHING[node.op], data_type), shape)
    if node.op == "gemm":
        return b.expand(arguments.get("c", b.constant(0, data_type)) * arguments["beta"], shape)
    if node.op == "pad" and arguments["mode"] == "constant":
        return b.expand(b.constant(arguments["value"], data_type), shape)
    if node.op.startswith("scatter"):
        return b.identity(arguments["input"])
    raise ValidationError(f"{node.origin}: a named dimension is 0, and this operator has no result for an empty input")
