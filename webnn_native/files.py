"""Writing files so that a failure loses nothing, and naming them so that a runtime finds them."""

import contextlib
import ctypes
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .errors import OperationError


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write `path` and any files that go beside it. They replace the real ones only if all went well."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".webnn-") as folder:
            main = Path(folder, path.name)
            yield main
            if path.is_dir():
                raise IsADirectoryError(0, "it is a folder")
            # The main file moves last, so that it is never seen without the files that it refers to.
            for written in sorted(main.parent.iterdir(), key=lambda file: file == main):
                written.replace(path.with_name(written.name))
    except OSError as error:
        raise OperationError(f"cannot write {path}: {error.strerror}") from error


@contextlib.contextmanager
def staged_folder(path: Path, marker: str) -> Iterator[Path]:
    """The same for a format that is a folder. One that is there is replaced only if it is empty or has `marker`."""
    try:
        if path.is_dir() and not (path / marker).is_file() and any(path.iterdir()):
            raise IsADirectoryError(0, f"it is a folder with other files, and no {marker}")
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".webnn-") as folder:
            new, old = Path(folder, "new"), Path(folder, "old")
            yield new
            # A folder cannot be renamed over another, so the old one steps aside, and comes back on failure.
            with contextlib.suppress(FileNotFoundError):
                path.rename(old)
            try:
                new.rename(path)
            except BaseException:
                with contextlib.suppress(FileNotFoundError):
                    old.rename(path)
                raise
    except OSError as error:
        raise OperationError(f"cannot write {path}: {error.strerror}") from error


def ascii_alias(folder: Path) -> Path:
    """On Windows, runtimes open files by names in the ANSI code page. A short name, where there is one, fits it."""
    if sys.platform == "win32" and not str(folder).isascii():
        short = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(folder), short, len(short)):
            return Path(short.value)
    return folder
