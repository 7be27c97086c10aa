"""Which external data files an `.onnx` file refers to, and where they may lie."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError

from ... import _native
from ...files import protect_inputs, protect_side_file
from . import wire

# Marks the folder in which a Hugging Face cache keeps the large files of all its repositories.
_SHARED_STORE_MARKER = ".huggingface-shared-blobs"


def data_path(tensor: onnx.TensorProto, model_path: Path) -> Path:
    return model_path.parent.joinpath(*_location(tensor).parts)


def check_inside(tensor: onnx.TensorProto, model_path: Path) -> None:
    """Raises `ValueError` if the tensor's location leads out of the model's folder, other than by the hub's links."""
    location, real = _location(tensor), Path(os.path.realpath(data_path(tensor, model_path)))
    # Only a link may lead into the hub's store, or a model could read the files of other repositories.
    climbs = Path(os.path.normpath(Path(*location.parts))).parts[:1] == ("..",)
    if location.anchor or climbs or not any(real.is_relative_to(home) for home in _homes(model_path)):
        raise ValueError(f"the data of {tensor.name!r} is at {location.as_posix()!r}, outside the model's folder")


def _location(tensor: onnx.TensorProto) -> PureWindowsPath:
    """That class reads either kind of slash."""
    return PureWindowsPath(next((entry.value for entry in tensor.external_data if entry.key == "location"), ""))


def _homes(model_path: Path) -> Iterator[Path]:
    """The folders that a model's data may lie in, once links are followed."""
    yield (folder := model_path.parent.resolve())
    yield (real_folder := model_path.resolve().parent)
    # In a Hugging Face cache, the files of a repository's `snapshots` are links into its `blobs`. Those may be links
    # again, into subfolders of the `blobs` that all repositories share.
    own = [parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots"]
    yield from own
    stores = (real_folder.parent, *(blobs.parent.parent / "blobs" for blobs in (*own, real_folder)))
    yield from (store for store in stores if (store / _SHARED_STORE_MARKER).is_file())


def data_files(model: onnx.ModelProto, path: Path) -> frozenset[Path]:
    """Those of every tensor, whether or not an output needs it."""
    return frozenset(data_path(tensor, path) for tensor in external_tensors(model))


def external_tensors(model: onnx.ModelProto) -> Collection[onnx.TensorProto]:
    """One for each location."""
    tensors = [*_tensors_of(model.graph), *(t for function in model.functions for t in tensors_in(function.node))]
    return {str(_location(tensor)): tensor for tensor in tensors if tensor.data_location == tensor.EXTERNAL}.values()


@contextlib.contextmanager
def replacing_data_file(path: Path, read: Collection[Path]) -> Iterator[None]:
    """While a model is written to `path`, with any weights in a `.data` file beside it.

    If it has none, the old model's file goes with the old model. Left behind, it would block the next write.
    """
    data = path.with_name(f"{path.name}.data")
    protect_inputs([data], read)
    protect_side_file(data, path, lambda: _refers_to(path, data))
    before = data.stat() if data.exists() else None
    yield
    if before is not None and os.path.samestat(before, data.stat()):
        with contextlib.suppress(PermissionError):  # On Windows, while it is mapped.
            data.unlink()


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
        elif attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        elif attribute.HasField("g"):
            yield from _tensors_of(attribute.g)
