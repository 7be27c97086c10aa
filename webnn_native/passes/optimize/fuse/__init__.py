"""Recognises operators that exporters write out as arithmetic, so that a backend can use its best kernels for them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....errors import ValidationError
from ....ir.graph import Graph, Node, Origin
from ....ops import MLOperand
from ...target import Fusion, Target
from ..dead_code import prune
from . import activations, attention, normalization, rotary
from .matcher import Matcher

# By the last operator of the pattern. Each has the name of the operator that it makes, as `Target.fusions` lists it.
_PATTERNS: dict[str, tuple[Callable[[Matcher, Node], MLOperand | None], ...]] = {
    "add": (normalization.layer_normalization, rotary.rotary),
    "div": (normalization.layer_normalization, normalization.rms_norm),
    "matmul": (attention.attention, attention.decoder_attention),
    "mul": (
        activations.swish,
        activations.gelu,
        normalization.layer_normalization,
        activations.gelu_tanh,
        normalization.rms_norm,
    ),
}


class Fused(NamedTuple):
    graph: Graph
    parts: dict[Origin, Fusion]  # The operators that went into fused ones.


def fuse(graph: Graph, target: Target) -> Fused:
    m = Matcher(graph, target)
    patterns = {op: [p for p in found if p.__name__ in target.fusions] for op, found in _PATTERNS.items()}
    replacements: dict[Node, Sequence[Node]] = {}
    parts: dict[Origin, Fusion] = {}
    # From the end, so that a pattern is met at its last node first, and is taken whole.
    for node in reversed(graph.nodes):
        for pattern in patterns.get(node.op, ()) if not m.is_absorbed(node) else ():
            m.start(node)
            try:
                result = pattern(m, node)
            except ValidationError:  # The builder refused a step, such as one of too many elements.
                continue
            if result is not None and result.shape == node.outputs[0].shape and not m.b.conditions:
                m.b.redirect_last(node.outputs)
                replacements[node] = m.b.nodes
                fusion = Fusion(pattern.__name__, pattern.__name__, node.origin)
                parts |= {part.origin: fusion for part in m.absorb()}
                break
    nodes = [new for node in graph.nodes for new in replacements.get(node, (node,))]
    fused = prune(Graph(graph.inputs, nodes, graph.outputs))
    kept = {node.origin for node in fused.nodes} - {node.origin for node in replacements}
    return Fused(fused, {origin: part for origin, part in parts.items() if origin not in kept})
