"""The weights that a session reads in our memory. It never says which ones it has packed and is done with."""

import contextlib
import mmap
import tempfile
from typing import IO

import numpy as np

from ...ir.data_types import Array
from ...ir.weights import Derived, Weight

_MOST_COMPUTED_BYTES_IN_MEMORY = 8 << 20
_LEAST_MAPPED_BYTES = 1 << 14


class LentWeights:
    """Past a few megabytes, computed weights go to an unnamed file, whose pages the system can drop."""

    def __init__(self) -> None:
        self.files: dict[str, Array] = {}
        self._in_memory = 0
        self._spilled: list[tuple[str, int, int]] = []
        self._file: IO[bytes] | None = None
        self._mapping: mmap.mmap | None = None

    def add(self, weight: Weight) -> tuple[str, int]:
        """Each weight poses as a file of its own."""
        name, data = f"weight{len(self.files) + len(self._spilled)}", weight.stored_bytes()
        if isinstance(weight, Derived) and data.size >= _LEAST_MAPPED_BYTES:
            if self._in_memory + data.size > _MOST_COMPUTED_BYTES_IN_MEMORY:
                with contextlib.suppress(OSError):  # With no room there, it stays in memory.
                    self._spilled.append((name, self._append(data), data.size))
                    return name, 0
            self._in_memory += data.size
        self.files[name] = data
        return name, 0

    def finish(self) -> None:
        if self._file is not None and self._spilled:
            self._mapping = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
            self.files |= {name: np.frombuffer(self._mapping, np.uint8, size, at) for name, at, size in self._spilled}
        if self._file is not None:
            self._file.close()

    def drop_pages(self) -> None:
        """Those that are still in use come back from the file."""
        if self._mapping is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _append(self, data: Array) -> int:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        offset = self._file.seek(self._file.tell() + -self._file.tell() % mmap.PAGESIZE)
        while data.size:
            data = data[self._file.write(data.data) :]
        return offset
