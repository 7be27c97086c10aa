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
from .data_files import check_inside, data_files, external_tensors, tensors_in
from .structure import Functions, check_inlined_size, domain_of, live_nodes, opsets_of
from .tensors import NodeTensors, Tensor, kind_of, read_tensor

OLDEST_OPSET = 7


@dataclass(frozen=True)
class OnnxFile:
    path: Path
    files: frozenset[Path]  # The model's own, and its external data.
    metadata: Mapping[str, str]
    skeleton: onnx.ModelProto  # Without its initializers' raw data.
    opsets: Mapping[str, int]
    functions: Functions
    nodes: Sequence[onnx.NodeProto]
    needed: set[str]  # Every value that the outputs depend on.
    initializers: Mapping[str, Tensor]
    node_tensors: NodeTensors
    described: Mapping[str, onnx.TypeProto]  # Whichever values the file gives a type.
    inputs: Mapping[str, Declared]
    defaults: Mapping[str, Declared]  # Inputs that have an initializer, which a run may replace.
    outputs: Mapping[str, Declared | None]  # None for an inner value that the file does not describe.
    cut_inputs: frozenset[str]  # Inputs that the chosen outputs do not need.
    chosen_outputs: tuple[str, ...] | None  # None for the model's own.


def read_file(path: Path, outputs: Sequence[str] | None, content: bytes | None = None) -> OnnxFile:
    """With `content`, there is no file: `path` names the model in messages and, if absolute, its data's folder."""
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
    graph, opsets = model.graph, opsets_of(model)
    if not graph.output or not opsets:
        raise ValueError("it is cut short, or is not an ONNX model")
    external = data_files(model, path)
    if external and given is not None and not path.is_absolute():
        names = sorted(file.name for file in external)
        raise ValueError(f"its weights are in the external files {names}, so load it by its path")
    for tensor in external_tensors(model):  # Also those that no output needs: the cache reads every file.
        check_inside(tensor, path)
    # Converters of classical models declare any opset for the domain that they hardly use.
    if opsets.get("", OLDEST_OPSET) < OLDEST_OPSET and any(
        not domain_of(node.domain) and node.op_type != "Identity" for node in graph.node
    ):
        raise NotSupportedError(
            f"{path} has opset {opsets['']}; upgrade it to {OLDEST_OPSET} or later with onnx.version_converter"
        )

    sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
    stored = {tensor.name for tensor in graph.initializer} | sparse.keys()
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

    described = {
        info.name: info.type for info in (*graph.value_info, *graph.input, *graph.output) if info.HasField("type")
    }
    inputs = {info.name: _declared(info.type) for info in graph.input if info.name not in stored}
    # Before IR version 4, every weight had to be listed among the inputs.
    listed = graph.input if model.ir_version > 3 else ()
    defaults = {info.name: _declared(info.type) for info in listed if info.name in stored}
    cut = frozenset() if chosen is None else frozenset(inputs) - needed
    node_tensors = NodeTensors(path, tensors_in([*nodes, *(node for f in model.functions for node in f.node)]))
    return OnnxFile(
        path,
        external | {path} if given is None else external,
        {entry.key: entry.value for entry in model.metadata_props},
        model,
        opsets,
        functions,
        nodes,
        needed,
        {
            proto.name: read_tensor(proto, path, raw)
            for proto, raw in zip(graph.initializer, raw_data)
            if proto.name in needed
        }
        | {name: node_tensors.read(proto) for name, proto in sparse.items() if name in needed},
        node_tensors,
        described,
        {name: declared for name, declared in inputs.items() if name not in cut},
        defaults,
        {name: _declared(described[name]) if name in described else None for name in names},
        cut,
        None if chosen is None else tuple(chosen),
    )


def _declared(proto: onnx.TypeProto) -> Declared:
    tensor, type = proto.tensor_type, kind_of(proto)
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
