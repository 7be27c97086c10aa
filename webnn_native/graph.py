"""A built graph."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from .compile.fixed_inputs import FixedInputs
from .compile.graph import CompiledGraph
from .errors import InvalidStateError
from .export.images import ImageInput
from .ir.graph import SourceGraph
from .owner import Owner
from .placement import Placement
from .signature import MLOperandDescriptor, describe
from .warner import Warner


class MLGraph:
    """A compiled graph, from `MLGraphBuilder.build`. Its context runs it, with `compute` or `dispatch`."""

    def __init__(self, context: Owner, source: SourceGraph, fixed: FixedInputs | None = None) -> None:
        self._context = context
        self._inputs, self._outputs = describe(source.graph.inputs), describe(source.graph.outputs)
        self._last_placement = Placement(())  # Kept past `destroy`.
        with context._lost_with_the_device():
            self._compiled: CompiledGraph | None = CompiledGraph(source, context._candidates, Warner(), checks=fixed)
        context._adopt(self)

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
        return self._last_placement if (compiled := self._compiled) is None else Placement(compiled.sites())

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        dims: Mapping[str, int | range | list[int]] | None = None,
        images: Mapping[str, ImageInput] | None = None,
        device: str | None = None,
    ) -> None:
        """Write the graph for its format's own runtime, in the format that the path's suffix names.

        That is `.onnx`, `.tflite`, `.mlpackage` or `.aimodel`, whichever backend runs the graph. `x.onnx` keeps its
        weights of 128 bytes or more in `x.onnx.data` beside it. What is already there is replaced only once the new
        file is whole. Replacing a file that the graph was read from, or another model's `.data` file, is an
        `OperationError`.

        Dynamic dimensions stay dynamic. `dims` gives any of them a number, or the range or the list of sizes that Core
        ML is to allow. The inputs in `images` take a picture's bytes. With `device="npu"`, Apple's formats are written
        for the Neural Engine, and so compute in float16.
        """
        from .export.graph import export

        precision = self._context._candidates.first.settings.precision
        dims, images = {} if dims is None else dims, {} if images is None else images
        export(self._live().source, Path(path), precision, "cpu" if device is None else device, dims, images)

    def destroy(self) -> None:
        """Let go of the compiled graph and its weights. A run that is under way finishes first."""
        self._last_placement, self._compiled = self.placement, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<MLGraph {list(self._inputs)} -> {list(self._outputs)}>"

    def _live(self) -> CompiledGraph:
        if (compiled := self._compiled) is None:
            raise InvalidStateError("the graph has been destroyed")
        return compiled
