"""Keeps what a runtime has mapped of a model or an entry as it is, even if a program writes over its files."""

import contextlib
import os
import sys
import weakref
from collections.abc import Iterable
from pathlib import Path

from .. import _native


def guard_mapped_files(paths: Iterable[Path], user: object) -> None:
    """For as long as `user`, which has just loaded them, lives."""
    guards: list[_native.Buffer] = []
    with contextlib.suppress(OSError):  # Another process may have removed one.
        files = [path.resolve() for path in paths if path.is_file()]
        if sys.platform == "linux":  # Each guard takes a descriptor.
            mapped = Path("/proc/self/maps").read_bytes()
            files = [file for file in files if os.fsencode(file) + b"\n" in mapped]
        guards.extend(map(_native.guard_file, files))
    weakref.finalize(user, guards.clear).atexit = False
