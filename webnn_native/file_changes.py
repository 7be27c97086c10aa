"""Noticing that a file is no longer the one that was read.

What `_native.map_file` gives stays as it is. These are for code that goes back to a file by its name.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from . import _native
from .errors import OperationError

Stamp = tuple[int, ...]


def stamp_of(file: Path) -> Stamp:
    """Empty if it is missing. A writer can put back the size and the date, but not the time of the inode's change."""
    try:
        status = file.stat()
    except (OSError, ValueError):
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamps_of(files: Iterable[Path]) -> dict[Path, Stamp]:
    return {file: stamp_of(file) for file in files}


def changed(file: Path) -> OperationError:
    return OperationError(f"{file} has changed or gone since it was loaded; load it again")


def check_unchanged(stamps: Mapping[Path, Stamp]) -> None:
    for file, stamp in stamps.items():
        if stamp_of(file) != stamp:
            raise changed(file)


def check_mappings() -> None:
    """Before and after a run, and before anything that was made from weights is kept. It makes no system call."""
    if (file := _native.lost_file()) is not None:
        raise OperationError(
            f"{file} was written over while this process was stopped, or had no memory left to copy it. "
            "Nothing can run until the models and graphs that use it are destroyed"
        )
