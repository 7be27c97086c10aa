"""Any source as an ordinary ONNX model, with the interface that it had."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from ..cache.sources import RememberedSource
from ..compile.lowered import describe_refusals
from ..compile.pipeline import finish, lower
from ..errors import NotSupportedError
from ..formats.onnx.model import write_model
from ..formats.onnx.table import ONNX_FILE_TARGET
from ..importers.onnx.editable import EditableModel
from ..importers.onnx.source import OnnxSource
from ..importers.onnx.tensors import type_name
from ..importers.source import Source
from ..ir.weights import Weight
from ..signature import MLOperandDescriptor


def save(source: Source, outputs: Mapping[str, MLOperandDescriptor], path: str | os.PathLike[str]) -> None:
    if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() != ".onnx":
        raise TypeError(f"save: the path must end in .onnx; got {path!r}. For other formats, use build().export(path)")
    as_onnx(source, outputs).save(Path(path))


def as_onnx(source: Source, outputs: Mapping[str, MLOperandDescriptor]) -> EditableModel:
    """An ONNX model keeps its own nodes, so host steps and all else stay as they were."""
    source = source.parsed() if isinstance(source, RememberedSource) else source
    if isinstance(edited := getattr(source, "model", None), EditableModel):  # It has no file of its own.
        return edited
    return EditableModel.of(source, outputs) if isinstance(source, OnnxSource) else converted(source)


def converted(source: Source) -> EditableModel:
    translation, obstacle = source.try_in_general()
    if translation is None:
        raise NotSupportedError(f"{source.path} cannot be written as one ONNX model: {obstacle}. Load it with dims")
    lowered = lower(translation.source.graph, ONNX_FILE_TARGET)
    if lowered.refused:
        raise NotSupportedError(f".onnx has {describe_refusals(lowered.refused)}")
    outside: list[Weight] = []

    def set_aside(weight: Weight) -> tuple[str, int]:
        outside.append(weight)
        return "", 0

    header = write_model(finish(lowered.graph, ONNX_FILE_TARGET), set_aside).proto
    graph, metadata = header.graph, {entry.key: entry.value for entry in header.metadata_props}
    in_order = iter(outside)
    weights = {
        tensor.name: next(in_order) if tensor.data_location == tensor.EXTERNAL else _inline_weight(tensor)
        for tensor in graph.initializer
    }
    booleans = [{name for name, found in source.inputs.items() if found.type == "bool"}]
    booleans.append({name for name, type in translation.output_types.items() if type == "bool"})
    nodes = _with_booleans(graph, *booleans)
    graph.ClearField("node")
    graph.ClearField("initializer")
    header.ClearField("metadata_props")
    return EditableModel(header, nodes, weights, {**source.metadata, **metadata}, source.files)


def _inline_weight(tensor: onnx.TensorProto) -> Weight:
    stored, data_type = np.frombuffer(tensor.raw_data, np.uint8), type_name(tensor.data_type)
    return Weight(lambda: stored, tuple(tensor.dims), data_type)


def _with_booleans(graph: onnx.GraphProto, inputs: set[str], outputs: set[str]) -> list[onnx.NodeProto]:
    """The graph's nodes, between casts from and to the bool that it holds as uint8."""
    inner = {name: f"{name}/as uint8" for name in inputs | outputs}
    for node in graph.node:
        node.input[:] = [inner.get(name, name) for name in node.input]
        node.output[:] = [inner.get(name, name) for name in node.output]
    for info in (*graph.input, *graph.output):
        if info.name in inner:
            info.type.tensor_type.elem_type = onnx.TensorProto.BOOL
    return [
        *(helper.make_node("Cast", [name], [inner[name]], to=onnx.TensorProto.UINT8) for name in sorted(inputs)),
        *graph.node,
        *(helper.make_node("Cast", [inner[name]], [name], to=onnx.TensorProto.BOOL) for name in sorted(outputs)),
    ]
