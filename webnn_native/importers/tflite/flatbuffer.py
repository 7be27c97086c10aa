"""Reads FlatBuffers tables, checking every offset. The generated classes check none, and need LiteRT installed."""

from __future__ import annotations

import struct
from typing import Any

from ...ir.data_types import Array

# Tables may share their children, so a small file could describe a huge tree. Real ones share next to nothing.
_READ_PER_BYTE = 4


class Damaged(Exception):
    """A file that breaks the format's rules."""


class Bytes:
    """A file's content, and how much more of it may be read."""

    def __init__(self, content: Array) -> None:
        self._content, self._view = content, content.data
        self._budget = _READ_PER_BYTE * content.size

    def root(self) -> Table:
        return Table(self, self.number("I", 0))

    def number(self, form: str, position: int) -> Any:
        self._check(position, struct.calcsize(form))
        return struct.unpack_from(f"<{form}", self._view, position)[0]

    def span(self, position: int, length: int) -> Array:
        self._check(position, length)
        return self._content[position : position + length]

    def spend(self, length: int) -> None:
        self._budget -= length
        if self._budget < 0:
            raise Damaged("its tables refer to the same data over and over")

    def _check(self, position: int, length: int) -> None:
        if position < 0 or position + length > self._content.size:
            raise Damaged("an offset points past its end, as when it is cut short")


class Table:
    """A field is named by its slot, which is its position in the schema's table."""

    def __init__(self, data: Bytes, position: int) -> None:
        data.spend(8)
        self._data, self._position = data, position
        self._vtable = position - data.number("i", position)
        self._slots = data.number("H", self._vtable) // 2 - 2

    def has(self, slot: int) -> bool:
        return self._field(slot) is not None

    def number(self, slot: int, form: str) -> Any:
        """0 if the field is left out."""
        position = self._field(slot)
        return 0 if position is None else self._data.number(form, position)

    def table(self, slot: int) -> Table | None:
        position = self._target(slot)
        return None if position is None else Table(self._data, position)

    def tables(self, slot: int) -> list[Table]:
        start = (self._target(slot) or 0) + 4
        return [Table(self._data, start + 4 * i + offset) for i, offset in enumerate(self.vector(slot, "I").tolist())]

    def view(self, slot: int, item_size: int = 1) -> Array:
        """The bytes of a vector, not copied."""
        position = self._target(slot)
        if position is None:
            return self._data.span(0, 0)
        return self._data.span(position + 4, item_size * self._data.number("I", position))

    def vector(self, slot: int, form: str) -> Array:
        stored = self.view(slot, struct.calcsize(form))
        self._data.spend(stored.size)
        return stored.copy().view(f"<{form}")

    def integers(self, slot: int) -> tuple[int, ...]:
        return tuple(self.vector(slot, "i").tolist())

    def text(self, slot: int) -> str:
        return self.vector(slot, "B").tobytes().decode(errors="replace")

    def _field(self, slot: int) -> int | None:
        offset = self._data.number("H", self._vtable + 4 + 2 * slot) if slot < self._slots else 0
        return self._position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        position = self._field(slot)
        return None if position is None else position + self._data.number("I", position)
