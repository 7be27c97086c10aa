"""Works out where each of the user's operators ended up, from the nodes that the passes made of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ..backends.base import Backend
from ..ir.graph import Graph, Node, Origin
from ..placement import Kind, Site
from ..runtime.executable import Executable, SelfPlacing
from .lowered import Lowered

_STANDS_FOR = {"_conv2d_dynamic": ("conv2d",), "_matmul_dynamic": ("gemm", "matmul", "_matmul_packed")}


def sites_of_nodes(
    nodes: Sequence[Node], backend: Backend, executable: Executable, precisions: Mapping[Origin, str]
) -> dict[Origin, Site]:
    sites, precisions = {}, {**backend.narrow_types(executable), **precisions}
    for origin, parts in _by_origin(nodes).items():
        own = [node for node in parts if origin.op in (node.op, node.options.get("op"), *_STANDS_FOR.get(node.op, ()))]
        working = own or _working(parts)
        site = Site(Kind.NATIVE) if own else Site(Kind.DECOMPOSED, _listed(working))
        site = site._replace(backend=backend.name, device=backend.device, data_type=working[-1].data_type)
        if isinstance(executable, SelfPlacing):
            halved = site.data_type == "float32" and origin in executable.in_float16
            site = site._replace(
                data_type="float16" if halved else site.data_type, ask_device=_asking(executable, origin)
            )
        else:
            site = site._replace(data_type=backend.computes_in(working[-1].data_type))
        sites[origin] = site._replace(data_type=precisions.get(origin, site.data_type))
    return sites


def _asking(executable: SelfPlacing, origin: Origin) -> Callable[[], str | None]:
    return lambda: executable.devices.get(origin)


def with_removed_operators(sites: dict[Origin, Site], source: Graph, lowered: Lowered) -> dict[Origin, Site]:
    """`sites` has the operators that still have nodes. The result has those that were fused, merged or folded too."""
    complete, nodes = dict(sites), _by_origin(lowered.graph.nodes)
    for origin, fusion in lowered.fused.items():
        if (site := sites.get(fusion.last)) is None:
            continue
        if site.kind is Kind.FALLBACK:
            complete[origin] = site
        elif any(node.op.lstrip("_") == fusion.op for node in nodes[fusion.last]):
            complete[origin] = site._replace(kind=Kind.FUSED, detail=fusion.name)
        else:
            detail = f"{fusion.name}, which runs as {_listed(_working(nodes[fusion.last]))}"
            complete[origin] = site._replace(kind=Kind.REWRITTEN, detail=detail)
    for origin in (node.origin for node in source.nodes if node.origin not in complete):
        complete[origin] = _site_of_removed(origin, lowered, complete)
    return complete


def _site_of_removed(origin: Origin, lowered: Lowered, sites: dict[Origin, Site]) -> Site:
    if origin in lowered.idle:
        return Site(Kind.IDLE)
    twin = lowered.merged.get(origin, origin)
    twin = twin if twin in sites else lowered.merged.get(twin, twin)  # Each of the two sweeps may have merged it.
    if (site := sites.get(twin)) is None or site.backend is None:
        return Site(Kind.FOLDED)
    return site if site.kind is Kind.FALLBACK else site._replace(kind=Kind.SHARED, detail=str(twin))


def _by_origin(nodes: Iterable[Node]) -> dict[Origin, list[Node]]:
    grouped: dict[Origin, list[Node]] = {}
    for node in nodes:
        grouped.setdefault(node.origin, []).append(node)
    return grouped


def _working(nodes: list[Node]) -> list[Node]:
    """Casts only carry values to and from the type that the work is done in."""
    return [node for node in nodes if node.op != "cast"] or nodes


def _listed(nodes: Iterable[Node]) -> str:
    return ", ".join(dict.fromkeys(node.op.lstrip("_") for node in nodes))
