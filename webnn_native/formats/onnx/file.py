"""Writes a legal graph as an `.onnx` file, with its external weights in one file beside it."""

from pathlib import Path

from ...files import staged
from ...ir.graph import Graph
from ...ir.weights import Weight
from ..options import PLAIN, FileOptions
from .model import WrittenModel, write_model

# Offsets are aligned so that whoever maps the file can use the weights in place.
_ALIGNMENT = 64


def write_weights(graph: Graph, data_path: Path, options: FileOptions = PLAIN) -> WrittenModel:
    """Returns the model that refers to that file by its name."""
    with data_path.open("wb") as data:

        def append(weight: Weight) -> tuple[str, int]:
            data.write(bytes(-data.tell() % _ALIGNMENT))
            offset = data.tell()
            data.write(weight.stored_bytes().data)
            return data_path.name, offset

        return write_model(graph, append, options)


def write(graph: Graph, path: Path, options: FileOptions = PLAIN) -> None:
    with staged(path) as model_path:
        data_path = model_path.with_name(f"{path.name}.data")
        model_path.write_bytes(write_weights(graph, data_path, options).proto.SerializeToString())
        if data_path.stat().st_size == 0:
            data_path.unlink()
