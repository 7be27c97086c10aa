"""Makes one MatMulNBits of those that read one input, such as a query, a key and a value.

For one token, rounding the input and waking the threads once in place of three times saves a tenth of the step.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

from ...ir.graph import Graph, Node, Value
from ...ir.weights import Derived
from ...ops import MLOperand
from ...passes.rewriter import Rewriter
from .token_steps import is_token_step


def with_matmuls_merged(graph: Graph) -> Graph:
    if not is_token_step(graph):
        return graph
    alike: defaultdict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op == "_matmul_packed" and all(value.weight for value in node.inputs[1:]):
            alike[node.inputs[0], repr(node.options), *(value.shape[1:] for value in node.inputs[1:])].append(node)
    groups = {group[0].outputs[0]: group for group in alike.values() if len(group) > 1}
    b, results = Rewriter(), dict[Value, MLOperand]()

    def visit(node: Node) -> MLOperand | None:
        if group := groups.get(node.outputs[0]):
            stacked = {role: b.operand(_stacked([own.input(role) for own in group])) for role in node.roles[1:]}
            (y,) = b.call(node.op, **b.arguments(node) | stacked)
            parts = b.split(y, [own.inputs[1].sizes[0] for own in group], axis=len(y.shape) - 1)
            results.update(zip((own.outputs[0] for own in group), parts))
        return results.get(node.outputs[0])

    return b.rewrite(graph, visit)


def _stacked(parts: Sequence[Value]) -> Value:
    shape = (sum(part.sizes[0] for part in parts), *parts[0].sizes[1:])
    weights = [part.weight for part in parts if part.weight]
    return Value.of(Derived(lambda *arrays: np.concatenate(arrays), "stacked", weights, shape, parts[0].data_type))
