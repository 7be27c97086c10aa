"""The cache folder: entries that appear whole or not at all, are checked before use, and give way to newer ones.

It needs no lock. An entry is written under a private name and renamed, and a process that loses that race takes the
winner's. It is removed by renaming it first, so nobody sees half of one.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from ..file_changes import check_mappings
from . import privacy

FORMAT_VERSION = 1
LIMIT_VARIABLE = "WEBNN_NATIVE_CACHE_LIMIT_MB"
MODEL_NAME = "model-name.txt"

_DEFAULT_LIMIT_MB = 10_240
_MANIFEST = "manifest.json"
_UNFINISHED = "unfinished-"
_ABANDONED_AFTER_SECONDS = 6 * 3600


class Entry(NamedTuple):
    folder: Path
    size: int
    last_used: float

    @property
    def model(self) -> str | None:
        """The name of the model that it was compiled for, if it was for one."""
        with contextlib.suppress(OSError):
            return (self.folder / MODEL_NAME).read_text("utf-8", "replace")
        return None

    @property
    def kind(self) -> str:
        return self.folder.name.rpartition("-")[0]


def size_limit() -> int:
    given = os.environ.get(LIMIT_VARIABLE, str(_DEFAULT_LIMIT_MB))
    if not given.isdecimal():
        raise TypeError(f"{LIMIT_VARIABLE} must be a whole number of megabytes; got {given!r}")
    return int(given) << 20


class Store:
    def __init__(self, cache_dir: Path) -> None:
        # A folder of its own, so that clearing it never touches what else the user keeps in `cache_dir`.
        self.root = privacy.own_name(cache_dir / f"webnn-native-{FORMAT_VERSION}")

    def find(self, name: str) -> Path | None:
        """The entry's folder, if it is there. One that is damaged, or that others could have written, is removed."""
        folder = self.root / name
        if not (self._is_private() and os.path.lexists(folder)):
            return None
        manifest = folder / _MANIFEST
        with contextlib.suppress(OSError, ValueError):
            if privacy.only_we_could_write(folder) and json.loads(manifest.read_bytes()) == _manifest(folder, name):
                with contextlib.suppress(OSError):  # The cache may be read-only.
                    os.utime(manifest, ns=(time.time_ns(), manifest.stat().st_mtime_ns))
                return folder
        self.remove(folder)
        return None

    def add(self, name: str, write: Callable[[Path], None]) -> Path:
        """Have `write` fill a new entry. It is kept even if it alone passes the size limit, until the next comes."""
        limit = size_limit()
        self.root.mkdir(privacy.PRIVATE, parents=True, exist_ok=True)
        privacy.make_private(self.root)
        unfinished, folder = self.root / f"{_UNFINISHED}{os.urandom(16).hex()}", self.root / name
        try:
            unfinished.mkdir(privacy.PRIVATE)
            write(unfinished)
            (unfinished / _MANIFEST).write_text(json.dumps(_manifest(unfinished, name)))
            privacy.seal(unfinished)
            check_mappings()
            try:
                unfinished.rename(folder)
            except OSError:
                if self.find(name) is None:
                    raise
        finally:
            shutil.rmtree(unfinished, ignore_errors=True)
        # Trimming reads the whole cache, so a stream of tiny entries pays for it only now and then.
        if _size(folder) > limit // 10_000 or name.endswith("0"):
            self._trim(limit, keep=folder)
        return folder

    def entries(self) -> list[Entry]:
        """From the one that was used last. Those still being written are among them."""
        return _measured(self.root.glob("*-*")) if self._is_private() else []

    def remove(self, folder: Path) -> None:
        """Windows refuses while a process has the entry mapped, and then it stays."""
        if not self._is_private():
            return
        with (
            contextlib.suppress(OSError),
            tempfile.TemporaryDirectory(dir=self.root, prefix=_UNFINISHED, ignore_cleanup_errors=True) as bin,
        ):
            folder.rename(Path(bin, "entry"))

    def _is_private(self) -> bool:
        """It becomes so here, if it was made with wider permissions."""
        try:
            privacy.make_private(self.root)
        except OSError:
            return False
        return True

    def _trim(self, limit: int, keep: Path) -> None:
        finished = []
        for folder in self.root.glob("*-*"):
            if not folder.name.startswith(_UNFINISHED):
                finished.append(folder)
                continue
            # It is not looked into: on Windows that would keep its writer from renaming or deleting it.
            with contextlib.suppress(OSError):
                if folder.stat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                    self.remove(folder)
        total = 0
        for entry in sorted(_measured(finished), key=lambda entry: entry.folder != keep):
            if total + entry.size > limit and entry.folder != keep:
                self.remove(entry.folder)
            else:
                total += entry.size


def _measured(folders: Iterable[Path]) -> list[Entry]:
    found = []
    for folder in folders:
        with contextlib.suppress(OSError):  # Another process may be removing it.
            manifest = folder / _MANIFEST
            used = manifest.stat().st_atime if manifest.exists() else folder.stat().st_mtime
            found.append(Entry(folder, _size(folder), used))
    return sorted(found, key=lambda entry: -entry.last_used)


def _size(folder: Path) -> int:
    return sum(Path(parent, name).stat().st_size for parent, _, names in os.walk(folder) for name in names)


def _manifest(folder: Path, name: str) -> dict[str, object]:
    """Runtimes do not notice damaged weights, so every byte is checked. The name tells an entry that was renamed."""
    files = [file for file in folder.rglob("*") if file.is_file() and file != folder / _MANIFEST]
    digests = {file.relative_to(folder).as_posix(): digest(file) for file in files}
    return {"format_version": FORMAT_VERSION, "name": name, "files": digests}


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()
