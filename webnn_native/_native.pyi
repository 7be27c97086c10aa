import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

class Buffer:
    """Bytes behind the buffer protocol. An array made from it keeps it, and so its owner, alive."""

    def __buffer__(self, flags: int, /) -> memoryview: ...

def allocate(size: int) -> Buffer:
    """Writable zeros, aligned to 64 bytes."""

def are_like(inputs: object, forms: tuple[tuple[str, object, tuple[int, ...]], ...]) -> bool:
    """Whether it is a dict of just these names, each a plain, contiguous NumPy array of that very dtype and shape."""

def borrow(source: Any) -> Buffer:
    """A read-only view of a contiguous object, which cannot be resized or closed while the view lives."""

def map_file(path: str | os.PathLike[str], offset: int, size: int) -> Buffer:
    """Part of a file, read-only, which stays as it is now whatever is done to the file.

    It is the file's own pages where the system can keep writers from them, and otherwise a copy.
    Raises `OSError`, or `ValueError` if the file is too short or is being written.
    """

def guard_file(path: str | os.PathLike[str]) -> Buffer:
    """While the result lives, what a runtime maps of the file by itself stays as it is too, where the system allows."""

def lost_file() -> Path | None:
    """A file that changed under a mapping which is still in use, because this process was stopped at the time."""

def start_log_filter(pattern: str) -> bool:
    """Drop the lines that this thread prints through C's `stderr`, if they start so. False if that cannot be done."""

def stop_log_filter() -> None: ...
def start_log_filter_at_exit() -> None:
    """Among C's exit handlers and destructors, which run in the reverse of the order in which they were added."""

def stop_log_filter_at_exit() -> None: ...
def narrow(source: NDArray[np.int64], target: NDArray[np.int32]) -> int | None:
    """Convert into `target`. Returns the flat index of the first value that does not fit, if there is one."""

def widen(source: NDArray[np.int32], target: NDArray[np.int64]) -> None:
    """Convert into `target`."""
