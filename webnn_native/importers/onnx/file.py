"""Reads an `.onnx` file into what every later translation of it shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ... import _native
from ...errors import NotSupportedError, OperationError
from ..formats import why_unreadable
from ..source import Declared
from . import wire
from .data_files import data_files
from .structure import Functions, check_inlined_size, domain_of, live_nodes
from .tensors import Tensor, read_tensor, type_name

OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    files: frozenset[Path]  # The model's own, and its external data.
    metadata: Mapping[str, str]
    opsets: Mapping[str, int]
    functions: Functions
    nodes: Sequence[onnx.NodeProto]
    needed: set[str]  # Every value that the outputs depend on.
    initializers: Mapping[str, Tensor]
    inputs: Mapping[str, Declared]
    outputs: Mapping[str, Declared | None]  # None for an inner value that the file does not describe.
    cut_inputs: frozenset[str]  # Inputs that the chosen outputs do not need.
    chosen_outputs: tuple[str, ...] | None  # None for the model's own.


def read_file(path: Path, outputs: Sequence[str] | None, content: bytes | None = None) -> OnnxFile:
    """With `content`, there is no file, and `path` only names the model in messages."""
    try:
        return _read(path, outputs, content)
    except OSError as error:
        raise OperationError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, OverflowError, DecodeError) as error:
        cause = error if type(error) is ValueError else f"it is damaged ({error})"
        raise OperationError(f"cannot read {path}: {cause}") from error


def _read(path: Path, chosen: Sequence[str] | None, given: bytes | None) -> OnnxFile:
    if given is None and path.is_dir():
        raise ValueError("it is a folder; name the .onnx file in it")
    content = memoryview(_native.map_file(path, 0, path.stat().st_size) if given is None else given)
    if cause := why_unreadable(bytes(content[:64]), "an ONNX model"):
        raise ValueError(cause)
    skeleton, raw_data = wire.without_raw_data(content)
    model = onnx.ModelProto.FromString(skeleton)
    graph, opsets = model.graph, {domain_of(entry.domain): entry.version for entry in model.opset_import}
    if not graph.output or not opsets:
        raise ValueError("it is cut short, or is not an ONNX model")
    if opsets.get("", OLDEST_OPSET) < OLDEST_OPSET:
        raise NotSupportedError(
            f"{path} has opset {opsets['']}; upgrade it to {OLDEST_OPSET} or later with onnx.version_converter"
        )

    external = data_files(model, path)
    if external and given is not None:
        names = sorted(file.name for file in external)
        raise ValueError(f"its weights are in the external files {names}, so load it by its path")

    stored = {tensor.name for tensor in graph.initializer}
    names = [info.name for info in graph.output] if chosen is None else list(chosen)
    defined = stored.union((info.name for info in graph.input), *(node.output for node in graph.node)) - {""}
    if unknown := [name for name in names if name not in defined]:
        if chosen is None:
            raise ValueError(f"nothing computes its outputs {unknown}")
        raise TypeError(f"outputs: {path} has no values named {unknown}")
    nodes, needed = live_nodes(graph.node, names)
    functions = {
        (domain_of(function.domain), function.name, function.overload): function for function in model.functions
    }
    check_inlined_size(nodes, functions, path)

    described = {info.name: info for info in (*graph.value_info, *graph.input, *graph.output) if info.HasField("type")}
    # Old exporters list the weights among the inputs too.
    inputs = {info.name: _declared(info) for info in graph.input if info.name not in stored}
    cut = frozenset() if chosen is None else frozenset(inputs) - needed
    if sparse := [tensor.values.name for tensor in graph.sparse_initializer if tensor.values.name in needed]:
        raise NotSupportedError(f"{path} has the sparse initializers {sparse}")
    return OnnxFile(
        path,
        external | {path} if given is None else frozenset(),
        {entry.key: entry.value for entry in model.metadata_props},
        opsets,
        functions,
        nodes,
        needed,
        {
            proto.name: read_tensor(proto, path, raw)
            for proto, raw in zip(graph.initializer, raw_data)
            if proto.name in needed
        },
        {name: declared for name, declared in inputs.items() if name not in cut},
        {name: _declared(described[name]) if name in described else None for name in names},
        cut,
        None if chosen is None else tuple(chosen),
    )


def _declared(info: onnx.ValueInfoProto) -> Declared:
    if not info.type.HasField("tensor_type"):
        return Declared((info.type.WhichOneof("value") or "untyped").removesuffix("_type"), None)
    tensor = info.type.tensor_type
    type = type_name(tensor.elem_type) if tensor.elem_type else "untyped"
    if not tensor.HasField("shape"):
        return Declared(type, None)
    # Some exporters write -1, or a question mark, for a dimension that may be anything.
    shape = (
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else None
        if dim.dim_param in ("", "?")
        else dim.dim_param
        for dim in tensor.shape.dim
    )
    return Declared(type, tuple(shape))
