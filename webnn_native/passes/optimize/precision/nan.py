"""An integer has no NaN, so rounding an activation would turn broken data into a plausible answer."""

from collections.abc import Mapping

from ....ir.data_types import FLOATS
from ....ir.graph import Graph, Origin, Value

_ROUNDING_THEIR_INPUT = ("_conv2d_dynamic", "_matmul_dynamic", "_matmul_packed")
# Only their first operand is followed. The others lead to a decoder's cache, which is too large to scan at each token.
_WITH_A_CACHE = ("_attention", "_cached_attention", "gemm", "matmul")


def inputs_that_are_rounded(graph: Graph, precisions: Mapping[Origin, str]) -> tuple[str, ...]:
    """The float inputs that reach an operator which was lowered to integers.

    A quantise counts if `optimize` put it there, which gives it a precision. A model's own does as its format says.
    """
    reaching: set[Value] = set()
    for node in reversed(graph.nodes):
        is_calibrated = node.op == "quantize_linear" and node.origin.precision is not None
        if is_calibrated or (node.op in _ROUNDING_THEIR_INPUT and node.origin in precisions):
            reaching.add(node.inputs[0])
        elif not reaching.isdisjoint(node.outputs):
            followed = node.inputs[:1] if node.op in _WITH_A_CACHE else node.inputs
            reaching.update(value for value in followed if value.data_type in FLOATS)
    return tuple(name for name, value in graph.inputs.items() if value in reaching)
