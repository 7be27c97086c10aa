"""Writes a graph in a runtime's own format."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..backends.base import DEVICES, Settings
from ..backends.litert.backend import TfliteBackend
from ..compile.lowered import Lowered, describe_refusals
from ..compile.pipeline import finish, lower, unheld_outputs
from ..errors import NotSupportedError, ValidationError
from ..files import protect_inputs, staged, staged_folder
from ..formats.coreai import asset
from ..formats.coreai import library as core_ai
from ..formats.coreai.precision import halved_operators, in_float16
from ..formats.coreai.table import CORE_AI_TARGET
from ..formats.mil import library as core_ml
from ..formats.mil import package
from ..formats.mil.flexible import counted_sizes
from ..formats.mil.table import core_ml_target
from ..formats.onnx.table import ONNX_FILE_TARGET
from ..formats.options import FileOptions
from ..formats.tflite.table import TFLITE_FILE_TARGET
from ..ir.dims import NeedsNumber, evaluate
from ..ir.graph import Graph, SourceGraph, collector_paused_for
from ..passes.legalize.integer_limits import LARGEST_COUNT
from ..passes.optimize.precision.half_operators import computed_in_float16
from ..passes.specialize import specialize
from ..passes.target import Target
from ..warner import Warner
from .images import ImageInput, check_images, with_image_inputs
from .sizes import AllowedSizes

_GIVE_NUMBERS = "give them numbers with dims, or --dim NAME=N"


class _Request(NamedTuple):
    source: SourceGraph
    path: Path
    precision: str | None
    device: str
    sizes: AllowedSizes
    images: Mapping[str, ImageInput]

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()

    @property
    def options(self) -> FileOptions:
        # Our own keys describe the file that they were read from, and not this one.
        kept = {key: text for key, text in self.source.metadata.items() if not key.startswith("webnn_native.")}
        return FileOptions(self.precision == "float16", kept, self.sizes.excesses())

    @property
    def apple_computes_in_float16(self) -> bool:
        """The Neural Engine has nothing wider. A model from `optimize` is on an exact context, whatever it holds."""
        return self.precision == "float16" or self.device == "npu"

    def graph(self, images_as_planes: bool = False) -> Graph:
        graph = self.sizes.graph()
        return with_image_inputs(graph, self.images, images_as_planes) if self.images else graph


def export(
    source: SourceGraph, path: Path, precision: str | None, device: str, dims: object, images: Mapping[str, ImageInput]
) -> None:
    """`precision` is the one that the user named, if any."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise ValidationError(f"export: the path must end in .aimodel, .onnx, .tflite or .mlpackage; got {path.name!r}")
    if device not in DEVICES:
        raise ValidationError(f"export: device must be one of {', '.join(DEVICES)}; got {device!r}")
    check_images(source.graph, images)
    protect_inputs([path], source.files)
    if precision == "bfloat16":
        raise NotSupportedError('no format is written in bfloat16; export at "float16", or with no precision')
    if source.fixed_inputs:
        cause = "they decide shapes or branches, so their example values are built in. Model.save keeps them"
        Warner()(UserWarning, f"{path.name} leaves out the inputs {sorted(source.fixed_inputs)}: {cause}")
        read = {name: value for name, value in source.graph.inputs.items() if name not in source.fixed_inputs}
        source = replace(source, graph=Graph(read, source.graph.nodes, source.graph.outputs))
    if suffix == ".mlpackage" and isinstance(dims, Mapping):  # Core ML takes one picture at a time.
        batches = (source.graph.inputs[name].shape[0] for name in images)
        dims = {str(batch): 1 for batch in batches if str(batch) in source.graph.dimension_names()} | dict(dims)
    with collector_paused_for(source.graph):
        try:
            _WRITERS[suffix](_Request(source, path, precision, device, AllowedSizes(source, dims), images))
        except NeedsNumber as error:
            raise NotSupportedError(f"{suffix} cannot keep these dimensions: {error}; {_GIVE_NUMBERS}") from error


def _onnx(request: _Request) -> None:
    from ..formats.onnx import file
    from ..importers.onnx.data_files import replacing_data_file

    with replacing_data_file(request.path, request.source.files):
        file.write(_lowered(request, request.graph(), ONNX_FILE_TARGET).graph, request.path, request.options)


