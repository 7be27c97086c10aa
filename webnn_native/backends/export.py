"""Writes a graph in a runtime's own format."""

from pathlib import Path

from ..errors import NotSupportedError
from ..files import staged
from ..ir.graph import Graph
from ..passes.support import Table
from .base import Settings
from .program import describe_refusals, lower
from .tflite.runtime import TfliteBackend


def export(graph: Graph, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from .onnx import cpu_table, export

        export.write(_lowered(graph, cpu_table.CPU_TABLE, suffix), path)
    elif suffix == ".tflite":
        if reason := TfliteBackend.missing("cpu", Settings()):
            raise NotSupportedError(f"writing .tflite needs LiteRT: {reason}")
        if names := graph.dimension_names():
            raise NotSupportedError(
                f".tflite needs numbers for the dimensions {sorted(names)}; give dims, or --dim NAME=N"
            )
        from .tflite import flatbuffer, tables

        with staged(path) as target:
            flatbuffer.write(_lowered(graph, tables.CPU_TABLE, suffix), target)
    elif suffix == ".mlpackage":
        raise NotSupportedError(f"this release does not write {suffix} files")
    else:
        raise TypeError(f"export: the path must end in .onnx, .tflite or .mlpackage; got {path.name!r}")


def _lowered(graph: Graph, table: Table, suffix: str) -> Graph:
    lowered = lower(graph, table)
    if lowered.refused:
        raise NotSupportedError(f"{suffix} has {describe_refusals(lowered.refused)}")
    return lowered.graph
