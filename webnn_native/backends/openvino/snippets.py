"""The graphs that crash Snippets, which is OpenVINO's generator of fused kernels."""

from ...ir.graph import Graph, Node, Value
from ...passes.legalize.ranks import ELEMENTWISE

_MOVES = ("identity", "reshape", "transpose")


def crashes_on(graph: Graph) -> bool:
    """Whether arithmetic on an attention's result reads one of its operands again, as in `(attended + query) ** 2`."""
    makers = {value: node for node in graph.nodes for value in node.outputs}

    def source(value: Value) -> Value:
        while (node := makers.get(value)) and (node.op in _MOVES or node.op in ELEMENTWISE):
            if len(fed := [operand for operand in node.inputs if operand.weight is None]) != 1:
                break
            value = fed[0]
        return value

    def operands_of(attention: Node) -> set[Value]:
        found = {source(value) for value in attention.inputs if value.weight is None}
        if attention.op == "_attention":
            return found
        weights = makers.get(source(attention.inputs[0]))
        if weights is None or weights.op != "softmax":
            return set()
        scores = makers.get(source(weights.inputs[0]))
        terms = [scores, *(makers.get(source(value)) for value in scores.inputs)] if scores else []
        return found | {source(value) for node in terms if node for value in node.inputs if value.weight is None}

    behind: dict[Value, set[Value]] = {}
    for node in graph.nodes:
        if node.op in ("_attention", "matmul"):
            operands = operands_of(node)
        elif node.op in _MOVES or node.op in ELEMENTWISE:
            operands = {operand for value in node.inputs for operand in behind.get(value, ())}
            if operands and any(source(value) in operands for value in node.inputs):
                return True
        else:
            continue
        if operands:
            behind[node.outputs[0]] = operands
    return False
