"""From a user's graph to something that runs: the passes, the fallback, and the record of what went where."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import NotSupportedError
from ..ir.data_types import Array
from ..ir.graph import Graph, Node, Origin, Value
from ..passes.fuse import fuse
from ..passes.legalize import legalize
from ..passes.partition import partition
from ..passes.simplify import simplify
from ..passes.support import Table
from .base import Backend, Executable


class Site(NamedTuple):
    """Where one of the user's operators runs, and why."""

    backend: str | None
    device: str | None
    data_type: str | None
    reason: str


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


def lower(graph: Graph, table: Table) -> Lowered:
    """Run the passes that every backend with a table needs. The result keeps all of the graph's inputs."""
    before = simplify(graph)
    fused = fuse(before.graph)
    legal, refused = legalize(fused.graph, table)
    # Rewrites repeat one another's casts and constants.
    after = simplify(legal)
    remaining = {node.origin for node in after.graph.nodes}
    return Lowered(
        Graph(graph.inputs, after.graph.nodes, after.graph.outputs),
        {origin: reason for origin, reason in refused.items() if origin in remaining},
        before.merged | after.merged,
        before.idle,
        fused.parts,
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
    sites = _sites([node for node in lowered.graph.nodes if node.origin not in lowered.refused], backend)
    if not lowered.refused:
        executable = backend.compile(lowered.graph)
    elif not fallbacks:
        raise NotSupportedError(
            f"{backend.name} on the {backend.device.upper()} has {describe_refusals(lowered.refused)}"
        )
    else:
        stages = []
        for piece in partition(lowered.graph, lowered.refused):
            if piece.refused:
                program = compile_graph(piece.graph, fallbacks)
                for origin, site in program.sites.items():
                    lack = f"{backend.name} on the {backend.device.upper()} has {lowered.refused[origin]}"
                    sites[origin] = site._replace(reason=f"fallback: {lack}")
            stages.append((piece.graph, program.executable if piece.refused else backend.compile(piece.graph)))
        executable = _Pipeline(lowered.graph, stages)
    for origin, (op, last) in lowered.fused.items():
        if last in sites and last not in lowered.refused:
            sites[origin] = sites[last]._replace(reason=f"fused into {op.lstrip('_')}")
        elif last in sites:
            sites[origin] = sites[last]
    for origin in (node.origin for node in graph.nodes if node.origin not in sites):
        sites[origin] = _site_of_removed(origin, lowered, sites)
    return Program(executable, sites, lowered.refused)


def _sites(nodes: Sequence[Node], backend: Backend) -> dict[Origin, Site]:
    by_origin: dict[Origin, list[Node]] = {}
    for node in nodes:
        by_origin.setdefault(node.origin, []).append(node)
    sites = {}
    for origin, parts in by_origin.items():
        own = [node for node in parts if node.op == origin.op]
        if own:
            data_type, reason = own[-1].data_type, "native"
        else:
            # Casts only carry values to and from the type that the work is done in.
            working = [node for node in parts if node.op != "cast"] or parts
            data_type, reason = (
                working[-1].data_type,
                "decomposed into " + ", ".join(dict.fromkeys(n.op for n in working)),
            )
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
