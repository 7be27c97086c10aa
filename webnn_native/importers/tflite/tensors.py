"""A tensor as the file stores it, and its data as a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...ir import data_types
from ...ir.data_types import Array
from ...ir.weights import Weight
from ...ops.call import MAX_DIMENSION
from ..source import inner_type
from . import schema
from .flatbuffer import Damaged, Table

MAX_DENSE_BYTES = 1 << 30  # Of one sparse tensor, once it is expanded.
_MAX_RANK = 32

# Types that WebNN lacks, and the type that holds their values. Only int16 can be an operator's result.
_HELD_IN = {"int16": "int32", "uint16": "int32", "int2": "int8", "bfloat16": "float32", "float64": "float32"}
_BITS = {"int2": 2, "int4": 4, "uint4": 4, "bfloat16": 16}
_BLOCKWISE = 2
_INDEX_FORMS = {1: "i", 2: "H", 3: "B"}


class Unsupported(Exception):
    """Something valid that WebNN cannot express. The message completes "<operator> ..."."""


class Blocks(NamedTuple):
    """Quantisation in blocks, whose parameters are other tensors of the subgraph."""

    scales: int
    zero_points: int  # Negative if they are all 0.
    shape: tuple[int, ...]  # Of one block, on the last axes.


class Compressed(NamedTuple):
    """One level of a sparse tensor, in CSR form."""

    segments: Array
    indices: Array


class Sparsity(NamedTuple):
    order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: Sequence[int | Compressed]  # A dense level is its size.


def held_type(type: str) -> str:
    held = _HELD_IN.get(type, inner_type(type))
    if held not in data_types.ALL:
        raise Unsupported(f"on {type}")
    return held


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    dynamic: tuple[bool, ...]  # For each axis, whether its size may change.
    data: Array  # Bytes; none for an input or a result.
    is_variable: bool
    scales: Array
    zero_points: Array
    axis: int
    blocks: Blocks | None
    sparsity: Sparsity | None
    obstacle: str

    @property
    def is_constant(self) -> bool:
        return bool(self.data.size or self.sparsity or self.is_variable or self.obstacle or 0 in self.shape)

    @property
    def is_quantized(self) -> bool:
        """Converters leave a scale of 0 on tensors that are not."""
        return "int" in self.type and bool(self.blocks or self.scales.any())

    @cached_property
    def weight(self) -> Weight:
        """A state, which the file has no data for, is what stands for 0."""
        if self.obstacle:
            raise Unsupported(self.obstacle)
        held, count = held_type(self.type), math.prod(self.shape)
        if math.prod(filter(None, self.shape)) > MAX_DIMENSION:
            raise Unsupported(f"with a constant of over {MAX_DIMENSION} elements")
        if self.sparsity or not self.data.size:
            if data_types.byte_length(held, count) > MAX_DENSE_BYTES:
                raise Unsupported(f"with a sparse tensor or a state of over {MAX_DENSE_BYTES >> 30} GiB")
            dense = np.zeros(count, data_types.STORAGE[held])
            if self.sparsity:
                positions = _positions(self.shape, self.sparsity)
                dense[positions] = self._values(positions.size)
            elif self.is_quantized and self.zero_points.size:
                dense[:] = self.zero_points[:1]
            return Weight.borrowing(dense.reshape(self.shape), held)
        if self.type in _HELD_IN:
            return Weight.copying(self._values(count).reshape(self.shape), held)
        stored = self._stored(count)
        # Old converters did not align their buffers, and kernels may use aligned loads.
        stored = stored.copy() if stored.ctypes.data % data_types.STORAGE[held].itemsize else stored
        return Weight(lambda: stored, self.shape, held)

    def _stored(self, count: int) -> Array:
        length = -(-count * (_BITS.get(self.type) or 8 * np.dtype(self.type).itemsize) // 8)
        if self.data.size < length:
            raise Damaged(f"the tensor {self.name!r} needs {length} bytes, and has {self.data.size}")
        return self.data[:length]

    def _values(self, count: int) -> Array:
        stored = self._stored(count)
        if self.type == "bfloat16":
            return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        if (bits := _BITS.get(self.type)) is None:
            with np.errstate(over="ignore", invalid="ignore"):
                return stored.view(self.type).astype(data_types.STORAGE[held_type(self.type)])
        # Each value goes to the top of a byte first, so that shifting it back extends its sign.
        raised = np.stack([stored << shift for shift in range(8 - bits, -1, -bits)], axis=-1).reshape(-1)[:count]
        return raised.view(data_types.STORAGE[held_type(self.type)]) >> (8 - bits)


def read_tensor(table: Table, buffers: Sequence[Array]) -> StoredTensor:
    name, shape, signature, buffer = table.text(3), table.integers(0), table.integers(7), table.number(2, "I")
    if min(shape, default=0) < 0 or len(shape) > _MAX_RANK or (buffer and buffer >= len(buffers)):
        raise Damaged(f"the tensor {name!r} has the shape {list(shape[:_MAX_RANK])} and the buffer {buffer}")
    type = table.number(1, "b")
    scales, zero_points, axis, blocks, obstacle = np.zeros(0, np.float32), np.zeros(0, np.int64), 0, None, ""
    if (found := table.table(4)) is not None:
        scales, zero_points, axis = found.vector(2, "f"), found.vector(3, "q"), found.number(6, "i")
        if (details := found.table(5)) is not None and found.number(4, "B") == _BLOCKWISE:
            block = details.integers(3) or (details.number(2, "i"),)
            blocks = Blocks(details.number(0, "i"), details.number(1, "i"), block)
        elif details is not None:
            obstacle = "with custom or multi-axis quantisation"
    return StoredTensor(
        name,
        schema.TYPES.get(type, f"type {type}"),
        shape,
        tuple(size < 0 for size in (signature if len(signature) == len(shape) else shape)),
        buffers[buffer] if buffer else np.zeros(0, np.uint8),
        bool(table.number(5, "?")),
        scales,
        zero_points,
        axis,
        blocks,
        _read_sparsity(table.table(6)),
        "with weights in another file" if table.number(10, "I") else obstacle,
    )


def _read_sparsity(table: Table | None) -> Sparsity | None:
    def indices(level: Table, slot: int) -> Array:
        form, vector = _INDEX_FORMS.get(level.number(slot, "B")), level.table(slot + 1)
        if form is None or vector is None:
            raise Damaged("a sparse tensor has no indices")
        return vector.vector(0, form).astype(np.int64)

    if table is None:
        return None
    levels = [
        Compressed(indices(level, 2), indices(level, 4)) if level.number(0, "b") else level.number(1, "i")
        for level in table.tables(2)
    ]
    return Sparsity(table.integers(0), table.integers(1), levels)


def _positions(shape: tuple[int, ...], sparsity: Sparsity) -> Array:
    """Where each stored value lies in the flat dense tensor.

    The axes in `block_map` are cut into blocks, whose axes follow the tensor's. `order` starts at the outermost.
    """
    order, block_map, levels = sparsity
    broken = Damaged("the indices of a sparse tensor do not fit its shape")
    if not sorted(order) == list(range(len(levels))) or len(levels) != len(shape) + len(block_map):
        raise broken
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for inner, axis in enumerate(block_map, len(shape)):
        block = levels[order.index(inner)]
        if not (isinstance(block, int) and block > 0 and 0 <= axis < len(shape) and sizes[axis] % block == 0):
            raise broken
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis] //= block
        strides[axis] *= block
    positions = np.zeros(1, np.int64)
    for axis, level in zip(order, levels):
        if isinstance(level, int):
            positions = (positions[:, None] + np.arange(sizes[axis]) * strides[axis]).reshape(-1)
            continue
        counts = np.diff(level.segments)
        if counts.size != positions.size or ((counts < 0) | (counts > sizes[axis])).any():
            raise broken
        if counts.sum() != level.indices.size or ((level.indices < 0) | (level.indices >= sizes[axis])).any():
            raise broken
        positions = np.repeat(positions, counts) + level.indices * strides[axis]
    return positions
