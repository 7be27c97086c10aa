"""A graph that is ready to run at any size of its named dimensions."""

import functools
from collections.abc import Mapping
from typing import Any

from ..errors import FallbackWarning
from ..ir.data_types import Array
from ..ir.graph import Origin, SourceGraph
from ..placement import Kind, Site
from ..runtime.executable import Executable
from ..signature import Signature
from .builds import Builds
from .candidates import Candidates
from .pipeline import describe_refusals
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
            weight.stored_bytes()  # Maps its file, so that a missing or short one fails now and not at a run.
        self.builds = Builds(source.graph, candidates, functools.partial(warn, FallbackWarning))
        if self.builds.general is not None:
            self._report(self.builds.general)

    def run(self, inputs: Any) -> dict[str, Array]:
        feeds, sizes = self.signature.read(inputs)
        return self.executable(sizes).run(feeds)

    def warmup(self, inputs: Any) -> None:
        """Build and choose now whatever inputs of these shapes need."""
        self.run(inputs)

    def executable(self, sizes: dict[str, int]) -> Executable:
        program = self.builds.program(sizes)
        if self._sites is not program.sites:
            self._report(program)
        return program.executable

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
        why = self._why_one_shape or (self.builds.general is None and self.builds.why_for_each_shape)
        return site.noting(f"built for each shape: {why}") if why else site

    def _report(self, program: Program) -> None:
        self._sites = program.sites
        causes = [self._candidates.missing_device] if self._candidates.missing_device else []
        if program.refused:
            causes.append(f"{self._candidates.first.name} has {describe_refusals(program.refused)}")
        if causes:
            self._warn(FallbackWarning, f"falling back to the CPU: {'; '.join(causes)}")
        if self.builds.by_sizes.has_dropped_any:
            self._warn.of_rebuilding(self.builds.why_for_each_shape)
