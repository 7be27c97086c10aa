"""A decoder's graphs, compiled for one backend. All the decoders of a model share them, and with them the weights."""

import copy
from collections.abc import Mapping
from dataclasses import replace

from ..autotune.candidates import Candidates
from ..backends.base import Backend
from ..compile.graph import CompiledGraph
from ..errors import ValidationError
from ..ir.data_types import FLOATS
from ..ir.graph import Graph, Node, Origin
from ..placement import Kind, Site
from ..warner import Warner
from .analysis import Analysis
from .head import for_last_tokens
from .host import HostGraph
from .parts import between, split
from .positions import token_axes
from .rewriting import Form, LayerRewriter, Rewritten, Writer
from .roles import BATCH, NEW, SCORED

_LARGEST_TABLE_ON_A_GPU = 128 << 20  # What WebGPU promises for a tensor. Of a larger one, the host sends a row.
_ON_THE_HOST = Site(Kind.FOLDED, notes=("the decoder works it out on the host",))


class _QuietAboutBuilds(Warner):
    def of_rebuilding(self, cause: str) -> None:
        """A growing text leaves its earlier executables behind, and that is no fault of the user's."""


def keeps_cache_on_host(backend: Backend) -> bool:
    return backend.device == "cpu" and backend.name not in ("coreai", "coreml")


class TokenStep:
    """Raises `NoFixedCache`. Only a step that `is_shared` takes several sequences."""

    def __init__(self, analysis: Analysis, candidates: Candidates, is_shared: bool) -> None:
        self.analysis, self.roles, self.backend = analysis, analysis.roles, candidates.first
        self.scores_each_token = analysis.independence.scores_each_token
        self.writer, rewritten = _rewritten(analysis, self.backend, Form(Writer.KERNEL, BATCH if is_shared else 1))
        self.masks, self.cache, self.tables = rewritten.masks, rewritten.cache, rewritten.tables
        self._rotations = rewritten.rotations
        lookups, positions, given, step = split(rewritten.graph, self.roles, self.tables, self._looks_up_itself)
        self.lookups, self.positions = HostGraph(lookups, self.roles), HostGraph(positions, self.roles)
        self.graph = for_last_tokens(step, self.roles.logits)
        # Chunks of a graph for one token are shown to be right only where all that it reads has a row for each.
        is_by_rows = None not in token_axes(self.positions).values() and all(m.is_plain for m in self.masks.values())
        self.takes_chunks = self.roles.takes_chunks and (is_by_rows or not analysis.goes_token_by_token)
        warn = _QuietAboutBuilds()

        def compiled(graph: Graph, candidates: Candidates) -> CompiledGraph:
            return CompiledGraph(replace(analysis.source, graph=graph, conditions={}), candidates, warn)

        # What the step reads of the user's inputs, as they are or computed.
        self.passed_on = {name: key for key, v in given.inputs.items() for name, o in given.outputs.items() if o is v}
        computed = {name: value for name, value in given.outputs.items() if name not in self.passed_on}
        self.from_given = compiled(between(given.nodes, given.inputs, computed), candidates) if computed else None
        self.widths = _widths(self.backend, self.writer)
        widths = (self.widths or ()) if self.takes_chunks else (1,)
        expected = [{str(NEW): width, str(SCORED): rows} for width in widths for rows in sorted({1, width})]
        candidates = candidates.with_each(lambda backend: backend.expecting(expected))
        if self.writer is not Writer.KERNEL:
            candidates = candidates.with_each(_at_fixed_shapes)
        self.compiled = compiled(self.graph, candidates)

    def _looks_up_itself(self, gather: Node) -> bool:
        if self.writer is not Writer.KERNEL or self.roles.vocabulary is None:
            return False
        table = gather.inputs[0]
        if self.backend.device == "gpu" and self.backend.name in ("directml", "onnxruntime"):
            return table.data_type in FLOATS and table.weight is not None and table.nbytes <= _LARGEST_TABLE_ON_A_GPU
        # ONNX Runtime unpacks a row sooner than NumPy does, and has no delegate whose graph that would cut.
        return table.data_type not in FLOATS

    def sites(self) -> list[tuple[Origin, Site]]:
        sites = dict(self.compiled.sites())
        running = {origin: site for origin, site in sites.items() if site.kind is not Kind.UNUSED}
        if self.from_given is not None:
            running = {
                origin: site for origin, site in self.from_given.sites() if site.kind is not Kind.UNUSED
            } | running
        hosts = self.lookups, self.positions, *(mask.host for mask in self.masks.values() if not mask.is_plain)
        elsewhere = dict.fromkeys((node.origin for node in self.analysis.source.graph.nodes), Site(Kind.FOLDED))
        elsewhere |= dict.fromkeys((node.origin for host in hosts for node in host.graph.nodes), _ON_THE_HOST)
        return [(origin, self._site(origin, running) or elsewhere.get(origin, Site(Kind.UNUSED))) for origin in sites]

    def _site(self, origin: Origin, running: Mapping[Origin, Site]) -> Site | None:
        fusion = self.analysis.fusions.get(origin)
        last, name = (fusion.last, fusion.name.removeprefix("decoder_")) if fusion else (origin, "")
        if last in self._rotations:
            last, name = self._rotations[last], "attention"
        if not name or (site := running.get(last)) is None:
            return running.get(origin)
        if site.backend is None or site.kind is Kind.FALLBACK:
            return site
        return site._replace(kind=Kind.FUSED if name in site.detail else Kind.REWRITTEN, detail=name)


def _rewritten(analysis: Analysis, backend: Backend, form: Form) -> tuple[Writer, Rewritten]:
    def rewritten(form: Form) -> Rewritten:
        return LayerRewriter(analysis.layers, analysis.masks, form).rewritten(analysis.graph, analysis.roles.logits)

    kernel = analysis.target.kernels.get("_cached_attention")
    if kernel is not None and all(mask.is_plain for mask in analysis.masks.values()):
        is_halved = backend.precision == "float16" and "float16" in kernel.types and analysis.target.halved
        cache_type = "float16" if is_halved else None
        for rotates in (False,) if analysis.goes_token_by_token else (True, False):
            try:
                found = rewritten(form._replace(rotates_in_kernel=rotates, cache_type=cache_type))
            except ValidationError:  # Such as for values of another width than keys.
                break
            if all(kernel.covers(node) for node in found.graph.nodes if node.op == "_cached_attention"):
                return Writer.KERNEL, found
    # Core ML takes its inputs from the host, whatever it runs on.
    writer = Writer.GRAPH if backend.device == "gpu" and backend.name != "coreml" else Writer.HOST
    return writer, rewritten(form._replace(writer=writer))


def _widths(backend: Backend, writer: Writer) -> tuple[int, ...] | None:
    """How many tokens a step may take, if each number needs compiling. That costs more off the CPU."""
    if writer is not Writer.KERNEL:
        return (1, 16, 128) if keeps_cache_on_host(backend) else (1, 64)
    return (1, 8, 64) if backend.name == "coreml" or not backend.takes_dynamic_dimensions else None


def _at_fixed_shapes(backend: Backend) -> Backend:
    """With dynamic dimensions, TFLite would run parts of each layer outside XNNPACK, and copy the cache in."""
    if backend.name != "tflite":
        return backend
    fixed = copy.copy(backend)
    fixed.takes_dynamic_dimensions = False
    return fixed
