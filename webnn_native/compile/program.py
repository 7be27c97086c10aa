"""From a graph to something that runs: the passes, the fallback, and the record of what went where."""

import itertools
from collections.abc import Sequence

from ..autotune.float16 import Float16WhileRight
from ..autotune.lazy_list import LazyList
from ..backends.base import Backend
from ..errors import NotSupportedError
from ..ir.graph import Graph, Origin, collector_paused_for
from ..passes.analysis.memory import build_bytes
from ..passes.support import Support, each
from ..passes.target import Target
from ..placement import Kind, Site
from ..runtime.boundary import Boundary
from ..runtime.executable import Executable
from ..runtime.plan import Invocation, Plan
from ..runtime.program import Program
from .lowered import Prepared, describe_refusals, prepared
from .partition import Part, partition
from .sites import sites_of_nodes, with_removed_operators
from .tracing import traced

_EVERY_PRECISION = Target(each("_conv2d_dynamic _matmul_dynamic _round_bfloat16", Support(("float32",))))


def compile_graph(graph: Graph, backends: Sequence[Backend]) -> Program:
    """Compile on the first backend, handing what it refuses to the next."""
    with collector_paused_for(graph):
        program, backend = _compile(graph, backends), backends[0]
    if backend.precision != "float16" or backend.target is None or not backend.target.halved:
        return program

    def in_float32() -> Program:
        return compile_graph(graph, LazyList(itertools.chain([backend.in_float32()], backends[1:])))

    is_halved = any(site.data_type == "float16" for site in program.sites.values())
    return program._replace(executable=Float16WhileRight(graph, program, in_float32)) if is_halved else program


def _compile(graph: Graph, backends: Sequence[Backend]) -> Program:
    backend, fallbacks = backends[0], backends[1:]  # Unpacking would import every fallback's runtime.
    if (target := backend.target) is None:
        return _simulated(graph, backend)
    lowered, finished = prepared(graph, backend, target, lambda: _prepare(graph, backend, target))
    if lowered.refused and not fallbacks:
        raise NotSupportedError(f"{backend} has {describe_refusals(lowered.refused)}")
    sites: dict[Origin, Site] = {}
    refused = dict(lowered.refused)
    held: list[int] = []

    def compile_piece(piece: Part) -> Executable:
        if not piece.refused:
            try:
                executable = backend.compile(finished or _finish(piece.graph, target))
            except NotSupportedError as error:
                turned_down = {node.origin: f"turned down a part of the graph ({error})" for node in piece.graph.nodes}
                if not fallbacks:
                    raise NotSupportedError(f"{backend} has {describe_refusals(turned_down)}") from error
                refused.update(turned_down)
            else:
                sites.update(sites_of_nodes(piece.graph.nodes, backend, executable, lowered.precisions))
                held.append(executable.held_bytes or build_bytes(piece.graph))
                refused.update(_note_what_is_left(executable, backend, sites, fallbacks))
                return executable
        program = compile_graph(piece.graph, fallbacks)
        for origin, site in program.sites.items():
            sites[origin] = site.as_fallback(f"{backend} has {refused[origin]}")
        held.append(program.held_bytes)
        return program.executable

    if finished is None:
        pieces = partition(lowered.graph, lowered.refused, _most_nodes(lowered.graph, backend))
        steps = [Invocation(compile_piece(piece), piece.graph.inputs, piece.graph.outputs) for piece in pieces]
        outputs = lowered.graph.outputs
        executable: Executable = Plan(
            lowered.graph.inputs, steps, outputs, {v: v.weight for v in outputs.values() if v.weight}
        )
    else:
        executable = compile_piece(Part(lowered.graph, refused=False))
    boundary = Boundary(
        executable,
        graph,
        lowered.graph,
        lowered.saturating,
        lowered.limits,
        lowered.without_nan,
        str(backend),
        backend.defers_wide_inputs,
    )
    executable = boundary if boundary.is_needed else executable
    program = Program(executable, with_removed_operators(sites, graph, lowered), refused, sum(held))
    if lowered.limits and fallbacks:
        return program.noting(f"but on the CPU in a run whose integers pass the limits {lowered.limits}")
    return program


def _prepare(graph: Graph, backend: Backend, target: Target) -> Prepared:
    from .pipeline import lower  # Like the other passes here, it is not imported on a warm start.

    lowered = lower(graph, target, backend.precision)
    is_cut = (
        lowered.refused
        or _most_nodes(lowered.graph, backend)
        or _hands_on_outputs_itself(lowered.graph, backend, target)
    )
    return Prepared(lowered, None if is_cut else _finish(lowered.graph, target))


def _most_nodes(graph: Graph, backend: Backend) -> int | None:
    """In a piece, if the graph is far longer."""
    is_long = backend.most_nodes and len(graph.nodes) > 2 * backend.most_nodes
    return backend.most_nodes if is_long else None


def _finish(piece: Graph, target: Target) -> Graph:
    from .pipeline import finish

    return finish(piece, target)


def _note_what_is_left(
    executable: Executable, backend: Backend, sites: dict[Origin, Site], fallbacks: Sequence[Backend]
) -> dict[Origin, str]:
    """Corrects `sites`, and returns what fell back. An integer NPU is expected to leave its ends to the CPU."""
    left = executable.left_to_the_cpu
    fell_back = {
        o: f"left an operator ({left[o]})" for o in left if o.op not in ("dequantize_linear", "quantize_linear")
    }
    if fell_back and not fallbacks:
        raise NotSupportedError(f"{backend} has {describe_refusals(fell_back)}")
    for origin, cause in left.items():
        site = sites[origin]._replace(device="cpu")
        site = site._replace(data_type="float32") if site.data_type == "float16" else site
        sites[origin] = site.as_fallback(cause) if origin in fell_back else site.noting(cause)
    return fell_back


def _simulated(graph: Graph, backend: Backend) -> Program:
    """For the reference, which gets no pass but the one that brings a lower precision in."""
    from ..passes.optimize.precision import reduce_precision

    reduced, precisions = reduce_precision(graph, _EVERY_PRECISION, backend.precision)
    executable = backend.compile(traced("reduce_precision", reduced))
    sites = sites_of_nodes(reduced.nodes, backend, executable, precisions)
    return Program(executable, {node.origin: sites.get(node.origin, Site(Kind.FOLDED)) for node in graph.nodes}, {})


def _hands_on_outputs_itself(graph: Graph, backend: Backend, target: Target) -> bool:
    """An output that is a constant, an input or another output is no work for a device, which may not even take it."""
    from .pipeline import unheld_outputs

    unheld = unheld_outputs(graph, target)
    if graph.dimension_names():  # A general executable is cut only for its length.
        if unheld:
            raise NotSupportedError(f"{backend.name} cannot hold the outputs {unheld}")
        return False
    made = {value for node in graph.nodes for value in node.outputs}
    return bool(unheld) or (backend.device != "cpu" and len(made & {*graph.outputs.values()}) < len(graph.outputs))
