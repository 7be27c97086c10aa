"""What the importer knows about an ONNX value."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...ir import arrays, data_types, external_data
from ...ir.data_types import STORAGE, Array
from ...ir.dims import Shape
from ...ir.external_data import ExternalData
from ...ir.weights import Weight
from ...ops import MLOperand
from ..formats import why_unreadable
from ..source import inner_type
from .data_files import data_path

# Arrays up to this size are worked on at import. Shape arithmetic never needs more.
MAX_HOST_ELEMENTS = 4096


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value that is known (`array` or `weight`), or computed by the graph (`operand`), or both, or empty.

    `type` is ONNX's, so it may be bool, which is uint8 inside, or one that WebNN lacks. An `array` of objects holds
    expressions over named dimensions. `decided_by` has the model's inputs whose values it follows from by shape
    arithmetic alone, and is None if it depends on data in any other way.
    """

    type: str
    shape: Shape
    array: Array | None = None
    weight: Weight | None = None
    operand: MLOperand | None = None
    decided_by: frozenset[str] | None = frozenset()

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

    def values(self) -> Array | None:
        if self.array is not None or self.weight is None:
            return self.array
        return self.weight.array().view(bool) if self.type == "bool" else self.weight.array()


def type_name(element_type: int) -> str:
    """NumPy's name for a `TensorProto.DataType`."""
    return "string" if element_type == onnx.TensorProto.STRING else helper.tensor_dtype_to_np_dtype(element_type).name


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
    return Tensor(type, shape, weight=Weight(lambda: stored, shape, inner))


def _locate(proto: onnx.TensorProto, data_type: str, model_path: Path) -> ExternalData:
    fields = {entry.key: entry.value for entry in proto.external_data}
    location = fields.get("location", "")
    path = data_path(proto, model_path)
    real = Path(os.path.realpath(path))
    if PureWindowsPath(location).anchor or not any(real.is_relative_to(home) for home in _homes(model_path)):
        raise ValueError(f"the data of {proto.name!r} is at {location!r}, outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data file {path} is missing")
    data = ExternalData(path, tuple(proto.dims), data_type, int(fields.get("offset", 0)))
    if data.offset + external_data.stored_length(data) > path.stat().st_size:
        with path.open("rb") as stream:
            cause = why_unreadable(stream.read(64), "weights") or f"it ends before the tensor {proto.name!r} does"
        raise ValueError(f"its data file {path} is too short: {cause}")
    return data


def _homes(model_path: Path) -> Iterator[Path]:
    """The folders that a model's data may lie in."""
    yield (folder := model_path.parent.resolve())
    # In a Hugging Face cache, the files of `snapshots` are links into the `blobs` beside it.
    yield from (parent.with_name("blobs") for parent in folder.parents if parent.name == "snapshots")
    yield model_path.resolve().parent
