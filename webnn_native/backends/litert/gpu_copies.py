"""Copies the tensors that LiteRT's GPU accelerator cannot use in two roles.

It turns down most operators that read one tensor twice, and for a concatenation it aborts the process. It merges an
operator into the one before it even if the value between them is an output, which is then wrong. These cannot be guards
in the table: merging duplicates comes after the legaliser, and so does the partitioner, which makes more outputs.
"""

from collections.abc import Sequence

from ...ir.graph import Graph, Node, Value
from ...passes.rewriter import Rewriter

_TAKES_ONE_TWICE = ("add", "mul")


def with_copies(graph: Graph) -> Graph:
    b = Rewriter()

    def copy(value: Value) -> Value:
        # The accelerator would take an identity or a reshape out again.
        return (b.operand(value) * 1)._value if value.weight is None else Value.of(value.weight)

    def visit(node: Node) -> Sequence[Value] | None:
        operands: dict[Value, None] = {}
        for value in node.inputs if node.op not in _TAKES_ONE_TWICE else ():
            operands[copy(value) if value in operands else value] = None
        return b.keep(node.with_inputs(tuple(operands))) if operands else None

    b.rewrite(graph, visit)
    read = {value for node in graph.nodes for value in node.inputs}
    return b.finish({name: copy(v) if v in read else v for name, v in graph.outputs.items()}, graph.inputs)
