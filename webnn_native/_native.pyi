import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Buffer:
    """Bytes behind the buffer protocol. An array made from it keeps it, and so its owner, alive."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def allocate(size: int) -> Buffer:
    """Writable zeros, aligned to 64 bytes."""

def borrow(source: Any) -> Buffer:
    """A read-only view of a contiguous object, which cannot be resized or closed while the view lives."""

def map_file(path: str | os.PathLike[str], offset: int, size: int) -> Buffer:
    """A read-only mapping. Raises `OSError`, or `ValueError` if the file is too short."""

def narrow(source: NDArray[np.int64], target: NDArray[np.int32]) -> int | None:
    """Convert into `target`. Returns the flat index of the first value that does not fit, if there is one."""

def widen(source: NDArray[np.int32], target: NDArray[np.int64]) -> None:
    """Convert into `target`."""
