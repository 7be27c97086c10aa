"""Computes logits only for the tokens that need them. For a whole prompt they cost as much as a third of the layers."""

from ..ir import dims
from ..ir.graph import Graph, Node, Value
from ..passes.legalize.decompositions.movement import part
from ..passes.legalize.ranks import ELEMENTWISE
from ..passes.rewriter import Rewriter
from ..passes.specialize import specialize
from .parts import between
from .roles import NEW, SCORED

SCORED_ROWS = "scored rows"  # An input whose length says how many there are.

_MATMULS = frozenset({"gemm", "matmul", "_matmul_dynamic", "_matmul_integer", "_matmul_packed"})
_ROW_BY_ROW = ELEMENTWISE | _MATMULS | {"cast", "dequantize_linear", "quantize_linear", "reshape", "_dynamic_quantize"}


def for_last_tokens(graph: Graph, output: str) -> Graph:
    """The graph with `output` as a matrix: its last `SCORED` rows, or its only one."""
    logits = graph.outputs[output]
    b = Rewriter()
    for node in graph.nodes:
        b.keep(node)
    if (hidden := _input_of_head(graph, logits)) is not None:
        head = between(graph.nodes, {"hidden": hidden}, {output: logits})
        fixed = specialize(head, {str(NEW): SCORED})
        b.origin = next(node.origin for node in head.nodes if hidden in node.inputs)
        part(b, b.operand(hidden), hidden.shape.index(NEW), NEW - SCORED, SCORED)
        b.redirect_last((fixed.inputs["hidden"],))
        for node in fixed.nodes:
            b.keep(node)
        logits = fixed.outputs[output]
    b.origin = next(node.origin for node in reversed(b.nodes) if logits in node.outputs)
    count, width = dims.product(logits.shape[:-1]), logits.shape[-1]
    rows = b.reshape(b.operand(logits), [count, width])
    last = rows if count in (1, SCORED) else part(b, rows, 0, count - SCORED, SCORED)
    scored = between(b.nodes, graph.inputs, {**graph.outputs, output: last._value})
    told = {} if count == 1 else {SCORED_ROWS: Value((SCORED,), "float32")}
    return Graph({**scored.inputs, **told}, scored.nodes, scored.outputs)


def _input_of_head(graph: Graph, logits: Value) -> Value | None:
    """The one value that the last matmul, and all after it, is computed from, if that is done row by row."""
    varying = set(graph.inputs.values())
    for node in graph.nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
    wanted, has_matmul = {logits}, False
    for node in reversed(graph.nodes):
        if wanted.isdisjoint(node.outputs):
            continue
        if not _goes_row_by_row(node, varying):
            return None
        wanted = (wanted - set(node.outputs)) | (varying & set(node.inputs))
        has_matmul |= node.op in _MATMULS
        if has_matmul and len(wanted) == 1 and NEW in (hidden := next(iter(wanted))).shape:
            return hidden
    return None


def _goes_row_by_row(node: Node, varying: set[Value]) -> bool:
    if node.op not in _ROW_BY_ROW or (node.op in _MATMULS and node.inputs[1] in varying):
        return False
    shapes = [value.shape for value in (*node.inputs, *node.outputs) if value in varying and value.shape]
    return all(isinstance(shape[-1], int) and dims.product(shape[:-1]) == NEW for shape in shapes)