def _tflite(request: _Request) -> None:
    if reason := TfliteBackend.missing("cpu", Settings()):
        raise NotSupportedError(f"writing .tflite needs LiteRT: {reason}")
    from ..formats.tflite import flatbuffer

    graph = _lowered(request, request.graph(), TFLITE_FILE_TARGET).graph
    with staged(request.path) as target:
        flatbuffer.write(graph, target, request.options, request.sizes.default())


def _mlpackage(request: _Request) -> None:
    graph, half = request.graph(images_as_planes=True), request.apple_computes_in_float16
    _refuse_empty_ends(request, graph)
    for name in (name for name in request.images if graph.inputs[name].shape[0] != 1):
        raise NotSupportedError(
            f"an image in .mlpackage has a batch of 1, and {name!r} has {graph.inputs[name].shape[0]}"
        )
    for_neural_engine, shapes = half and request.device == "npu", request.sizes.for_core_ml()
    target = core_ml_target(
        blocks=for_neural_engine or request.precision == "int4", half=half, neural_engine=for_neural_engine
    )
    lowered = _lowered(request, graph, target)
    if reason := core_ml.why_unusable():
        raise NotSupportedError(f"writing .mlpackage needs coremltools: {reason}")
    for dim, sizes in itertools.product(counted_sizes(lowered.graph), shapes.largest if shapes else ()):
        if abs(evaluate(dim, sizes)) > LARGEST_COUNT:
            raise NotSupportedError(
                f".mlpackage computes exactly with {dim} only up to {LARGEST_COUNT}; give smaller dims"
            )
    halved = computed_in_float16(lowered.graph) if half else set()
    form = package.Form(halved, for_neural_engine, shapes, request.images.keys())
    with staged_folder(request.path, package.MANIFEST) as folder:
        package.write([lowered.graph], folder, form, graph, lowered.limits, request.options.metadata)


def _aimodel(request: _Request) -> None:
    if reason := core_ai.why_unusable():
        raise NotSupportedError(f"writing .aimodel needs Core AI's Python package: {reason}")
    _refuse_empty_ends(request, graph := request.graph())
    graph = _lowered(request, graph, CORE_AI_TARGET).graph
    if request.apple_computes_in_float16:
        graph = in_float16(graph, halved_operators(graph, keep_widened=request.device != "npu"), {})
    with staged_folder(request.path, asset.METADATA) as folder:
        asset.write(graph, named := folder.with_suffix(".aimodel"), options=request.options)
        named.rename(folder)


_WRITERS: dict[str, Callable[[_Request], None]] = {
    ".aimodel": _aimodel,
    ".mlpackage": _mlpackage,
    ".onnx": _onnx,
    ".tflite": _tflite,
}


def _lowered(request: _Request, graph: Graph, target: Target) -> Lowered:
    precision, suffix = request.precision or "exact", request.suffix
    lowered = lower(graph, target, precision)
    if refused := lowered.refused:
        if names := sorted(graph.dimension_names()):  # Would numbers for them help?
            refused = lower(specialize(graph, request.sizes.default()), target, precision).refused
        if refused:
            raise NotSupportedError(f"{suffix} has {describe_refusals(refused)}")
        needs = describe_refusals(dict.fromkeys(lowered.refused, "these operators need fixed sizes"))
        raise NotSupportedError(f"{suffix} cannot keep the dynamic dimensions {names}, since {needs}; {_GIVE_NUMBERS}")
    for name in unheld_outputs(lowered.graph, target):
        data_type = lowered.graph.outputs[name].data_type
        raise NotSupportedError(f"{suffix} has no {data_type}, and the output {name!r} may not fit int32")
    return lowered._replace(graph=finish(lowered.graph, target))


def _refuse_empty_ends(request: _Request, graph: Graph) -> None:
    if empty := [name for name, value in {**graph.inputs, **graph.outputs}.items() if 0 in value.shape]:
        raise NotSupportedError(f"{request.suffix} cannot hold the empty inputs and outputs {empty}")
