"""An ONNX model that is changed, run and saved without copying its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import onnx
from onnx import helper

from ...errors import NotSupportedError
from ...files import protect_inputs, staged
from ...ir.weights import Weight
from ...signature import MLOperandDescriptor
from .data_files import replacing_data_file
from .source import OnnxSource
from .structure import live_nodes
from .tensors import Tensor, element_type, tensor_proto, with_weights_inside

# Protobuf's limit is 2 GiB, and the nodes need some of it.
MAX_INLINE_BYTES = 1900 << 20
# Shape inference cannot read an external tensor, so small ones always stay inside.
_SMALL_BYTES = 1024
_ALIGNMENT = 64
_LEAST_IR_VERSION = 4  # Before it, every weight had to be an input too.


@dataclass(frozen=True, eq=False)
class EditableModel:
    header: onnx.ModelProto  # All but the main graph's nodes, the metadata, and the initializers in `weights`.
    nodes: Sequence[onnx.NodeProto]
    weights: Mapping[str, Weight]
    metadata: Mapping[str, str]
    files: frozenset[Path]  # What the weights were read from.
    overridden: frozenset[str] = frozenset()  # Weights that runs give other values, so they are no constants.
    cut_inputs: frozenset[str] = frozenset()  # Those that it no longer has, but that a run may still give.

    @classmethod
    def of(cls, source: OnnxSource, outputs: Mapping[str, MLOperandDescriptor | None]) -> EditableModel:
        """With the source's fixed dimensions and chosen outputs. `outputs` describes those that the file does not."""
        file, header = source.file, onnx.ModelProto()
        header.CopyFrom(file.skeleton)
        graph = header.graph
        described = {info.name: info for info in (*graph.value_info, *graph.output) if info.HasField("type")}
        inputs = [
            info
            for info in graph.input
            if info.name in source.inputs or (info.name in file.needed and header.ir_version >= _LEAST_IR_VERSION)
        ]
        results = [
            described.get(name)
            or (found and helper.make_tensor_value_info(name, element_type(found.data_type), found.shape))
            or onnx.ValueInfoProto(name=name)
            for name, found in outputs.items()
        ]
        for field in ("node", "input", "output", "initializer", "sparse_initializer"):
            graph.ClearField(field)
        header.ClearField("metadata_props")
        header.ir_version = max(header.ir_version, _LEAST_IR_VERSION)
        graph.input.extend(inputs)
        graph.output.extend(results)
        for info in (*graph.input, *graph.output, *graph.value_info):
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                if (size := source.fixed.get(dim.dim_param, source.fixed.get(f"{info.name}[{axis}]"))) is not None:
                    dim.dim_value = size
        weights = {}
        for name, tensor in file.initializers.items():
            if tensor.weight is not None and tensor.type == tensor.weight.data_type:
                weights[name] = tensor.weight
            else:
                graph.initializer.append(tensor_proto(tensor, name))
        nodes = [with_weights_inside(node, file.node_tensors) for node in file.nodes]
        for node in (node for function in header.functions for node in function.node):
            node.CopyFrom(with_weights_inside(node, file.node_tensors))
        return cls(header, nodes, weights, source.metadata, source.files, cut_inputs=source.cut_inputs)

    def with_header(self, change: Callable[[onnx.ModelProto], object]) -> EditableModel:
        header = onnx.ModelProto()
        header.CopyFrom(self.header)
        change(header)
        return replace(self, header=header)

    def pruned(self) -> EditableModel:
        """Without what no output needs."""
        nodes, needed = live_nodes(self.nodes, [info.name for info in self.header.graph.output])
        unused = self.weights.keys() - needed
        weights = {name: weight for name, weight in self.weights.items() if name in needed}
        return replace(self.without_inputs(unused), nodes=nodes, weights=weights)

    def without_inputs(self, names: set[str]) -> EditableModel:
        def drop(header: onnx.ModelProto) -> None:
            header.graph.ClearField("input")
            header.graph.input.extend(info for info in self.header.graph.input if info.name not in names)

        return self.with_header(drop)

    @property
    def fits_in_one_file(self) -> bool:
        return sum(weight.nbytes for weight in self.weights.values()) <= MAX_INLINE_BYTES

    def serialized(self, place: Callable[[onnx.TensorProto, Weight], None] | None = None) -> bytes:
        """`place` says in a tensor where the data of a large weight is. Without it, all of them are inside."""
        model = onnx.ModelProto()
        model.CopyFrom(self.header)
        model.graph.node.extend(self.nodes)
        helper.set_model_props(model, dict(self.metadata))
        for name, weight in self.weights.items():
            tensor = model.graph.initializer.add(name=name, data_type=element_type(weight.data_type), dims=weight.shape)
            if place is None or weight.nbytes < _SMALL_BYTES:
                tensor.raw_data = weight.stored_bytes().tobytes()
            else:
                place(tensor, weight)
        return model.SerializeToString()

    def by_value(self) -> bytes:
        if not self.fits_in_one_file:
            raise NotSupportedError("a model of over 2 GB cannot be pickled by value; save it, and load its path")
        return self.serialized()

    def save(self, path: Path) -> None:
        """As one file if protobuf allows, and else with the weights in a `.data` file beside it."""
        protect_inputs([path], self.files)
        if self.fits_in_one_file:
            with staged(path) as target:
                target.write_bytes(self.serialized())
            return
        with (
            replacing_data_file(path, self.files),
            staged(path) as target,
            target.with_name(f"{path.name}.data").open("wb") as data,
        ):

            def append(tensor: onnx.TensorProto, weight: Weight) -> None:
                data.write(bytes(-data.tell() % _ALIGNMENT))
                tensor.data_location = tensor.EXTERNAL
                for key, value in {
                    "location": f"{path.name}.data",
                    "offset": data.tell(),
                    "length": weight.nbytes,
                }.items():
                    tensor.external_data.add(key=key, value=str(value))
                data.write(weight.stored_bytes().data)

            target.write_bytes(self.serialized(append))


class EditedSource(OnnxSource):
    """Shares the model's weights, where a source from its bytes would hold two more copies of them."""

    def __init__(self, model: EditableModel, name: str) -> None:
        self.model = model = model.pruned()
        large = {
            name: weight
            for name, weight in model.weights.items()
            if weight.nbytes >= _SMALL_BYTES and name not in model.overridden
        }
        small = {name: weight for name, weight in model.weights.items() if name not in large}
        super().__init__(replace(model.without_inputs(set(large)), weights=small).serialized(), None, name)
        lent = {name: Tensor(weight.data_type, weight.shape, weight=weight) for name, weight in large.items()}
        cast(dict[str, Tensor], self.file.initializers).update(lent)
        self.files, self.cut_inputs = model.files, model.cut_inputs

    @property
    def content(self) -> bytes:
        return self.model.by_value()

    @content.setter
    def content(self, without_weights: bytes | None) -> None:
        pass
