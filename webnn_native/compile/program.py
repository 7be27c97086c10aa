"""From a user's graph to something that runs: the passes, the fallback, and the record of what went where."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ..backends.base import Backend, Executable
from ..errors import NotSupportedError
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Origin, Value
from ..passes.legalize.legalizer import legalize
from ..passes.legalize.narrowing import narrow, types_to_narrow
from ..passes.optimize.fuse import fuse
from ..passes.optimize.integer_kernels import use_integer_kernels
from ..passes.optimize.layout import channels_last
from ..passes.optimize.simplify import simplify
from ..passes.support import Table
from ..runtime.boundary import converting
from .partition import Piece, partition


class Site(NamedTuple):
    """Where one of the user's operators runs, and why."""

    backend: str | None
    device: str | None
    data_type: str | None
    reason: str


class Planned(Executable):
    """For a runtime that chooses a device for each operator by itself."""

    devices: Mapping[Origin, str]  # Those that it tells.
    in_float16: Container[Origin]  # Operators whose float32 is computed in float16.


class Program(NamedTuple):
    executable: Executable
    sites: dict[Origin, Site]
    refused: dict[Origin, str]  # What the first backend could not run.


class Lowered(NamedTuple):
    graph: Graph
    refused: dict[Origin, str]
    merged: dict[Origin, Origin]
    idle: set[Origin]
    fused: dict[Origin, tuple[str, Origin]]
    saturating: frozenset[str]


def lower(graph: Graph, table: Table) -> Lowered:
    """Run the passes that every backend with a table needs. The result keeps all of the graph's inputs.

    If the table has no int64, inputs and outputs may have become int32; see `boundary`.
    """
    before = simplify(graph)
    fused = fuse(before.graph, table)
    narrowed = narrow(Graph(graph.inputs, fused.graph.nodes, fused.graph.outputs), table)
    laid_out = channels_last(narrowed.graph) if table.layout == "nhwc" else narrowed.graph
    legal, refused = legalize(laid_out, narrowed.table)
    refused |= narrowed.refused
    # Rewrites repeat one another's casts and constants.
    after = simplify(legal)
    integer = use_integer_kernels(after.graph, table, refused)
    remaining = {node.origin for node in integer.graph.nodes}
    return Lowered(
        Graph(narrowed.graph.inputs, integer.graph.nodes, integer.graph.outputs),
        {origin: reason for origin, reason in refused.items() if origin in remaining},
        before.merged | after.merged,
        before.idle | narrowed.idle,
        fused.parts | integer.parts,
        narrowed.saturating,
    )


