"""Writes a graph in a runtime's own format."""

from collections.abc import Collection
from pathlib import Path

from ..backends.base import Settings
from ..backends.litert.backend import TfliteBackend
from ..errors import NotSupportedError
from ..files import protect_inputs, protect_side_file, staged, staged_folder
from ..formats.mil import package
from ..formats.mil.library import why_unusable
from ..formats.mil.table import TABLE as CORE_ML_TABLE
from ..ir.graph import Graph
from ..passes.support import Table
from .program import describe_refusals, lower, unheld_outputs


def export(graph: Graph, path: Path, read: Collection[Path], half: bool = False) -> None:
    """`read` has the files that must stay. With `half`, a format that fixes the precision computes in float16."""
    protect_inputs([path], read)
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from ..formats.onnx import file as export
        from ..formats.onnx import table as cpu_table

        _protect_data_file(path, read)
        export.write(_lowered(graph, cpu_table.CPU_TABLE, suffix), path)
    elif suffix == ".tflite":
        if reason := TfliteBackend.missing("cpu", Settings()):
            raise NotSupportedError(f"writing .tflite needs LiteRT: {reason}")
        _require_numbers(graph, suffix)
        from ..formats.tflite import flatbuffer
        from ..formats.tflite import table as tables

        with staged(path) as target:
            flatbuffer.write(_lowered(graph, tables.CPU_TABLE, suffix), target)
    elif suffix == ".mlpackage":
        _require_numbers(graph, suffix)
        if empty := [name for name, value in {**graph.inputs, **graph.outputs}.items() if 0 in value.shape]:
            raise NotSupportedError(f"{suffix} cannot hold the empty inputs and outputs {empty}")
        lowered = _lowered(graph, CORE_ML_TABLE, suffix)
        if reason := why_unusable():
            raise NotSupportedError(f"writing .mlpackage needs coremltools: {reason}")
        with staged_folder(path, package.MANIFEST) as target:
            package.write(lowered, target, half=half, declared=graph)
    else:
        raise TypeError(f"export: the path must end in .onnx, .tflite or .mlpackage; got {path.name!r}")


def _protect_data_file(path: Path, read: Collection[Path]) -> None:
    from ..importers.onnx.data_files import refers_to

    data = path.with_name(f"{path.name}.data")
    protect_inputs([data], read)
    protect_side_file(data, path, lambda: refers_to(path, data))


def _lowered(graph: Graph, table: Table, suffix: str) -> Graph:
    lowered = lower(graph, table)
    if lowered.refused:
        raise NotSupportedError(f"{suffix} has {describe_refusals(lowered.refused)}")
    for name in unheld_outputs(lowered.graph, table):
        data_type = lowered.graph.outputs[name].data_type
        raise NotSupportedError(f"{suffix} has no {data_type}, and the output {name!r} may not fit int32")
    return lowered.graph


def _require_numbers(graph: Graph, suffix: str) -> None:
    if names := graph.dimension_names():
        raise NotSupportedError(
            f"{suffix} needs numbers for the dimensions {sorted(names)}; give dims, or --dim NAME=N"
        )
