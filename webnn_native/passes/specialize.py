"""Puts numbers in for dynamic dimensions."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from ..errors import ValidationError
from ..ir import data_types, dims
from ..ir.dims import Expression
from ..ir.graph import Graph, Node, Value
from ..ops import MLOperand
from .rewriter import Rewriter

# What a reduction over nothing is. In integers, an infinity stands for the end of their range.
OVER_NOTHING = {
    **dict.fromkeys(("matmul", "_matmul_integer", "reduce_l1", "reduce_l2", "reduce_sum", "reduce_sum_square"), 0),
    **dict.fromkeys(("reduce_log_sum", "reduce_log_sum_exp", "reduce_max"), -math.inf),
    "reduce_mean": 0,  # As in ONNX Runtime.
    "reduce_min": math.inf,
    "reduce_product": 1,
}


def with_sizes(option: Any, sizes: Mapping[str, Any]) -> Any:
    """A shape or an option, with numbers for its dynamic dimensions."""
    if isinstance(option, tuple):
        return tuple(with_sizes(item, sizes) for item in option)
    return dims.evaluate(option, sizes) if isinstance(option, Expression) else option


def specialize(graph: Graph, sizes: Mapping[str, dims.Dim]) -> Graph:
    """Build every node again with other sizes. Inputs and outputs that turn out to be empty are left out."""
    fixed = functools.partial(with_sizes, sizes=sizes)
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
    kept = {name: value for name, value in graph.outputs.items() if 0 not in value.shape}
    results = {name: result for name, value in kept.items() if (result := operand(value)) is not None}
    return b.finish(results)


def _with_empty_input(b: Rewriter, node: Node, arguments: dict[str, Any], shape: tuple[int, ...]) -> MLOperand:
    """The result of a node that has an empty input, where the result is not empty itself."""
    data_type = node.outputs[0].data_type
    if node.op in OVER_NOTHING:
        return b.expand(b.constant(data_types.cast_number(OVER_NOTHING[node.op], data_type), data_type), shape)
    if node.op == "gemm":
        return b.expand(arguments.get("c", b.constant(0, data_type)) * arguments["beta"], shape)
    if node.op == "pad" and arguments["mode"] == "constant":
        return b.expand(b.constant(arguments["value"], data_type), shape)
    if node.op.startswith("scatter"):
        return b.identity(arguments["input"])
    raise ValidationError(
        f"{node.origin}: a dynamic dimension is 0, and this operator has no result for an empty input"
    )
