"""Moves a bias into the int8 matmul before it, which has a pass over its result to make anyway."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ...ir.graph import Graph, Node, Value
from ...passes.optimize.dead_code import without_dead_nodes
from ...passes.rewriter import Rewriter


def with_biases_in_matmuls(graph: Graph) -> Graph:
    readers = Counter([*(value for node in graph.nodes for value in node.inputs), *graph.outputs.values()])
    matmuls = {
        node.outputs[0]: node
        for node in graph.nodes
        if node.op == "_matmul_dynamic" and node.input("weights").data_type != "int4" and readers[node.outputs[0]] == 1
    }
    if not matmuls:
        return graph
    b = Rewriter()

    def visit(node: Node) -> Sequence[Value] | None:
        for y, bias in (node.inputs, node.inputs[::-1]) if node.op == "add" else ():
            if y in matmuls and bias.weight is not None and bias.shape == y.shape[-1:]:
                matmul = matmuls[y]
                inputs = (*matmul.inputs, bias)
                return b.keep(replace(matmul, roles=(*matmul.roles, "bias"), inputs=inputs, outputs=node.outputs))
        return None

    return without_dead_nodes(b.rewrite(graph, visit))
