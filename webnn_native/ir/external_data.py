"""A tensor that lies in a file."""

import math
import operator
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from .. import _native
from ..errors import OperationError
from ..file_changes import Stamp, check_unchanged
from . import data_types
from .data_types import Array, DataTypeLike

# Types that weight files hold and WebNN lacks, with the NumPy type that has their bits.
FOREIGN_TYPES = {"bfloat16": "uint16", "float64": "float64", "int16": "int16", "uint16": "uint16"}


@dataclass(frozen=True, init=False)
class ExternalData:
    """A tensor in a file, for `MLGraphBuilder.constant`. It is mapped at `build`, not read into memory.

    The file holds the values from byte `offset` on, row-major and little-endian. `"int4"` and `"uint4"` are packed
    two to a byte, low half first. `data_type` may also be `"bfloat16"`, `"float64"`, `"int16"` or `"uint16"`, which
    `constant` converts, at the cost of a copy, when it is told the type to convert to.

    Once a graph is built the file may be renamed, deleted or written over, and the graph keeps its weights.
    """

    path: Path
    shape: tuple[int, ...]
    data_type: str
    offset: int
    # Of the file whose header listed it, since the offset means nothing in another.
    _stamp: Stamp | None = field(default=None, compare=False, repr=False, init=False)

    def __init__(
        self, path: str | os.PathLike[str], shape: Sequence[int], data_type: DataTypeLike, offset: int = 0
    ) -> None:
        try:
            fields = {
                "path": Path(path).absolute(),  # The working directory may change before the build.
                "shape": tuple(map(operator.index, shape)),
                "data_type": data_types.parse(data_type, (*data_types.ALL, *FOREIGN_TYPES)),
                "offset": operator.index(offset),
            }
        except TypeError as error:
            raise TypeError(f"ExternalData({path!r}, {shape!r}, {data_type!r}, {offset!r}): {error}") from None
        self.__dict__.update(fields)
        if min(self.shape, default=0) < 0 or not 0 <= self.offset < 2**63:
            raise TypeError(f"ExternalData: shape {list(self.shape)} and offset {offset} must be sizes in a file")


def listed_in(data: ExternalData, stamp: Stamp) -> ExternalData:
    """Ties `data` to the file as it is now."""
    data.__dict__["_stamp"] = stamp
    return data


def stored_length(data: ExternalData) -> int:
    count = math.prod(data.shape)
    if data.data_type in FOREIGN_TYPES:
        return count * _element_size(data)
    return data_types.byte_length(data.data_type, count)


def _element_size(data: ExternalData) -> int:
    if data.data_type in FOREIGN_TYPES:
        return np.dtype(FOREIGN_TYPES[data.data_type]).itemsize
    return data_types.STORAGE[data.data_type].itemsize


def map_bytes(data: ExternalData) -> Array:
    """The tensor's bytes, mapped. They are copied only if the offset would leave the elements misaligned."""
    try:
        mapped = np.asarray(_native.map_file(data.path, data.offset, stored_length(data)))
    except (OSError, ValueError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise OperationError(f"cannot map the weights in {data.path}: {cause}") from error
    if data._stamp is not None:
        check_unchanged({data.path: data._stamp})
    # Kernels may use aligned loads, which fault on an address that is not a multiple of the element size.
    return mapped.copy() if data.offset % _element_size(data) else mapped


def read_foreign(data: ExternalData) -> Array:
    """The values of a tensor whose type is one of `FOREIGN_TYPES`."""
    bits = map_bytes(data).view(FOREIGN_TYPES[data.data_type]).reshape(data.shape)
    if data.data_type != "bfloat16":
        return bits
    widened = bits.astype(np.uint32)
    widened <<= 16  # A bfloat16 is the high half of a float32.
    return widened.view(np.float32)
