"""A graph that is ready to run at any size of its named dimensions."""

import functools
from collections.abc import Mapping
from typing import Any

from ..cache.folders import building_for
from ..errors import FallbackWarning
from ..ir.data_types import Array
from ..ir.graph import Origin, SourceGraph
from ..placement import Kind, Site
from ..runtime.executable import Executable
from ..signature import Signature
from .builds import Builds
from .candidates import Candidates
from .lowered import describe_refusals
from .overflow import OverflowFallback
from .program import Program
from .warner import Warner


class CompiledGraph:
    """Checks the inputs, finds or makes the build for their shapes, and tells where each operator ran."""

    def __init__(self, source: SourceGraph, candidates: Candidates, warn: Warner, why_one_shape: str = "") -> None:
        """`why_one_shape` is for a graph that was translated for one set of shapes alone."""
        self.source = source
        self.signature = Signature(source.graph.inputs, source.conditions)
        self._candidates, self._warn, self._why_one_shape = candidates, warn, why_one_shape
        self._sites: Mapping[Origin, Site] | None = None  # Those of the last run.
        for weight in source.graph.weights():
            if weight.location is not None:  # Maps its file, so that a missing or short one fails now and not at a run.
                weight.stored_bytes()
        self._model = next((file.name for file in source.files if file.suffix in (".onnx", ".tflite")), None)
        on_fallback = functools.partial(warn, FallbackWarning)
        with building_for(self._model):
            self.builds = Builds(source, candidates, on_fallback)
        self._overflow = OverflowFallback(source, candidates, on_fallback)
        if self.builds.general is not None:
            self._report(self.builds.general)
        # With fixed shapes and nothing left to decide, a run takes the shortest way.
        only = None if source.graph.dimension_names() else self.builds.settled({})
        self._only = only.executable if only and self.executable({}) is only.executable else None

    @property
    def held_bytes(self) -> int:
        return self.builds.by_sizes.held_bytes + (self.builds.general.held_bytes if self.builds.general else 0)

    def run(self, inputs: Any) -> dict[str, Array]:
        feeds, sizes = self.signature.read(inputs)
        return (self._only or self.executable(sizes, feeds)).run(feeds)

    def warmup(self, inputs: Any) -> None:
        """Build and choose now whatever inputs of these shapes need."""
        feeds, sizes = self.signature.read(inputs)
        self.executable(sizes, feeds, waits=True).run(feeds)

    def executable(
        self, sizes: dict[str, int], feeds: dict[str, Array] | None = None, waits: bool = False
    ) -> Executable:
        """`feeds` and `waits` are as `Builds.program` takes them."""
        if (program := self.builds.settled(sizes)) is None:
            with building_for(self._model):
                program = self.builds.program(sizes, feeds, waits)
        if self._sites is not program.sites:
            self._report(program)
        return self._overflow.around(program.executable, sizes, self._report)

    def sites(self) -> list[tuple[Origin, Site]]:
        """Of every operator as it was written, in the last run."""
        live = {node.origin for node in self.source.graph.nodes}
        return [(origin, self._site(origin) if origin in live else Site(Kind.UNUSED)) for origin in self.source.origins]

    def _site(self, origin: Origin) -> Site:
        if self._sites is None:
            return Site(Kind.PENDING)
        site = self._sites.get(origin, Site(Kind.EMPTY))
        if missing_device := self._candidates.missing_device:
            site = site.as_fallback(missing_device)
        why = self._why_one_shape or (self.builds.is_for_each_shape and self.builds.why_for_each_shape)
        return site.noting(f"built for each shape: {why}") if why else site

    def _report(self, program: Program) -> None:
        self._sites = program.sites
        causes = [self._candidates.missing_device] if self._candidates.missing_device else []
        if program.refused:
            causes.append(f"{self._candidates.first.name} has {describe_refusals(program.refused)}")
        if causes:
            self._warn(FallbackWarning, f"falling back to the CPU: {'; '.join(causes)}")
        if self.builds.by_sizes.keeps_rebuilding:
            self._warn.of_rebuilding(self.builds.why_for_each_shape)
