"""Writing files so that a failure loses nothing, and naming them so that a runtime finds them."""

import contextlib
import ctypes
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from .errors import OperationError
from .file_changes import check_mappings


def protect_inputs(written: Iterable[Path], read: Collection[Path]) -> None:
    """Refuse to write over a file in `read` under any of its names, or over a folder that holds one."""
    for path in filter(os.path.exists, written):
        for source in filter(os.path.exists, read):
            if any(map(path.samefile, (source, *source.resolve().parents) if path.is_dir() else (source,))):
                raise OperationError(f"cannot write {path}: that would replace {source}, which is read as an input")


def protect_side_file(side: Path, main: Path, belongs_to_main: Callable[[], bool]) -> None:
    """Refuse to write over a file that the user did not name, unless it is a part of the one that they did."""
    if os.path.lexists(side) and not (main.is_file() and belongs_to_main()):
        raise OperationError(
            f"cannot write {main}: that would replace {side}, which it does not refer to. Move that file away, "
            "or choose another name"
        )


@contextlib.contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A place to write `path` and any files that go beside it. They replace the real ones only if all went well.

    As with an ordinary write, a link is followed, a file keeps its mode, and a pipe or a device is written into.
    """
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        with _folder_beside(path) as folder:
            main = Path(folder, path.name)
            yield main
            check_mappings()
            # The main file moves last, so that it is never seen without the files that it refers to.
            for written in sorted(main.parent.iterdir(), key=lambda file: file == main):
                _install(written, path.with_name(written.name))
    except OSError as error:
        raise OperationError(f"cannot write {path}: {error.strerror}") from error


def _is_stream(path: Path) -> bool:
    return path.exists() and not path.is_file() and not path.is_dir()


def _folder_beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    """On the file system that the path leads to, since only there is a rename atomic."""
    return tempfile.TemporaryDirectory(dir=None if _is_stream(path) else _followed(path).parent, prefix=".webnn-")


def _followed(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _install(written: Path, path: Path) -> None:
    if _is_stream(path):
        with written.open("rb") as source, path.open("wb") as stream:
            shutil.copyfileobj(source, stream)
        return
    with _folder_beside(path) as folder:  # A side file may be a link to yet another file system.
        moved = shutil.move(written, Path(folder, path.name))
        if path.is_file():
            shutil.copymode(path, moved)
        Path(moved).replace(_followed(path))


@contextlib.contextmanager
def staged_folder(path: Path, marker: str) -> Iterator[Path]:
    """The same for a format that is a folder. One that is there is replaced only if it is empty or has `marker`."""
    try:
        if path.is_dir() and not (path / marker).is_file() and any(path.iterdir()):
            raise IsADirectoryError(0, f"it is a folder with other files, and no {marker}")
        with _folder_beside(path) as folder:
            new, old, real = Path(folder, "new"), Path(folder, "old"), _followed(path)
            yield new
            check_mappings()
            if real.is_dir():
                shutil.copymode(real, new)
            # A folder cannot be renamed over another, so the old one steps aside, and comes back on failure.
            with contextlib.suppress(FileNotFoundError):
                real.rename(old)
            try:
                new.rename(real)
            except BaseException:
                with contextlib.suppress(FileNotFoundError):
                    old.rename(real)
                raise
    except OSError as error:
        raise OperationError(f"cannot write {path}: {error.strerror}") from error


def ascii_alias(folder: Path) -> Path:
    """Another name for a folder, if runtimes cannot take its own.

    On Windows they open files by names in the ANSI code page, which a short name fits. Elsewhere they need UTF-8.
    """
    if sys.platform != "win32" and any("\udc80" <= character <= "\udcff" for character in str(folder.parent)):
        return Path(_link_to(folder.parent).name, "link", folder.name)
    if sys.platform == "win32" and not str(folder).isascii():
        short = ctypes.create_unicode_buffer(32768)
        if ctypes.windll.kernel32.GetShortPathNameW(str(folder), short, len(short)):
            return Path(short.value)
    return folder


@functools.cache
def _link_to(folder: Path) -> tempfile.TemporaryDirectory[str]:
    holder = tempfile.TemporaryDirectory(prefix="webnn-")
    Path(holder.name, "link").symlink_to(folder)
    return holder
