"""Writes a graph in a runtime's own format."""

from pathlib import Path

from ..errors import NotSupportedError
from ..ir.graph import Graph
from ..passes.support import Table
from .program import describe_refusals, lower


def export(graph: Graph, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".onnx":
        from .onnx import cpu_table, export

        export.write(_lowered(graph, cpu_table.CPU_TABLE, suffix), path)
    elif suffix in (".tflite", ".mlpackage"):
        raise NotSupportedError(f"this release does not write {suffix} files")
    else:
        raise TypeError(f"export: the path must end in .onnx, .tflite or .mlpackage; got {path.name!r}")


def _lowered(graph: Graph, table: Table, suffix: str) -> Graph:
    lowered = lower(graph, table)
    if lowered.refused:
        raise NotSupportedError(f"{suffix} has {describe_refusals(lowered.refused)}")
    return lowered.graph
