"""Builds part of a graph again on a context, through the calls that a user would have made."""

from collections.abc import Iterable, Mapping, Sequence

from ...builder import MLGraphBuilder
from ...context import MLContext
from ...graph import MLGraph
from ...ir.data_types import Array
from ...ir.graph import Graph, Node, Value
from ...ops import MLOperand
from ...passes.rewriter import as_list
from ...placement import Placement


def rebuild(context: MLContext, graph: Graph) -> MLGraph:
    """`graph` on `context`. Its placement has a record for each node, in order."""
    builder = MLGraphBuilder(context)
    operands = {value: builder.input(name, value.shape, value.data_type) for name, value in graph.inputs.items()}

    def operand(value: Value) -> MLOperand:
        return operands[value] if value.weight is None else builder._operand(value)

    for node in graph.nodes:
        results = getattr(builder, node.op)(**node.arguments(operand), label=node.origin.label)
        operands.update(zip(node.outputs, as_list(results)))
    return builder.build({name: operands[value] for name, value in graph.outputs.items()})


def run_nodes(
    context: MLContext, nodes: Sequence[Node], given: Mapping[Value, Array], wanted: Iterable[Value]
) -> tuple[dict[Value, Array], Placement]:
    """The `wanted` results of `nodes`, with whatever else they read taken from `given`."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(v for node in nodes for v in node.inputs if v.weight is None and v not in made)
    inputs = {f"x{index}": value for index, value in enumerate(read)}
    outputs = {f"y{index}": value for index, value in enumerate(wanted)}
    with rebuild(context, Graph(inputs, nodes, outputs)) as graph:
        results = context.compute(graph, {name: given[inputs[name]] for name in graph.inputs})
        return {value: results[name] for name, value in outputs.items()}, graph.placement
