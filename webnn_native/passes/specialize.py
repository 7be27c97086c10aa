"""Puts numbers in for named dimensions."""

from collections.abc import Mapping
from typing import Any

from ..ir import dims
from ..ir.dims import Expression
from ..ir.graph import Graph, Value
from .rewriter import Rewriter


def specialize(graph: Graph, sizes: Mapping[str, int]) -> Graph:
    """Build every node again with numbers, which also makes the checks that the names had put off."""

    def fixed(option: Any) -> Any:
        if isinstance(option, tuple):
            return tuple(map(fixed, option))
        return dims.evaluate(option, sizes) if isinstance(option, Expression) else option

    builder = Rewriter()
    operands = {value: builder.input(name, fixed(value.shape), value.data_type) for name, value in graph.inputs.items()}

    def operand(value: Value) -> Any:
        return operands[value] if value.weight is None else builder._operand(value)

    for node in graph.nodes:
        builder.origin = node.origin
        arguments = {name: fixed(argument) for name, argument in node.arguments(operand).items()}
        for value, result in zip(node.outputs, builder.call(node.op, **arguments)):
            if result.shape != fixed(value.shape):
                raise TypeError(f"{node.origin}: the result is {list(result.shape)}, not {list(value.shape)} as built")
            operands[value] = result
    return Graph(
        builder._inputs, builder._nodes, {name: operand(value)._value for name, value in graph.outputs.items()}
    )
