"""A built graph."""

from __future__ import annotations

import functools
import inspect
import os
import traceback
import warnings
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from .backends.base import DeviceLost, Executable
from .compile.builds import MAX_BUILDS_KEPT, Builds
from .compile.export import export
from .compile.program import Program, Site, describe_refusals
from .errors import FallbackWarning, InvalidStateError
from .ir.conditions import Condition
from .ir.graph import Graph, Origin
from .placement import OperatorPlacement, Placement
from .signature import MLOperandDescriptor, Signature, describe

if TYPE_CHECKING:
    from .context import MLContext

_PACKAGE = str(Path(__file__).parent)


class MLGraph:
    """A compiled graph, from `MLGraphBuilder.build`. Its context runs it, with `compute` or `dispatch`."""

    def __init__(
        self,
        context: MLContext,
        source: Graph,
        written: Sequence[Origin],
        conditions: Mapping[Condition, Origin],
        files: Collection[Path],
        warnings: set[type[Warning]] | None = None,
    ) -> None:
        self._context = context
        self._written, self._conditions, self._files = written, conditions, files
        self._live_origins = {node.origin for node in source.nodes}
        self._inputs, self._outputs = describe(source.inputs), describe(source.outputs)
        self._signature = Signature(source.inputs, conditions)
        self._sites: Mapping[Origin, Site] | None = None
        self._note = ""  # Why it was built for one shape, if it was.
        self._warnings = set() if warnings is None else warnings  # Those already given; a model's graphs share them.
        for weight in source.weights():
            weight.stored_bytes()  # Maps its file, so that a missing or short one fails now and not at a run.
        warn = functools.partial(warn_once, self._warnings, FallbackWarning)
        try:
            self._builds: Builds | None = Builds(source, context._selection, warn)
        except DeviceLost as error:
            context._lose(str(error))
            raise
        if self._builds.general is not None:
            self._report(self._builds, self._builds.general)

    @property
    def inputs(self) -> dict[str, MLOperandDescriptor]:
        """The inputs that the outputs were built from, by name."""
        return dict(self._inputs)

    @property
    def outputs(self) -> dict[str, MLOperandDescriptor]:
        """The outputs, by name."""
        return dict(self._outputs)

    @property
    def placement(self) -> Placement:
        """Where each operator runs, and why. A graph that is built for each shape reports its last run."""
        return Placement(OperatorPlacement(o.op.lstrip("_"), o.label, *self._site(o)) for o in self._written)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write the graph for a stock runtime, in the format that the path's suffix names.

        That is `.onnx`, `.tflite` or `.mlpackage`, whichever backend runs the graph. `x.onnx` keeps its weights of 128
        bytes or more in `x.onnx.data` beside it. What is already there is replaced only once the new file is whole.
        Replacing a file that the graph was read from, or another model's `.data` file, is an `OperationError`.
        """
        export(
            self._live().graph,
            Path(path),
            self._files,
            half=self._context._selection.backends[0].settings.precision == "float16",
        )

    def destroy(self) -> None:
        """Let go of the compiled graph and its weights. A run that is under way finishes first."""
        self._builds = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLGraph {list(self._inputs)} -> {list(self._outputs)}>"

    def _live(self) -> Builds:
        if (builds := self._builds) is None:
            raise InvalidStateError("the graph has been destroyed")
        return builds

    def _executable(self, sizes: dict[str, int]) -> Executable:
        builds = self._live()
        program = builds.program(sizes)
        if self._sites is not program.sites:
            self._report(builds, program)
        return program.executable

    def _site(self, origin: Origin) -> Site:
        if origin not in self._live_origins:
            return Site(None, None, None, "no output depends on it")
        if self._sites is None:
            return Site(None, None, None, "not built yet: the first run gives the shape")
        site = self._sites.get(origin, Site(None, None, None, "folded: its result is empty"))
        if site.backend is None:
            return site
        missing_device = self._context._selection.missing_device
        reason = f"fallback: {missing_device}" if missing_device else site.reason
        return site._replace(reason=f"{reason}; built for each shape: {self._note}" if self._note else reason)

    def _report(self, builds: Builds, program: Program) -> None:
        self._sites = program.sites
        if builds.general is None:
            self._note = builds.why_for_each_shape
        selection = self._context._selection
        causes = [selection.missing_device] if selection.missing_device else []
        if program.refused:
            causes.append(f"{selection.backends[0].name} has {describe_refusals(program.refused)}")
        if causes:
            warn_once(self._warnings, FallbackWarning, f"falling back to the CPU: {'; '.join(causes)}")
        if builds.count > MAX_BUILDS_KEPT:
            warn_of_rebuilding(self._warnings, builds.why_for_each_shape)


def warn_of_rebuilding(given: set[type[Warning]], cause: str) -> None:
    remedy = 'Pad the inputs to a few fixed sizes, or use backend="onnxruntime" if that is not the one in use'
    warn_once(given, UserWarning, f"the graph keeps being built again for new shapes: {cause}. {remedy}.")


def warn_once(given: set[type[Warning]], category: type[Warning], message: str) -> None:
    if category not in given:
        given.add(category)
        # The warning belongs to the user's line, however deep in the package this is.
        callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
        depth = next((depth for depth, file in enumerate(callers, 1) if not file.startswith(_PACKAGE)), 1)
        warnings.warn(message, category, stacklevel=depth)
