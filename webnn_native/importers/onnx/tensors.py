"""What the importer knows about an ONNX value."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...ir import arrays, data_types, external_data
from ...ir.data_types import STORAGE, Array
from ...ir.dims import Shape
from ...ir.external_data import ExternalData
from ...ir.graph import Value
from ...ir.weights import Weight, position_in_buffer
from ...ops import MLOperand
from ...ops.call import MAX_RANK
from ...ops.ir_builder import IRBuilder
from ..formats import why_unreadable
from ..source import inner_type
from .data_files import check_inside, data_path, tensors_in

# Arrays up to this size are worked on at import. Shape arithmetic never needs more.
MAX_EVALUATED_ELEMENTS = 4096
MAX_MADE_CONSTANT_BYTES = 2 << 30


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is known (`array` or `weight`), or computed by the graph (`operand`), or both, or empty.

    `type` is ONNX's, so it may be bool, which is uint8 inside, or one that WebNN lacks. An `array` of objects holds
    expressions over dynamic dimensions. `decided_by` has the model's inputs whose values it follows from by shape
    arithmetic alone, and is None if it depends on data in any other way.

    One that a caller or a step supplies is `held`. It is opaque, with only a `proto` for its type, if it is not a
    tensor or if its rank is unknown. `stands_for` lets its readers do without the step: it has the items of a
    sequence, or the narrower float that a float64 was cast from. `fill` is the value of all its elements, if known.
    """

    type: str
    shape: Shape
    array: Array | None = None
    weight: Weight | None = None
    operand: MLOperand | None = None
    decided_by: frozenset[str] | None = frozenset()
    held: Value | None = None
    proto: onnx.TypeProto | None = None
    stands_for: tuple[Tensor, ...] | None = None
    fill: Array | None = None

    @classmethod
    def known(cls, array: Array, type: str) -> Tensor:
        array = np.asarray(array)
        if (
            array.dtype == object
            and type != "string"
            and all(isinstance(item, int | np.integer) for item in array.flat)
        ):
            array = array.astype(type)
        return cls(type, array.shape, array)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def is_opaque(self) -> bool:
        return self.proto is not None

    @property
    def is_constant(self) -> bool:
        if self.array is None:
            return self.weight is not None
        return self.array.dtype != object or self.type == "string"

    def numbers(self) -> Array | None:
        """Its values, unless they are unknown or depend on dynamic dimensions."""
        return self.values() if self.is_constant else None

    def values(self) -> Array | None:
        if self.array is not None or self.weight is None:
            return self.array
        return self.weight.array().view(bool) if self.type == "bool" else self.weight.array()


def held_tensor(b: IRBuilder, type: str, value: Value, proto: onnx.TypeProto | None = None) -> Tensor:
    is_operand = value.data_type in data_types.ALL and 0 not in value.shape and value.rank <= MAX_RANK
    operand = b.operand(value) if is_operand else None
    return Tensor(type, value.shape, operand=operand, decided_by=None, held=value, proto=proto)


def array_of(tensor: Tensor) -> Array:
    """A constant's values, in ONNX's own NumPy type."""
    return np.asarray(tensor.values(), helper.tensor_dtype_to_np_dtype(element_type(tensor.type)))


def tensor_proto(tensor: Tensor, name: str) -> onnx.TensorProto:
    if tensor.weight is None:
        return numpy_helper.from_array(array_of(tensor), name)
    shape, data = tensor.weight.shape, tensor.weight.stored_bytes().tobytes()
    return onnx.TensorProto(name=name, data_type=element_type(tensor.type), dims=shape, raw_data=data)


def type_proto(tensor: Tensor | None, with_shape: bool = True) -> onnx.TypeProto:
    if tensor is None:
        return onnx.TypeProto()
    if tensor.proto is not None:
        return tensor.proto if with_shape else without_sizes(tensor.proto, keep_rank=False)
    shape = [size if isinstance(size, int) else str(size) for size in tensor.shape]
    return helper.make_tensor_type_proto(element_type(tensor.type), shape if with_shape else None)


