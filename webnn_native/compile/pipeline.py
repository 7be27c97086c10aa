"""The order of the passes."""

from ..ir.graph import Graph
from ..passes.legalize.integer_limits import limit_inputs
from ..passes.legalize.legalizer import legalize
from ..passes.legalize.narrowing import narrow, types_to_narrow
from ..passes.optimize.fuse import fuse
from ..passes.optimize.integer_kernels import use_integer_kernels
from ..passes.optimize.layout import channels_last
from ..passes.optimize.movement import cancel_movement
from ..passes.optimize.precision import reduce_precision
from ..passes.optimize.precision.mixed import in_mixed_precision
from ..passes.optimize.precision.nan import inputs_that_are_rounded
from ..passes.optimize.precision.quantized_files import use_dynamic_kernels
from ..passes.optimize.precision.widening import widen_float16
from ..passes.optimize.simplify import simplify
from ..passes.target import Target
from .lowered import Lowered
from .tracing import traced


def lower(source: Graph, target: Target, precision: str = "exact") -> Lowered:
    """Run the passes on a whole graph. The result keeps all of its inputs.

    If the target has no int64, inputs and outputs may have become int32; see `runtime/boundary.py`.
    """

    def with_less_movement(graph: Graph) -> Graph:
        return traced("cancel_movement", cancel_movement(graph)) if target.cancels_movement else graph

    before = simplify(traced("source", source))
    fused = fuse(with_less_movement(traced("simplify", before.graph)), target)
    graph = with_less_movement(traced("fuse", fused.graph))
    graph = traced("widen_float16", widen_float16(graph, target))
    graph = Graph(source.inputs, graph.nodes, graph.outputs)
    limits = limit_inputs(graph, target).limits
    narrowed = narrow(graph, target, limits)
    graph = traced("narrow", narrowed.graph)
    if target.layout == "nhwc":
        graph = traced("channels_last", channels_last(graph))
    graph, precisions = reduce_precision(graph, target, precision)
    without_nan = inputs_that_are_rounded(graph, precisions)
    graph = traced("dynamic_kernels", use_dynamic_kernels(traced("reduce_precision", graph), target))
    graph, refused = legalize(graph, narrowed.target)
    refused |= narrowed.refused
    if precision == "float16" and target.halved:
        graph = in_mixed_precision(traced("legalize", graph), target.halved, refused)
    after = simplify(traced("legalize", graph))  # Rewrites repeat one another's casts and constants.
    integer = use_integer_kernels(traced("simplify", after.graph), target, refused)
    graph = traced("integer_kernels", integer.graph)
    graph = Graph(narrowed.graph.inputs, graph.nodes, graph.outputs)
    limits, inexact = limit_inputs(graph, target, limits, refused)  # Decompositions have made more integers.
    refused |= inexact
    remaining = {node.origin for node in graph.nodes}
    return Lowered(
        graph,
        {origin: reason for origin, reason in refused.items() if origin in remaining},
        before.merged | after.merged,
        before.idle | narrowed.idle,
        fused.parts | integer.parts,
        precisions,
        narrowed.saturating,
        limits,
        without_nan,
    )


def finish(piece: Graph, target: Target) -> Graph:
    """Run the late passes on a lowered graph, or on one piece of it. It is then ready for the runtime."""
    for late_pass in target.late_passes:
        piece = traced(late_pass.__name__, late_pass(piece))
    return piece


def unheld_outputs(graph: Graph, target: Target) -> list[str]:
    """The outputs of a lowered graph that are still of a type that its target has to narrow."""
    lacking = types_to_narrow(target)
    return [name for name, value in graph.outputs.items() if value.data_type in lacking]
