"""Which external data files an `.onnx` file refers to."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from ... import _native
from ...files import protect_inputs, protect_side_file
from . import wire


def data_path(tensor: onnx.TensorProto, model_path: Path) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    return model_path.parent.joinpath(*PureWindowsPath(location).parts)  # Which reads either kind of slash.


def data_files(model: onnx.ModelProto, path: Path) -> frozenset[Path]:
    """Those of every tensor, whether or not an output needs it."""
    tensors = [*_tensors_of(model.graph), *(t for function in model.functions for t in tensors_in(function.node))]
    return frozenset(data_path(tensor, path) for tensor in tensors if tensor.data_location == tensor.EXTERNAL)


def protect_data_file(path: Path, read: Collection[Path]) -> None:
    """Before a model is written to `path`, with its weights in a `.data` file beside it."""
    data = path.with_name(f"{path.name}.data")
    protect_inputs([data], read)
    protect_side_file(data, path, lambda: _refers_to(path, data))


def _refers_to(path: Path, data: Path) -> bool:
    """False too if `path` is not a model."""
    try:
        skeleton, _ = wire.without_raw_data(memoryview(_native.map_file(path, 0, path.stat().st_size)))
        return data in data_files(onnx.ModelProto.FromString(skeleton), path)
    except (OSError, ValueError, DecodeError):
        return False


def _tensors_of(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from tensors_in(graph.node)


def tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.HasField("t"):
            yield attribute.t
        elif attribute.HasField("g"):
            yield from _tensors_of(attribute.g)
