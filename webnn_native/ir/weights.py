"""Handles on constant data. Passes hand them on, and only what needs the values reads them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xxhash

from .. import _native
from . import arrays, external_data
from .data_types import NIBBLES, STORAGE, Array, byte_length
from .external_data import ExternalData

# Below this size a constant is told from others by its content, which is cheaper than keeping two of it.
_COMPARED_BYTES = 1024
_STRIP = 64

_Found = TypeVar("_Found")


class Weight:
    """Read-only data with a shape and a type. Holding the handle keeps the memory's owner alive."""

    __slots__ = ("_load", "_notes", "data_type", "known_key", "location", "shape")

    def __init__(
        self,
        load: Callable[[], Array],
        shape: tuple[int, ...],
        data_type: str,
        location: tuple[Path, int] | None = None,
    ) -> None:
        self._load = load
        self._notes: dict[Hashable, Any] = {}
        self.location = location  # The file and the offset that it was read from, if it lies there as it is.
        self.known_key: str | None = None  # Its `content_key`, once that has been found.
        self.shape = shape
        self.data_type = data_type

    @classmethod
    def borrowing(cls, array: Array, data_type: str) -> Weight:
        """A handle on `array`, which is contiguous, aligned and in the type's storage."""
        stored = np.asarray(_native.borrow(pack_nibbles(array) if data_type in NIBBLES else array))
        return cls(lambda: stored, array.shape, data_type)

    @classmethod
    def copying(cls, array: Array, data_type: str) -> Weight:
        return cls.borrowing(arrays.aligned_copy(array, data_type), data_type)

    @classmethod
    def mapping(cls, data: ExternalData) -> Weight:
        """A handle that maps the file when it is first read."""
        return cls(cache(lambda: external_data.map_bytes(data)), data.shape, data.data_type, (data.path, data.offset))

    @property
    def nbytes(self) -> int:
        return byte_length(self.data_type, math.prod(self.shape))

    def stored_bytes(self) -> Array:
        """The data as it lies in memory: flat uint8, with 4-bit values packed."""
        return self._load()

    def array(self) -> Array:
        """The values, one an element. It is a view, unless 4-bit values have to be unpacked."""
        if self.data_type in NIBBLES:
            return _unpack(self._load(), self.data_type)[: math.prod(self.shape)].reshape(self.shape)
        return self._load().view(STORAGE[self.data_type]).reshape(self.shape)

    def reshaped(self, shape: tuple[int, ...]) -> Weight:
        return Weight(self._load, shape, self.data_type, self.location)

    def reinterpreted(self, shape: tuple[int, ...], data_type: str) -> Weight:
        """The same bytes as another type."""
        return Weight(self._load, shape, data_type)

    def noted(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        """Something small that takes reading all of it to find, and that each shape of a graph would find again."""
        if key not in self._notes:
            self._notes[key] = find()
        return self._notes[key]

    def identity(self) -> Hashable:
        """Equal for weights that are known to be equal without reading a large one."""
        stored = self._load()
        content = stored.tobytes() if stored.size < _COMPARED_BYTES else stored.ctypes.data
        return self.data_type, self.shape, content


def pack_nibbles(values: Array) -> Array:
    """Flat bytes, each with the first of two 4-bit values in its low half."""
    nibbles = values.reshape(-1).view(np.uint8)
    packed = nibbles[0::2] & 0x0F
    packed[: nibbles.size // 2] |= nibbles[1::2] << 4
    return packed


def _unpack(packed: Array, data_type: str) -> Array:
    # Each value goes to the high half first, so that shifting it back extends the sign of an int4.
    values = np.stack([packed << 4, packed], axis=-1).reshape(-1).view(STORAGE[data_type])
    values >>= 4
    return values


class Derived(Weight):
    """A weight that is computed from `sources` each time it is read. Equal text in `how` means an equal computation."""

    __slots__ = ("depth", "how", "sources")

    def __init__(
        self, compute: Callable[..., Array], how: str, sources: Sequence[Weight], shape: tuple[int, ...], data_type: str
    ) -> None:
        def load() -> Array:
            values = _contiguous(compute(*(source.array() for source in sources)))
            return pack_nibbles(values) if data_type in NIBBLES else values.reshape(-1).view(np.uint8)

        super().__init__(load, shape, data_type)
        self.how, self.sources = how, sources
        self.depth = 1 + max(map(depth_of, sources), default=0)

    def reshaped(self, shape: tuple[int, ...]) -> Weight:
        return Derived(lambda array: array, "reshaped", [self], shape, self.data_type)

    def reinterpreted(self, shape: tuple[int, ...], data_type: str) -> Weight:
        same = Derived(lambda array: array, "reinterpreted", [self], shape, data_type)
        same._load = self._load
        return same

    def noted(self, key: Hashable, find: Callable[[], _Found]) -> _Found:
        if len(self.sources) != 1:
            return super().noted(key, find)
        return self.sources[0].noted((key, self.how, self.shape, self.data_type), find)  # Which outlives the passes.

    def identity(self) -> Hashable:
        return self  # The address of its bytes would not do: the next one may be computed in the same memory.


class Decoded(Derived):
    """A matrix of which each row follows from its own share of the stored bytes, so that a lookup decodes no other."""

    __slots__ = ("_decode",)

    def __init__(self, decode: Callable[[Array], Array], how: str, stored: Weight, shape: tuple[int, ...]) -> None:
        super().__init__(decode, how, [stored], shape, "float32")
        self._decode = decode

    def row_reader(self) -> Callable[[Array], Array]:
        rows = self.sources[0].array().reshape(self.shape[0], -1)
        return lambda indices: self._decode(rows[indices].reshape(-1)).reshape(*indices.shape, *self.shape[1:])


def content_key(weight: Weight) -> str:
    """Equal for weights that hold the same values, and found without computing a derived one."""
    if weight.known_key is None:
        if isinstance(weight, Derived):
            content: Any = repr((weight.how, [content_key(source) for source in weight.sources])).encode()
        else:
            content = weight.stored_bytes().data
        weight.known_key = f"{weight.data_type}{weight.shape}{xxhash.xxh3_128_hexdigest(content)}"
    return weight.known_key


def position_in_buffer(view: memoryview) -> int:
    """How far into the buffer that it was cut from a view starts."""
    return int(np.frombuffer(view, np.uint8).ctypes.data - np.frombuffer(memoryview(view.obj), np.uint8).ctypes.data)


def depth_of(weight: Weight) -> int:
    return weight.depth if isinstance(weight, Derived) else 0


def _contiguous(array: Array) -> Array:
    if array.ndim != 2 or array.flags.c_contiguous:
        return np.ascontiguousarray(array)
    # A transposed matrix is copied in strips, which stay in the processor's cache.
    copy = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _STRIP):
        copy[:, start : start + _STRIP] = array[:, start : start + _STRIP]
    return copy
