"""A decoder's graphs, compiled for one backend. All the decoders of a model share them, and with them the weights."""

import copy
import math
import threading
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..autotune.candidates import Candidates
from ..backends.base import Backend
from ..compile.graph import CompiledGraph
from ..errors import ValidationError
from ..ir.graph import Graph, Origin, SourceGraph, Value
from ..passes.target import Target
from ..placement import Kind, Site
from ..warner import Warner
from .host import HostGraph
from .last_token import for_last_token
from .layers import LayerRewriter, Rewritten, Writer, find_layers, with_whole_attention
from .parts import between, split
from .roles import LENGTHS, Roles

_ON_THE_HOST = Site(Kind.FOLDED, notes=("the decoder works it out on the host before each step",))
_PROBED_TOKENS = 3
_LONGEST_PROBED = 1 << 18  # For a longer text the model's mask is used as it is.


class _QuietAboutBuilds(Warner):
    def of_rebuilding(self, cause: str) -> None:
        """A growing text leaves its earlier builds behind, and that is no fault of the user's."""


class TokenSteps:
    """A model's attention layers as one backend gets them, and the steps that have been compiled from them."""

    def __init__(self, source: SourceGraph, roles: Roles, candidates: Candidates) -> None:
        self.source, self.roles, self.candidates = source, roles, candidates
        self.target = candidates.first.target or Target({})
        graph, self.fusions = with_whole_attention(source.graph, self.target)
        self.graph = Graph(source.graph.inputs, graph.nodes, graph.outputs)
        self.layers = find_layers(self.graph, roles)
        self._compiled: dict[tuple[Value, ...], TokenStep] = {}
        self._lock = threading.Lock()

    def up_to(self, max_length: int) -> "TokenStep":
        """Raises `NoFixedCache`."""
        masks = dict.fromkeys(layer.mask for layer in self.layers.values() if layer.mask is not None)
        needed = tuple(mask for mask in masks if not self._hides_only_later_tokens(mask, max_length))
        with self._lock:
            if needed not in self._compiled:
                self._compiled[needed] = TokenStep(self, needed)
            return self._compiled[needed]

    def _hides_only_later_tokens(self, mask: Value, max_length: int) -> bool:
        """A sliding window, or a bias by distance, shows at one end of the text or the other."""
        if max_length > _LONGEST_PROBED:
            return False
        graph = between(self.graph.nodes, self.graph.inputs, {"mask": mask})
        names = {name for node in graph.nodes for name in node.dimension_names()}
        if not graph.inputs.keys() <= self.roles.made.keys() - {self.roles.ids} or not names <= LENGTHS:
            return False
        host = HostGraph(graph, self.roles)
        count = min(_PROBED_TOKENS if self.roles.takes_chunks else 1, max_length)
        for past in (0, max_length - count):
            try:
                found = host.run(np.zeros(count, np.int64), past, {})["mask"]
            except IndexError:  # The model has no embedding for such a position, which feeding it will report.
                return False
            if np.where(np.tri(count, past + count, past, bool), found, 0).any():
                return False
        return True


class TokenStep:
    def __init__(self, steps: TokenSteps, masks: tuple[Value, ...]) -> None:
        self.roles, self.conditions = steps.roles, steps.source.conditions
        self._fusions, self._written = steps.fusions, {node.origin for node in steps.source.graph.nodes}
        self.backend = steps.candidates.first
        self.writer, rewritten = _rewritten(steps, masks)
        self.masks, self.cache = rewritten.masks, rewritten.cache
        mask_names = [mask.of_model for mask in self.masks.values() if mask.of_model]
        # ONNX Runtime unpacks a row sooner than NumPy does, and has no delegate whose graph that would cut.
        unpacks_on_host = self.writer is not Writer.KERNEL or self.roles.vocabulary is None
        host, given, step = split(rewritten.graph, self.roles, mask_names, unpacks_on_host)
        self.host, self._on_host = HostGraph(host, self.roles), {node.origin for node in host.nodes}
        self.graph = for_last_token(step, self.roles.logits)
        tables = [n.input("cos") for n in self.graph.nodes if n.op == "_cached_attention" and "cos" in n.roles]
        # The kernel looks up its own angles. The host checks every other lookup.
        self.most_positions = min((table.sizes[0] for table in tables), default=math.inf)
        warn, candidates = _QuietAboutBuilds(), steps.candidates

        def compiled(graph: Graph, candidates: Candidates) -> CompiledGraph:
            return CompiledGraph(replace(steps.source, graph=graph, conditions={}), candidates, warn)

        # What the step reads of the user's inputs, as they are or computed.
        self.passed_on = {name: key for key, v in given.inputs.items() for name, o in given.outputs.items() if o is v}
        computed = {name: value for name, value in given.outputs.items() if name not in self.passed_on}
        self.from_given = compiled(between(given.nodes, given.inputs, computed), candidates) if computed else None
        if self.writer is not Writer.KERNEL:
            candidates = candidates.with_each(_at_fixed_shapes)
        self.compiled = compiled(self.graph, candidates)

    def sites(self) -> list[tuple[Origin, Site]]:
        sites = dict(self.compiled.sites())
        running = {origin: site for origin, site in sites.items() if site.kind is not Kind.UNUSED}
        if self.from_given is not None:
            running = {
                origin: site for origin, site in self.from_given.sites() if site.kind is not Kind.UNUSED
            } | running
        return [(origin, self._site(origin, running)) for origin in sites]

    def _site(self, origin: Origin, running: Mapping[Origin, Site]) -> Site:
        if (fusion := self._fusions.get(origin)) and (site := running.get(fusion.last)):
            if site.backend is None or site.kind is Kind.FALLBACK:
                return site
            name = fusion.name.removeprefix("decoder_")
            return site._replace(kind=Kind.FUSED if name in site.detail else Kind.REWRITTEN, detail=name)
        if origin in running:
            return running[origin]
        return (
            _ON_THE_HOST if origin in self._on_host else Site(Kind.FOLDED if origin in self._written else Kind.UNUSED)
        )


def _rewritten(steps: TokenSteps, masks: tuple[Value, ...]) -> tuple[Writer, Rewritten]:
    def rewritten(writer: Writer) -> Rewritten:
        return LayerRewriter(steps.layers, masks, steps.target, writer).rewritten(steps.graph, steps.roles.logits)

    if not masks and (kernel := steps.target.kernels.get("_cached_attention")):
        try:
            found = rewritten(Writer.KERNEL)
        except ValidationError:  # Such as for heads that lie along the batch, or values of another width than keys.
            pass
        else:
            if all(kernel.covers(node) for node in found.graph.nodes if node.op == "_cached_attention"):
                return Writer.KERNEL, found
    backend = steps.candidates.first
    # Core ML takes its inputs from the host, whatever it runs on.
    writer = Writer.GRAPH if backend.device == "gpu" and backend.name != "coreml" else Writer.HOST
    return writer, rewritten(writer)


def _at_fixed_shapes(backend: Backend) -> Backend:
    """With dynamic dimensions, TFLite would run parts of each layer outside XNNPACK, and copy the cache in."""
    if backend.name != "tflite":
        return backend
    fixed = copy.copy(backend)
    fixed.takes_dynamic_dimensions = False
    return fixed