def without_sizes(type: onnx.TypeProto, keep_rank: bool = True) -> onnx.TypeProto:
    """For an opaque value. The elements of a sequence may differ in size, but seldom in rank."""
    loose = inner = onnx.TypeProto()
    loose.CopyFrom(type)
    while (kind := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
        inner = getattr(inner, kind).elem_type
    if kind == "tensor_type" and (inner is loose or not keep_rank):
        inner.tensor_type.ClearField("shape")
    for dim in inner.tensor_type.shape.dim:
        dim.Clear()
    return loose


def kind_of(type: onnx.TypeProto) -> str:
    """The type of a tensor's elements, or else "sequence", "map", "optional" or "untyped"."""
    if type.HasField("tensor_type"):
        return type_name(type.tensor_type.elem_type) if type.tensor_type.elem_type else "untyped"
    return (type.WhichOneof("value") or "untyped").removesuffix("_type")


class NodeTensors:
    """Reads the tensors in attributes and subgraphs. External data is mapped now, so that it outlives its files."""

    def __init__(self, model_path: Path, tensors: Iterable[onnx.TensorProto]) -> None:
        self._model_path = model_path
        self._external: dict[bytes, Tensor] = {}
        for proto in tensors:
            if proto.data_location == proto.EXTERNAL:
                self.read(proto)

    def read(self, proto: onnx.TensorProto | onnx.SparseTensorProto) -> Tensor:
        if isinstance(proto, onnx.SparseTensorProto):
            return _dense(proto, self.read)
        if proto.data_location != proto.EXTERNAL:
            return read_tensor(proto, self._model_path)
        if (key := proto.SerializeToString()) not in self._external:
            self._external[key] = read_tensor(proto, self._model_path)
        return self._external[key]


def with_weights_inside(node: onnx.NodeProto, tensors: NodeTensors) -> onnx.NodeProto:
    """A copy of the node, whose attributes and subgraphs refer to no data file."""
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    for proto in tensors_in([copy]):
        if proto.data_location == proto.EXTERNAL:
            proto.CopyFrom(tensor_proto(tensors.read(proto), proto.name))
    return copy


def type_name(element_type: int) -> str:
    """NumPy's name for a `TensorProto.DataType`."""
    return "string" if element_type == onnx.TensorProto.STRING else helper.tensor_dtype_to_np_dtype(element_type).name


@functools.cache
def element_type(type: str) -> int:
    return next(number for number in helper.get_all_tensor_dtypes() if type_name(number) == type)


def read_tensor(proto: onnx.TensorProto, model_path: Path, raw_data: memoryview | None = None) -> Tensor:
    """Raises `ValueError` for a tensor that is damaged, or whose data file is out of bounds."""
    type, shape = type_name(proto.data_type), tuple(proto.dims)
    inner = inner_type(type)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor {proto.name!r} has the shape {list(shape)}")
    if proto.data_location == onnx.TensorProto.EXTERNAL and 0 not in shape:
        if inner not in (*data_types.ALL, *external_data.FOREIGN_TYPES):
            return Tensor(type, shape)
        data = _locate(proto, inner, model_path)
        if inner in external_data.FOREIGN_TYPES:
            return Tensor.known(external_data.read_foreign(data), type)
        weight = Weight.mapping(data)
        weight.stored_bytes()  # Mapped now, so that the model outlives its files.
        return Tensor(type, shape, weight=weight)
    if inner not in data_types.ALL or 0 in shape:
        if raw_data is not None:
            proto.raw_data = bytes(raw_data)
        proto.data_location = onnx.TensorProto.DEFAULT
        return Tensor.known(numpy_helper.to_array(proto), type)
    if raw_data is None:
        return Tensor(
            type, shape, weight=Weight.copying(numpy_helper.to_array(proto).astype(STORAGE[inner], copy=False), inner)
        )
    if len(raw_data) != data_types.byte_length(inner, math.prod(shape)):
        raise ValueError(f"the tensor {proto.name!r} has {len(raw_data)} bytes, which do not fit {type} {list(shape)}")
    stored = arrays.aligned_copy(np.frombuffer(raw_data, np.uint8), "uint8")
    stored.flags.writeable = False
    return Tensor(type, shape, weight=Weight(lambda: stored, shape, inner, (model_path, position_in_buffer(raw_data))))


def _dense(proto: onnx.SparseTensorProto, read: Callable[[onnx.TensorProto], Tensor]) -> Tensor:
    """A sparse tensor, made dense. Raises `ValueError`."""
    values, shape = read(proto.values), tuple(proto.dims)
    given, indices = array_of(values), array_of(read(proto.indices))
    if math.prod(shape) * given.itemsize > MAX_MADE_CONSTANT_BYTES:
        raise ValueError(f"the sparse tensor {proto.values.name!r} is over {MAX_MADE_CONSTANT_BYTES >> 30} GiB")
    dense = np.zeros(shape, given.dtype)
    # Either coordinates, or positions in the flat tensor.
    positions = np.ravel_multi_index(tuple(indices.T), shape) if indices.ndim == 2 else indices
    if positions.shape != given.shape or ((positions < 0) | (positions >= dense.size)).any():
        raise ValueError(f"the indices of the sparse tensor {proto.values.name!r} do not fit it")
    dense.flat[positions] = given
    return read(numpy_helper.from_array(dense))


def _locate(proto: onnx.TensorProto, data_type: str, model_path: Path) -> ExternalData:
    fields = {entry.key: entry.value for entry in proto.external_data}
    check_inside(proto, model_path)
    path = data_path(proto, model_path)
    if not path.is_file():
        raise ValueError(f"its data file {path} is missing")
    data = ExternalData(path, tuple(proto.dims), data_type, int(fields.get("offset", 0)))
    if data.offset + external_data.stored_length(data) > path.stat().st_size:
        with path.open("rb") as stream:
            cause = why_unreadable(stream.read(64), "weights") or f"it ends before the tensor {proto.name!r} does"
        raise ValueError(f"its data file {path} is too short: {cause}")
    return data
