"""Writes a graph in a runtime's own format."""

from pathlib import Path

from ..backends.base import Settings
from ..backends.litert.backend import TfliteBackend
from ..compile.lowered import Lowered, describe_refusals
from ..compile.pipeline import finish, lower, unheld_outputs
from ..errors import NotSupportedError
from ..files import protect_inputs, staged, staged_folder
from ..formats.mil import package
from ..formats.mil.library import why_unusable
from ..formats.mil.table import CORE_ML_TARGET, CORE_ML_TARGET_WITH_BLOCKS
from ..formats.onnx.table import ONNX_TARGET
from ..formats.options import FileOptions
from ..formats.tflite.table import TFLITE_TARGET
from ..ir.graph import Graph, SourceGraph, collector_paused_for
from ..passes.target import Target
from ..warner import Warner


def export(source: SourceGraph, path: Path, precision: str | None) -> None:
    """`precision` is the one that the user named, if any."""
    with collector_paused_for(source.graph):
        _export(source, path, precision)


def _export(source: SourceGraph, path: Path, precision: str | None) -> None:
    graph, read = source.graph, source.files
    protect_inputs([path], read)
    if precision == "bfloat16":
        raise NotSupportedError('no format is written in bfloat16; export at "float16", or with no precision')
    if source.fixed_inputs:
        cause = "they decide shapes or branches, so their example values are built in. Model.save keeps them"
        Warner()(UserWarning, f"{path.name} ignores the inputs {sorted(source.fixed_inputs)}: {cause}")
    # Our own keys describe the file that they were read from, and not this one.
    kept = {key: text for key, text in source.metadata.items() if not key.startswith("webnn_native.")}
    options = FileOptions(precision == "float16", kept)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from ..formats.onnx import file
        from ..importers.onnx.data_files import protect_data_file

        protect_data_file(path, read)
        file.write(_lowered(graph, ONNX_TARGET, suffix, precision).graph, path, options)
    elif suffix == ".tflite":
        if reason := TfliteBackend.missing("cpu", Settings()):
            raise NotSupportedError(f"writing .tflite needs LiteRT: {reason}")
        _require_numbers(graph, suffix)
        from ..formats.tflite import flatbuffer

        with staged(path) as target:
            flatbuffer.write(_lowered(graph, TFLITE_TARGET, suffix, precision).graph, target, options)
    elif suffix == ".mlpackage":
        _require_numbers(graph, suffix)
        if empty := [name for name, value in {**graph.inputs, **graph.outputs}.items() if 0 in value.shape]:
            raise NotSupportedError(f"{suffix} cannot hold the empty inputs and outputs {empty}")
        lowered = _lowered(
            graph, CORE_ML_TARGET_WITH_BLOCKS if precision == "int4" else CORE_ML_TARGET, suffix, precision
        )
        if reason := why_unusable():
            raise NotSupportedError(f"writing .mlpackage needs coremltools: {reason}")
        with staged_folder(path, package.MANIFEST) as target:
            package.write(
                lowered.graph, target, half=options.in_float16, declared=graph, limits=lowered.limits, metadata=kept
            )
    else:
        raise TypeError(f"export: the path must end in .onnx, .tflite or .mlpackage; got {path.name!r}")


def _lowered(graph: Graph, target: Target, suffix: str, precision: str | None) -> Lowered:
    lowered = lower(graph, target, precision or "exact")
    if lowered.refused:
        raise NotSupportedError(f"{suffix} has {describe_refusals(lowered.refused)}")
    for name in unheld_outputs(lowered.graph, target):
        data_type = lowered.graph.outputs[name].data_type
        raise NotSupportedError(f"{suffix} has no {data_type}, and the output {name!r} may not fit int32")
    return lowered._replace(graph=finish(lowered.graph, target))


def _require_numbers(graph: Graph, suffix: str) -> None:
    if names := graph.dimension_names():
        raise NotSupportedError(
            f"{suffix} needs numbers for the dimensions {sorted(names)}; give dims, or --dim NAME=N"
        )