def describe_refusals(refused: dict[Origin, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for origin, reason in refused.items():
        by_reason.setdefault(reason, []).append(str(origin))
    return "; ".join(
        f"{reason}: "
        + ", ".join(name if count == 1 else f"{name} ({count} times)" for name, count in Counter(names).items())
        for reason, names in by_reason.items()
    )


def compile_graph(graph: Graph, backends: Sequence[Backend]) -> Program:
    """Compile on the first backend, handing what it refuses to the next."""
    backend, *fallbacks = backends
    if backend.table is None:
        return Program(backend.compile(graph), _sites(graph.nodes, backend), {})
    lowered = lower(graph, backend.table)
    where = f"{backend.name} on the {backend.device.upper()}"
    if lowered.refused and not fallbacks:
        raise NotSupportedError(f"{where} has {describe_refusals(lowered.refused)}")
    sites: dict[Origin, Site] = {}
    refused = dict(lowered.refused)

    def compile_piece(piece: Piece) -> Executable:
        if not piece.refused:
            try:
                executable = backend.compile(piece.graph)
            except NotSupportedError as error:
                turned_down = {node.origin: f"turned down a part of the graph ({error})" for node in piece.graph.nodes}
                if not fallbacks:
                    raise NotSupportedError(f"{where} has {describe_refusals(turned_down)}") from error
                refused.update(turned_down)
            else:
                sites.update(_sites(piece.graph.nodes, backend, executable))
                return executable
        program = compile_graph(piece.graph, fallbacks)
        for origin, site in program.sites.items():
            sites[origin] = site._replace(reason=f"fallback: {where} has {refused[origin]}")
        return program.executable

    if lowered.refused or _hands_on_outputs_itself(lowered.graph, backend, backend.table):
        executable: Executable = _Pipeline(
            lowered.graph, [(p.graph, compile_piece(p)) for p in partition(lowered.graph, lowered.refused)]
        )
    else:
        executable = compile_piece(Piece(lowered.graph, refused=False))
    for origin, (op, last) in lowered.fused.items():
        if last in sites and last not in refused:
            sites[origin] = sites[last]._replace(reason=f"fused into {op.lstrip('_')}")
        elif last in sites:
            sites[origin] = sites[last]
    for origin in (node.origin for node in graph.nodes if node.origin not in sites):
        sites[origin] = _site_of_removed(origin, lowered, sites)
    return Program(converting(executable, graph, lowered.graph, lowered.saturating), sites, refused)


def _hands_on_outputs_itself(graph: Graph, backend: Backend, table: Table) -> bool:
    """An output that is a constant, an input or another output is no work for a device, which may not even take it."""
    unheld = unheld_outputs(graph, table)
    if graph.dimension_names():  # A piece may lack the input that tells a dimension's size.
        if unheld:
            raise NotSupportedError(f"{backend.name} cannot hold the outputs {unheld}")
        return False
    made = {value for node in graph.nodes for value in node.outputs}
    return bool(unheld) or (backend.device != "cpu" and len(made & {*graph.outputs.values()}) < len(graph.outputs))


def unheld_outputs(graph: Graph, table: Table) -> list[str]:
    """The outputs of a lowered graph that are still of a type that its table has to narrow."""
    lacking = types_to_narrow(table)
    return [name for name, value in graph.outputs.items() if value.data_type in lacking]


def _sites(nodes: Sequence[Node], backend: Backend, executable: Executable | None = None) -> dict[Origin, Site]:
    by_origin: dict[Origin, list[Node]] = {}
    for node in nodes:
        by_origin.setdefault(node.origin, []).append(node)
    sites = {}
    for origin, parts in by_origin.items():
        own = [node for node in parts if origin.op in (node.op, node.options.get("op"))]
        if own:
            data_type, reason = own[-1].data_type, "native"
        else:
            # Casts only carry values to and from the type that the work is done in.
            working = [node for node in parts if node.op != "cast"] or parts
            data_type, reason = (
                working[-1].data_type,
                "decomposed into " + ", ".join(dict.fromkeys(n.op for n in working)),
            )
        if isinstance(executable, Planned):
            device = executable.devices.get(origin)
            data_type = "float16" if data_type == "float32" and origin in executable.in_float16 else data_type
            moved = f"; {backend.name} chose the {device.upper()}" if device and device != backend.device else ""
            sites[origin] = Site(backend.name, device, data_type, reason + moved)
        else:
            sites[origin] = Site(backend.name, backend.device, backend.computes_in(data_type), reason)
    return sites


def _site_of_removed(origin: Origin, lowered: Lowered, sites: dict[Origin, Site]) -> Site:
    if origin in lowered.idle:
        return Site(None, None, None, "folded: it changes nothing")
    twin = lowered.merged.get(origin, origin)
    twin = twin if twin in sites else lowered.merged.get(twin, twin)  # Each of the two sweeps may have merged it.
    if twin in sites and sites[twin].backend is not None:
        return sites[twin]._replace(reason=f"shares the result of {twin}")
    return Site(None, None, None, "folded")


class _Pipeline(Executable):
    """Pieces on different backends, run one after another."""

    def __init__(self, graph: Graph, stages: list[tuple[Graph, Executable]]) -> None:
        self._graph = graph
        self._stages = stages

    def run(self, inputs: dict[str, Array]) -> dict[str, Array]:
        arrays = {value: inputs[name] for name, value in self._graph.inputs.items()}
        unclaimed: set[Value] = set()
        for piece, executable in self._stages:
            results = executable.run({name: arrays[value] for name, value in piece.inputs.items()})
            arrays.update((value, results[name]) for name, value in piece.outputs.items())
            unclaimed.update(piece.outputs.values())
        outputs = {}
        for name, value in self._graph.outputs.items():
            array = arrays[value] if value.weight is None else value.weight.array()
            outputs[name] = array if value in unclaimed else array.copy()
            unclaimed.discard(value)
        return outputs
