"""Recognises operators that exporters write out as arithmetic, so that a backend can use its best kernels for them."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from ....ir.graph import Graph, Node, Origin
from ....ops import MLOperand
from ...support import Table
from ..dead_code import prune
from ..movement import cancel_movement
from . import activations, attention, normalization, rotary
from .matcher import Matcher

_Patterns = dict[str, tuple[Callable[[Matcher, Node], MLOperand | None], ...]]

# Keyed by the last operator of the pattern.
_PATTERNS: _Patterns = {
    "add": (normalization.layer_norm,),
    "div": (normalization.layer_norm,),
    "mul": (activations.swish, activations.gelu, normalization.layer_norm),
}
_TUNED_PATTERNS: _Patterns = {
    "add": (*_PATTERNS["add"], rotary.rotary),
    "div": (*_PATTERNS["div"], normalization.rms_norm),
    "matmul": (attention.attention,),
    "mul": (*_PATTERNS["mul"], activations.gelu_tanh, normalization.rms_norm),
}


class TunedTable(Table):
    """The table of a runtime on which the rewrites for transformers have been measured. Others keep what was written,
    which their own compilers may know how to fuse."""


class Fused(NamedTuple):
    graph: Graph
    # For each operator that went into a fused one: that one's name, and the operator whose result it gives.
    parts: dict[Origin, tuple[str, Origin]]


def fuse(graph: Graph, table: Table) -> Fused:
    if not isinstance(table, TunedTable):
        return _replace_patterns(graph, table, _PATTERNS)
    fused = _replace_patterns(cancel_movement(graph), table, _TUNED_PATTERNS)
    return fused._replace(graph=cancel_movement(fused.graph))


def _replace_patterns(graph: Graph, table: Table, patterns: _Patterns) -> Fused:
    m = Matcher(graph, table)
    replacements: dict[Node, list[Node]] = {}
    parts: dict[Origin, tuple[str, Origin]] = {}
    # From the end, so that a pattern is met at its last node first, and is taken whole.
    for node in reversed(graph.nodes):
        for pattern in patterns.get(node.op, ()) if not m.is_absorbed(node) else ():
            m.start(node)
            try:
                result = pattern(m, node)
            except TypeError:  # The builder refused a step, such as one of too many elements.
                continue
            if result is not None and result.shape == node.outputs[0].shape and not m.b._conditions:
                replacements[node] = [*m.b._nodes[:-1], replace(m.b._nodes[-1], outputs=node.outputs)]
                parts |= {part.origin: (pattern.__name__, node.origin) for part in m.absorb()}
                break
    nodes = [new for node in graph.nodes for new in replacements.get(node, (node,))]
    fused = prune(Graph(graph.inputs, nodes, graph.outputs))
    kept = {node.origin for node in fused.nodes} - {node.origin for node in replacements}
    return Fused(fused, {origin: part for origin, part in parts.items() if origin not in kept})
